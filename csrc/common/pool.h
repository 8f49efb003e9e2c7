// torch's pool of threads. The extension links no OpenMP runtime, and calls the one that torch
// uses.
#pragma once

#include <string>

namespace regdeep::pool {

// Finds the runtime, and returns its file's name. For a torch without OpenMP that is empty, and all
// work runs on the calling thread. `extension` is as for TorchLibrary.
std::string attach(const std::string& extension);

// Calls work(data, member, size) at once on each of `size` threads, which are at most `threads`.
using Work = void (*)(void* data, int member, int size) noexcept;
void run(int threads, Work work, void* data);

// Within `run`, waits until all of its threads have come here.
void barrier();

}  // namespace regdeep::pool
