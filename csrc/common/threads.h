// Parallel loops on torch's pool of threads.
#pragma once

#include <atomic>
#include <exception>

#include "common/pool.h"
#include "common/portable.h"

namespace regdeep::REGDEEP_ISA {

// One thread's place among those that run a region together.
struct Team {
  int64_t member, size;

  // This thread's even share of [0, count): as work(begin, end) unless it is empty, or one by one.
  template <class Work>
  void range(int64_t count, Work work) const {
    const int64_t begin = count * member / size, end = count * (member + 1) / size;
    if (begin < end) work(begin, end);
  }
  template <class Work>
  void each(int64_t count, Work work) const {
    for (int64_t i = count * member / size, end = count * (member + 1) / size; i < end; ++i)
      work(i);
  }
  // Work that waits must not throw.
  void wait() const {
    if (size > 1) pool::barrier();
  }
};

// Calls work(team) on each thread.
template <class Work>
void parallel_team(int64_t threads, Work work) {
  // One thread never enters OpenMP, whose pool does not survive a DataLoader's fork.
  if (threads <= 1) return work(Team{0, 1});
  struct Region {
    Work& work;
    std::atomic<bool> failed = false;
    std::exception_ptr failure = nullptr;
  } region{work};
  const auto enter = [](void* shared, int member, int size) noexcept {
    Region& region = *static_cast<Region*>(shared);
    try {
      region.work(Team{member, size});
    } catch (...) {
      if (!region.failed.exchange(true)) region.failure = std::current_exception();
    }
  };
  // The whole team starts even for less work: libgomp stops and restarts threads otherwise.
  pool::run(int(threads), enter, &region);
  if (region.failure) std::rethrow_exception(region.failure);
}

// Splits [0, count) into one even range a thread, and calls work(begin, end) on each.
template <class Work>
void parallel_ranges(int64_t threads, int64_t count, Work work) {
  parallel_team(count <= 1 ? 1 : threads, [&](const Team& team) { team.range(count, work); });
}

}  // namespace regdeep::REGDEEP_ISA
