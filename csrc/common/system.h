// All that depends on the operating system. Only system.cpp includes the system's headers.
#pragma once

#include <cstdint>
#include <string>

namespace regdeep {

// The shared library from which torch takes a function. It is loaded already: none is opened here,
// since a second OpenMP runtime beside torch's would crash, or fight it for the cores.
class TorchLibrary {
 public:
  // `extension` is the path of the module torch._C, in the bytes of the file system.
  TorchLibrary(const std::string& extension, const char* function);

  // Sets `function` to null, and returns false, if there is no such library or function.
  template <class Function>
  bool find(Function*& function, const std::string& name) const {
    function = handle_ ? reinterpret_cast<Function*>(address(name.c_str())) : nullptr;
    return function != nullptr;
  }
  // Without its folder.
  const std::string& name() const { return name_; }

 private:
  void* address(const char* name) const;

  void* handle_ = nullptr;
  std::string name_;
};

// Of one core. It is 0 or less where the system does not say.
std::int64_t l2_cache_bytes();
// Asks for 2 MB pages under memory that is yet to be written. Only Linux takes such advice.
void advise_huge_pages(void* memory, std::int64_t bytes);

}  // namespace regdeep
