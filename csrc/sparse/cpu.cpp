// Sparse coding on the CPU: a thread solves one signal at a time, with vectors across the atoms.
#include <array>
#include <optional>

#include "common/kernels.h"
#include "common/processor.h"
#include "common/strips.h"
#include "common/tasks.h"
#include "sparse/few_atoms.h"
#include "sparse/few_signals.h"
#include "sparse/group_lasso.h"
#include "sparse/masked_pursuit.h"
#include "sparse/stored_signal.h"

namespace regdeep::REGDEEP_ISA {
namespace {

// Two choices below were tuned on an Ice Lake, and their alternatives on Zen 5. The bits agree.
REGDEEP_INLINE bool is_intel_avx512() { return kVectorBytes == 64 && processor.is_intel; }

struct VectorLanes {
  // A solver calls this with its multiply-adds. One step is too short to read the clock for.
  struct Poll {
    Tasks& tasks;
    int64_t unchecked = 0;

    REGDEEP_INLINE void operator()(int64_t work) {
      if ((unchecked += work + 256) > 1 << 20) unchecked = 0, tasks.check();
    }
  };

  template <class Work>
  static REGDEEP_INLINE void each(int count, Work work) {
#pragma omp simd
    for (int i = 0; i < count; ++i) work(i);
  }
  // For work that gathers, scatters or has a loop of its own, which vectors do not speed up.
  template <class Work>
  static REGDEEP_INLINE void each_scalar(int count, Work work) {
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

  // The first of the atoms whose correlation is furthest above its threshold.
  template <class T>
  static Best<T> most_above(const T* correlation, const T* threshold, int atoms, bool positive) {
    // Several searches side by side, since each comparison waits for the one before.
    constexpr int kWays = kRegisters / 8;
    Vec<T> top[kWays], where[kWays] = {}, at;
    for (Vec<T>& way : top) way = splat(-std::numeric_limits<T>::infinity());
    for (int l = 0; l < kLanes<T>; ++l) at[l] = l;
    const auto look = [&](int way, int j) {
      const Vec<T> c = load(correlation + j);
      const Vec<T> excess = (positive ? c : magnitude<T>(c)) - load(threshold + j);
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

// Not inlined, so that each solver is compiled once.
template <class T, Job kJob>
__attribute__((noinline)) void solve_one(const SparseCode& args, int64_t signal, void* workspace,
                                         VectorLanes::Poll& poll) {
  solve<T, VectorLanes, kJob>(args, signal, workspace, poll);
}

bool is_masked_pursuit(const SparseCode& args) {
  return args.mask && args.solver == Solver::kOmp && !args.positive;
}

template <class T, Job kJob>
void solve_all(const SparseCode& args, const Context& context) {
  // A task is one signal, or a few where there are many.
  const int64_t most = args.only == kSolved ? greater<int64_t>(8, 1024 / args.atoms) : 1;
  const int64_t share = std::clamp<int64_t>(args.signals / (16 * context.threads), 1, most);
  Tasks tasks(context);
  tasks.share(ceil_div(args.signals, share), [&] {
    [[maybe_unused]] const FlushDenormals flush;
    const Scratch<char> workspace(args.layout.bytes);
    VectorLanes::Poll poll{tasks};
    std::optional<MaskedPursuit<T>> masked;
    if (kJob == Job::kDirectSearch && is_masked_pursuit(args)) masked.emplace(args);
    for (int64_t task; tasks.take(task);) {
      const int64_t end = lesser((task + 1) * share, args.signals);
      for (int64_t signal = task * share; signal < end; ++signal) {
        if (kJob == Job::kDirectSearch && masked) {
          masked->template solve<VectorLanes>(signal, poll);
          if (args.outcomes[signal] != kDoubtful) continue;
        }
        solve_one<T, kJob>(args, signal, workspace.data(), poll);
      }
    }
  });
}

template <class T>
void solve_stored(SparseCode args, const Context& context) {
  int64_t longest = 1;
  for (int64_t n = 0; n < args.signals; ++n) {
    longest = greater(longest, args.stored.starts[n + 1] - args.stored.starts[n]);
  }
  args.width = round_up(longest, 16);
  args.layout = sparse_layout(args, args.capacity, kThreadPadding);
  Tasks tasks(context);
  tasks.share(args.signals, [&] {
    [[maybe_unused]] const FlushDenormals flush;
    const Scratch<char> workspace(args.layout.bytes);
    VectorLanes::Poll poll{tasks};
    StoredSignal<T, VectorLanes> stored(args, args.width);
    for (int64_t signal; tasks.take(signal);) {
      const SparseCode own = stored.problem(signal);
      if (is_masked_pursuit(own)) {
        MaskedPursuit<T>(own).template solve<VectorLanes>(0, poll);
        if (*own.outcomes != kDoubtful) continue;
      }
      solve_one<T, Job::kDirectSearch>(own, 0, workspace.data(), poll);
    }
  });
}

template <class T, class Matrix>
void correlate_all(const Correlate& args, const Context& context) {
  Tasks tasks(context);
  Matrix atoms(args.features, args.atoms);
  tasks.ranges(atoms.count, 1, [&](int64_t panel, int64_t) {
    atoms.pack_transposed(panel, static_cast<const T*>(args.dictionary));
  });
  // Each thread gets as many blocks as the others, and no block takes long.
  const int64_t most =
      std::clamp<int64_t>((int64_t(1) << 32) / (args.features * args.atoms), 12, 120);
  const int64_t block =
      ceil_div(args.signals, round_up(ceil_div(args.signals, most), context.threads));
  tasks.share(ceil_div(args.signals, block), [&] {
    [[maybe_unused]] const FlushDenormals flush;
    typename Matrix::Lists lists(block, args.features);
    const bool in_place = atoms.width == args.atoms;
    const Scratch<T> padded(in_place ? 0 : block * atoms.width);
    for (int64_t task; tasks.take(task);) {
      const int64_t first = task * block, rows = lesser(block, args.signals - first);
      T* const result = static_cast<T*>(args.result) + first * args.atoms;
      atoms.multiply(static_cast<const T*>(args.input) + first * args.features, args.features, rows,
                     lists, in_place ? result : padded.data(), atoms.width);
      for (int64_t n = 0; !in_place && n < rows; ++n) {
        std::copy_n(&padded[n * atoms.width], args.atoms, result + n * args.atoms);
      }
    }
  });
}

}  // namespace

void sparse_code(const SparseCode& given, const Context& context) {
  SparseCode args = given;
  args.layout = sparse_layout(args, args.capacity, kThreadPadding);
  visit_math(args.dtype, [&](auto t) {
    using T = decltype(t);
    if (args.stored.starts) return solve_stored<T>(args, context);
    if (!args.sizes && args.solver == Solver::kLasso) return FewAtoms<T>(args).solve(context);
    if (args.most_slots) return FewSignals<T, VectorLanes>(args, context).solve();
    const std::array solvers = {solve_all<T, Job::kSearch>, solve_all<T, Job::kDirectSearch>,
                                solve_all<T, Job::kSupport>, solve_all<T, Job::kDirectSupport>,
                                solve_all<T, Job::kGroups>};
    solvers[int(job_of(args))](args, context);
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
  if (args.signals == 0 && !args.fingerprint) return;
  visit_math(args.dtype, [&](auto t) {
    using T = decltype(t);
    if (args.by_rows && args.input == args.dictionary) return gram_by_rows<T>(args, context);
    if (args.by_rows) return correlate_by_rows<T>(args, context);
    // A weighted row of a strip takes three loads, which Intel's two ports make slower than panels.
    const bool strips =
        !is_intel_avx512() && Strips<T>::suits(static_cast<const T*>(args.input), args.features,
                                               args.signals / context.threads);
    (strips ? correlate_all<T, Strips<T>> : correlate_all<T, Panels<T>>)(args, context);
  });
}

}  // namespace regdeep::REGDEEP_ISA
