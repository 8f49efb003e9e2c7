// Sparse coding on the CPU: a thread solves one signal at a time, with vectors across the atoms.
#include <array>
#include <atomic>
#include <chrono>
#include <optional>
#include <thread>

#include "common/kernels.h"
#include "common/strips.h"
#include "common/threads.h"
#include "sparse/group_lasso.h"
#include "sparse/masked_pursuit.h"

namespace regdeep::REGDEEP_ISA {
namespace {

// Two choices below were tuned on an Ice Lake, and their alternatives on Zen 5. The bits agree.
REGDEEP_INLINE bool is_intel_avx512() {
#ifdef __AVX512F__
  return __builtin_cpu_is("intel");
#else
  return false;
#endif
}

// Lets Ctrl-C into a signal of any cost. Only the calling thread may ask Python.
class Watch {
 public:
  Watch(bool (*interrupted)(), std::atomic<bool>& stop) : interrupted_(interrupted), stop_(stop) {}

  // `work` is about the multiply-adds since the last call.
  REGDEEP_INLINE bool stopped(int64_t work) {
    if ((unchecked_ += work + 256) > 1 << 22) ask();
    return stop_.load(std::memory_order_relaxed);
  }

  void ask() {
    unchecked_ = 0;
    if (!interrupted_ || stop_ || Clock::now() - asked_ < std::chrono::milliseconds(100)) return;
    if (interrupted_()) stop_ = true;
    asked_ = Clock::now();
  }

 private:
  using Clock = std::chrono::steady_clock;
  bool (*const interrupted_)();
  std::atomic<bool>& stop_;
  int64_t unchecked_ = 0;
  Clock::time_point asked_ = Clock::now();
};

struct VectorLanes {
  using Pace = Watch;
  static constexpr bool kReportsAtOnce = true;

  template <class Work>
  static REGDEEP_INLINE void each(int count, Work work) {
#pragma omp simd
    for (int i = 0; i < count; ++i) work(i);
  }

  template <class T>
  static REGDEEP_INLINE T dot(const T* a, const T* b, int count) {
    Vec<T> sums = {};
    int i = 0;
    for (; i + kLanes<T> <= count; i += kLanes<T>) sums += load(a + i) * load(b + i);
    T sum = lane_sum<T>(sums);
    for (; i < count; ++i) sum += a[i] * b[i];
    return sum;
  }

  template <class T>
  static REGDEEP_INLINE T squares(const T* values, int count) {
    return dot(values, values, count);
  }

  template <class T>
  static REGDEEP_INLINE T largest(const T* values, int count) {
    Vec<T> top = {};
    for (int i = 0; i < count; i += kLanes<T>) top = greater(top, magnitude<T>(load(values + i)));
    return fold_lanes<T>(top, [](auto a, auto b) { return greater(a, b); });
  }

  template <class T>
  static REGDEEP_INLINE Vec<double> widened(const T* from) {
#if defined(__AVX512F__)
    if constexpr (sizeof(T) == 4) return _mm512_maskz_cvtps_pd(0xff, _mm256_loadu_ps(from));
#elif defined(__AVX2__)
    if constexpr (sizeof(T) == 4) return _mm256_cvtps_pd(_mm_loadu_ps(from));
#endif
    typename VectorOf<T, kLanes<double> * sizeof(T)>::type narrow;
    memcpy(&narrow, from, sizeof narrow);
    return __builtin_convertvector(narrow, Vec<double>);
  }

