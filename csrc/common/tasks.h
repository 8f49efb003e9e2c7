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

  // Not a template, so that the region is compiled once.
  void run(int64_t count, const std::function<void(const Team&)>& work) {
    count_ = count, next_ = turn_ = finished_ = 0;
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
};

}  // namespace regdeep::REGDEEP_ISA
