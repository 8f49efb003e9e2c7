#include "common/system.h"

#ifdef _WIN32
#include <windows.h>

#include <vector>
#else
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>
#endif
#ifdef __APPLE__
#include <sys/sysctl.h>
#endif

namespace regdeep {

#ifdef _WIN32

// GetProcAddress does not search a library's dependencies, so this reads their names from its
// header.
TorchLibrary::TorchLibrary(const std::string&, const char* function) {
  const auto take = [&](const char* name) {
    const HMODULE module = GetModuleHandleA(name);
    if (module && GetProcAddress(module, function)) handle_ = module, name_ = name;
  };
  const char* const base = reinterpret_cast<const char*>(GetModuleHandleA("torch_cpu.dll"));
  if (!base) return;
  take("torch_cpu.dll");
  const auto* const headers = reinterpret_cast<const IMAGE_NT_HEADERS*>(
      base + reinterpret_cast<const IMAGE_DOS_HEADER*>(base)->e_lfanew);
  const auto* imported = reinterpret_cast<const IMAGE_IMPORT_DESCRIPTOR*>(
      base + headers->OptionalHeader.DataDirectory[IMAGE_DIRECTORY_ENTRY_IMPORT].VirtualAddress);
  for (; !handle_ && imported->Name; ++imported) take(base + imported->Name);
}

void* TorchLibrary::address(const char* name) const {
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(handle_), name));
}

std::int64_t l2_cache_bytes() {
  DWORD bytes = 0;
  GetLogicalProcessorInformation(nullptr, &bytes);
  std::vector<SYSTEM_LOGICAL_PROCESSOR_INFORMATION> parts(
      bytes / sizeof(SYSTEM_LOGICAL_PROCESSOR_INFORMATION));
  if (!GetLogicalProcessorInformation(parts.data(), &bytes)) return 0;
  for (const auto& part : parts) {
    if (part.Relationship == RelationCache && part.Cache.Level == 2) return part.Cache.Size;
  }
  return 0;
}

#else

// The search goes by dependencies and not by names, which differ between torch's builds.
TorchLibrary::TorchLibrary(const std::string& extension, const char* function) {
  void* found = nullptr;
#ifndef __APPLE__
  // As for torch itself, a library in LD_PRELOAD comes before the one that it was linked with.
  found = dlsym(RTLD_DEFAULT, function);
#endif
  void* const torch = dlopen(extension.c_str(), RTLD_NOLOAD | RTLD_LAZY);
  if (!found && torch) found = dlsym(torch, function);
  Dl_info place;
  if (!found || !dladdr(found, &place)) return;
  handle_ = dlopen(place.dli_fname, RTLD_NOLOAD | RTLD_LAZY);
  name_ = place.dli_fname;
  name_.erase(0, name_.rfind('/') + 1);
}

void* TorchLibrary::address(const char* name) const { return dlsym(handle_, name); }

std::int64_t l2_cache_bytes() {
#if defined(__APPLE__)
  std::int64_t bytes = 0;
  std::size_t size = sizeof bytes;
  sysctlbyname("hw.l2cachesize", &bytes, &size, nullptr, 0);
  return bytes;
#elif defined(_SC_LEVEL2_CACHE_SIZE)
  return sysconf(_SC_LEVEL2_CACHE_SIZE);
#else
  return 0;
#endif
}

#endif

void advise_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] std::int64_t bytes) {
#ifdef __linux__
  constexpr std::uintptr_t kPage = 2 << 20;
  const auto first = reinterpret_cast<std::uintptr_t>(memory);
  const std::uintptr_t begin = (first + kPage - 1) / kPage * kPage,
                       end = (first + bytes) / kPage * kPage;
  if (begin + kPage < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace regdeep