  // result = start - sum over i of weight[i] atoms[index[i]], in double.
  template <class T>
  static void subtract_atoms(const T* start, const T* atoms, int width, const int* index,
                             const double* weight, int count, double* result) {
    constexpr int kWide = 16 / kLanes<double>;
    for (int f = 0; f < width; f += 16) {
      Vec<double> sum[kWide];
      REGDEEP_UNROLL for (int k = 0; k < kWide; ++k) sum[k] =
          widened(start + f + k * kLanes<double>);
      for (int i = 0; i < count; ++i) {
        const T* const atom = atoms + int64_t(index[i]) * width + f;
        REGDEEP_UNROLL for (int k = 0; k < kWide; ++k) sum[k] -=
            widened(atom + k * kLanes<double>) * weight[i];
      }
      REGDEEP_UNROLL for (int k = 0; k < kWide; ++k) store(result + f + k * kLanes<double>, sum[k]);
    }
  }

  // result[i] = probe . atoms[index[i]], in double.
  template <class T>
  static void products(const double* probe, const T* atoms, int width, const int* index, int count,
                       double* result) {
    constexpr int n = kLanes<double>;
    for (int i = 0; i < count; ++i) {
      const T* const atom = atoms + int64_t(index[i]) * width;
      Vec<double> even = {}, odd = {};
      for (int f = 0; f < width; f += 2 * n) {
        even += load(probe + f) * widened(atom + f);
        odd += load(probe + f + n) * widened(atom + f + n);
      }
      result[i] = lane_sum<double>(even + odd);
    }
  }

  template <class Test>
  static REGDEEP_INLINE bool any(int count, Test test) {
    int64_t found = 0;
#pragma omp simd reduction(| : found)
    for (int i = 0; i < count; ++i) found |= test(i);
    return found;
  }

  template <class Score>
  static Best<double> best(int count, Score score) {
    Best<double> found = {-std::numeric_limits<double>::infinity(), 0};
    for (int i = 0; i < count; ++i) {
      if (const double value = score(i); value > found.value) found = {value, i};
    }
    return found;
  }

  // The first of the atoms whose correlation is furthest above its bar.
  template <class T>
  static Best<T> most_above(const T* correlation, const T* bar, int atoms, bool positive) {
    // Several searches side by side, since each comparison waits for the one before.
    constexpr int kWays = kRegisters / 8;
    Vec<T> top[kWays], where[kWays] = {}, at;
    for (Vec<T>& way : top) way = splat(-std::numeric_limits<T>::infinity());
    for (int l = 0; l < kLanes<T>; ++l) at[l] = l;
    const auto look = [&](int way, int j) {
      const Vec<T> c = load(correlation + j);
      const Vec<T> excess = (positive ? c : magnitude<T>(c)) - load(bar + j);
      where[way] = excess > top[way] ? at : where[way];
      top[way] = greater(top[way], excess);
      at += kLanes<T>;
    };
    int j = 0;
    for (; j + kWays * kLanes<T> <= atoms; j += kWays * kLanes<T>) {
      REGDEEP_UNROLL for (int way = 0; way < kWays; ++way) look(way, j + way * kLanes<T>);
    }
    for (; j < atoms; j += kLanes<T>) look(0, j);

    Vec<T> highest = top[0], first = splat<T>(atoms - 1);
    REGDEEP_UNROLL for (int way = 1; way < kWays; ++way) highest = greater(highest, top[way]);
    const T value = fold_lanes<T>(highest, [](auto a, auto b) { return greater(a, b); });
    REGDEEP_UNROLL for (int way = 0; way < kWays; ++way) {
      first = top[way] == value ? lesser(first, where[way]) : first;
    }
    return {value, int(fold_lanes<T>(first, [](auto a, auto b) { return lesser(a, b); }))};
  }

  template <class T>
  static REGDEEP_INLINE void prefetch(const T* row, int atoms) {
    // A longer burst fills Intel's line buffers, and stalls the work that should hide it.
    const int count = is_intel_avx512() ? lesser(atoms, 16 * kLanes<T>) : atoms;
    for (int j = 0; j < count; j += 64 / sizeof(T)) __builtin_prefetch(row + j);
  }

