// Numbered tasks that threads take as they come free, and that Ctrl-C or a failure ends early.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <thread>

#include "common/kernels.h"
#include "common/threads.h"

namespace regdeep::REGDEEP_ISA {

class Tasks {
 public:
  explicit Tasks(const Context& context) : context_(context) {}

  // Calls work() on each thread, which draws tasks from `take` until it returns false.
  template <class Work>
  void share(int64_t count, Work work) {
    run(count, [&](const Team&) { work(); });
  }

  bool take(int64_t& task) {
    check();
    return (task = next_++) < count_;
  }

  // Calls work(begin, end) over [0, count), `grain` at a time. A thread gets the same part in every
  // call, which is then still in its cache.
  template <class Work>
  void ranges(int64_t count, int64_t grain, Work work) {
    run(ceil_div(count, grain), [&](const Team& team) {
      team.range(count, [&](int64_t begin, int64_t end) {
        for (; begin < end; begin += grain) check(), work(begin, lesser(end, begin + grain));
      });
    });
  }

  // Calls work(team) on every thread, or on one if `threads` is 1.
  template <class Work>
  void together(int64_t threads, Work work) {
    run(threads, work);
  }

  // A barrier for the threads of `together`. Unlike OpenMP's, it ends on Ctrl-C or a failure.
  void wait(const Team& team) {
    const int64_t round = round_;
    if (++arrived_ == team.size) arrived_ = 0, round_ = round + 1;
    for (int64_t spins = 0; round_ == round; ++spins) {
      if (spins > kSpins) idle();
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("isb");  // `yield` takes no time on most cores
#endif
    }
  }

  // Calls merge() once every earlier task has, so that sums do not depend on the thread count.
  template <class Merge>
  void in_turn(int64_t task, Merge merge) {
    while (turn_ != task) idle();
    merge();
    turn_ = task + 1;
  }

  // Throws if the work is to end. A task that can take long calls it every millisecond or so.
  __attribute__((noinline)) void check() {
    if (stopped_.load(std::memory_order_relaxed)) throw Interrupted();
    if (std::this_thread::get_id() != caller_ || Clock::now() - heard_ < kPatience) return;
    if (context_.interrupted()) throw Interrupted();
    heard_ = Clock::now();
  }

 private:
  using Clock = std::chrono::steady_clock;
  // Asking takes Python's lock, which another thread may keep for 5 ms.
  static constexpr std::chrono::milliseconds kPatience{100};
  // A thread at a barrier spins this often, about 50 microseconds, before it yields its core.
  static constexpr int kSpins = 2000;

  // Not a template, so that the region is compiled once.
  void run(int64_t count, const std::function<void(const Team&)>& work) {
    count_ = count, next_ = turn_ = finished_ = arrived_ = 0;
    parallel_team(count <= 1 ? 1 : context_.threads, [&](const Team& team) {
      try {
        work(team);
        ++finished_;
        // Only the caller's thread hears Ctrl-C, so it listens until the others are done.
        while (team.member == 0 && finished_ < team.size) idle();
      } catch (...) {
        if (!stopped_.exchange(true)) throw;
      }
    });
  }

  void idle() {
    check();
    std::this_thread::yield();
  }

  const Context& context_;
  const std::thread::id caller_ = std::this_thread::get_id();
  Clock::time_point heard_ = Clock::now();
  int64_t count_ = 0;
  std::atomic<int64_t> next_ = 0, turn_ = 0, finished_ = 0;
  std::atomic<bool> stopped_ = false;
  alignas(64) std::atomic<int64_t> arrived_ = 0, round_ = 0;
};

}  // namespace regdeep::REGDEEP_ISA