  // result = start - sum over i of weight[i] gram[index[i]]. The order turns round as `count`
  // grows, so that a call begins with the rows that the last one left in L1.
  template <class T>
  static void subtract_rows(const T* start, const T* gram, int atoms, const int* index,
                            const T* weight, int count, T* result) {
    // Sixteen narrow registers hold too short a piece of a row for the prefetcher to follow. Long
    // rows then go a few at a time, from end to end. The sums keep their order, and so their bits.
    if (kRegisters == 16 && atoms >= 512 && count > 0) {
      int n = 0;
      const auto stream = [&](auto together) {
        constexpr int kRows = decltype(together)::value;
        for (; n + kRows <= count; n += kRows, start = result) {
          const T* rows[kRows];
          T factors[kRows];
          REGDEEP_UNROLL for (int r = 0; r < kRows; ++r) {
            const int i = count % 2 ? n + r : count - 1 - n - r;
            rows[r] = gram + int64_t(index[i]) * atoms, factors[r] = weight[i];
          }
          for (int64_t j = 0; j < atoms; j += kLanes<T>) {
            Vec<T> sum = load(start + j);
            REGDEEP_UNROLL for (int r = 0; r < kRows; ++r) sum -= load(rows[r] + j) * factors[r];
            store(result + j, sum);
          }
        }
      };
      stream(Constant<6>());
      stream(Constant<3>());
      stream(Constant<1>());
      return;
    }
    int j = 0;
    const auto run = [&](auto wide) {
      constexpr int kWide = decltype(wide)::value;
      for (; j + kWide * kLanes<T> <= atoms; j += kWide * kLanes<T>) {
        Vec<T> sum[kWide];
        REGDEEP_UNROLL for (int k = 0; k < kWide; ++k) sum[k] = load(start + j + k * kLanes<T>);
        for (int n = 0; n < count; ++n) {
          const int i = count % 2 ? n : count - 1 - n;
          const T* const row = gram + int64_t(index[i]) * atoms + j;
          REGDEEP_UNROLL for (int k = 0; k < kWide; ++k) {
            sum[k] -= load(row + k * kLanes<T>) * weight[i];
          }
        }
        REGDEEP_UNROLL for (int k = 0; k < kWide; ++k) store(result + j + k * kLanes<T>, sum[k]);
      }
    };
    run(Constant<kRegisters / 2>());
    run(Constant<4>());
    run(Constant<1>());
  }

  // In both products, `columns` is a multiple of 8.
  static void multiply(const double* matrix, int stride, int rows, int columns,
                       const double* vector, double* result) {
    for (int r = 0; r < rows; ++r) result[r] = dot(matrix + int64_t(r) * stride, vector, columns);
  }

  static void multiply_transposed(const double* matrix, int stride, int rows, int columns,
                                  const double* vector, double* result) {
    int j = 0;
    const auto run = [&](auto wide) {
      constexpr int kWide = decltype(wide)::value;
      for (; j + kWide * kLanes<double> <= columns; j += kWide * kLanes<double>) {
        Vec<double> sum[kWide] = {};
        for (int64_t r = 0; r < rows; ++r) {
          REGDEEP_UNROLL for (int k = 0; k < kWide; ++k) {
            sum[k] += load(matrix + r * stride + j + k * kLanes<double>) * vector[r];
          }
        }
        memcpy(result + j, sum, sizeof sum);
      }
    };
    run(Constant<4>());
    run(Constant<2>());
    run(Constant<1>());
  }

  template <class T>
  static int nonzeros(const T* dense, int atoms, int* index, T* values) {
    int count = 0;
    for (int j = 0; j < atoms; ++j) {
      index[count] = j, values[count] = dense[j];
      count += dense[j] != 0;
    }
    return count;
  }
};

template <class T, Job kJob>
void solve_all(const SparseCode& args, int threads) {
  std::atomic<int64_t> next = 0, busy = 0;
  std::atomic<bool> stop = false;
  parallel_team(args.signals < 2 ? 1 : threads, [&](const Team& team) {
    [[maybe_unused]] const FlushDenormals flush;
    const Scratch<char> workspace(sparse_workspace_bytes(args));
    Watch watch(team.member == 0 ? args.interrupted : nullptr, stop);
    const int64_t share = args.signals < 64 * threads || args.only_doubtful ? 1 : 8;
    std::optional<MaskedPursuit<T>> masked;
    if (kJob == Job::kDirectSearch && args.mask && args.solver == Solver::kOmp && !args.positive) {
      masked.emplace(args);
    }
    ++busy;
    for (int64_t first; !stop && (first = next.fetch_add(share)) < args.signals;) {
      for (int64_t signal = first; signal < lesser(first + share, args.signals); ++signal) {
        if (kJob == Job::kDirectSearch && masked) {
          masked->template solve<VectorLanes>(signal, watch);
          if (args.outcomes[signal] != kDoubtful) continue;
        }
        solve<T, VectorLanes, kJob>(args, signal, workspace.data(), watch);
      }
    }
    --busy;
    // Another thread's last signal may be a long one.
    for (int waits = 0; team.member == 0 && busy > 0; watch.ask()) {
      if (++waits < 1000) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(std::chrono::microseconds(100));
      }
    }
  });
}

template <class T, class Matrix>
void correlate_all(const Correlate& args, int threads) {
  constexpr int64_t kBlock = 120;
  Matrix atoms(args.features, args.atoms);
  parallel_ranges(threads, atoms.count, [&](int64_t begin, int64_t end) {
    for (int64_t p = begin; p < end; ++p) {
      atoms.pack_transposed(p, static_cast<const T*>(args.dictionary));
    }
  });
  parallel_ranges(threads, args.signals, [&](int64_t begin, int64_t end) {
    [[maybe_unused]] const FlushDenormals flush;
    const int64_t most = lesser(kBlock, end - begin);
    typename Matrix::Lists lists(most, args.features);
    const Scratch<T> padded(most * atoms.width);
    for (int64_t first = begin; first < end; first += kBlock) {
      const int64_t rows = lesser(kBlock, end - first);
      atoms.multiply(static_cast<const T*>(args.input) + first * args.features, args.features, rows,
                     lists, padded.data(), atoms.width);
      for (int64_t n = 0; n < rows; ++n) {
        std::copy_n(&padded[n * atoms.width], args.atoms,
                    static_cast<T*>(args.result) + (first + n) * args.atoms);
      }
    }
  });
}

}  // namespace

void sparse_code(const SparseCode& args, const Context& context) {
  visit_math(args.dtype, [&](auto t) {
    using T = decltype(t);
    const std::array solvers = {solve_all<T, Job::kSearch>, solve_all<T, Job::kDirectSearch>,
                                solve_all<T, Job::kSupport>, solve_all<T, Job::kDirectSupport>,
                                solve_all<T, Job::kGroups>};
    solvers[int(job_of(args))](args, context.threads);
  });
}

void scale_rows(const ScaleRows& args, const Context& context) {
  visit_math(args.dtype, [&](auto t) {
    const int threads = args.rows * args.width < 1 << 16 ? 1 : context.threads;
    parallel_ranges(threads, args.rows, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) scale_row<decltype(t), VectorLanes>(args, row);
    });
  });
}

void correlate(const Correlate& args, const Context& context) {
  visit_math(args.dtype, [&](auto t) {
    using T = decltype(t);
    // A weighted row of a strip takes three loads, which Intel's two ports make slower than panels.
    const bool strips =
        !is_intel_avx512() && Strips<T>::suits(static_cast<const T*>(args.input), args.features,
                                               args.signals / context.threads);
    (strips ? correlate_all<T, Strips<T>> : correlate_all<T, Panels<T>>)(args, context.threads);
  });
}

}  // namespace regdeep::REGDEEP_ISA
