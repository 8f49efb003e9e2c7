// Updates from the Gram matrix. Each vector lane is a row, so a step needs no sum across lanes.
#include "nmf/rows.h"

namespace regdeep::REGDEEP_ISA {
namespace {

template <class T>
class GramBlock {
 public:
  using V = Vec<T>;
  static constexpr int kGroups = 4, kRows = kGroups * kLanes<T>;

  GramBlock(const GramUpdate& update, Tasks& tasks)
      : update_(update),
        a_(update.factor),
        tasks_(tasks),
        size_(round_up(a_.atoms, kLanes<T>) * kRows),
        memory_(5 * size_ + kLanes<T>) {
    for (int64_t atom = 0; atom < a_.atoms; ++atom) {
      std::fill_n(part(kL1) + atom * kRows, kRows, penalty_at<T>(a_.l1, 0, 0, atom));
    }
  }

  void solve(int64_t first) {
    const int64_t rows = lesser<int64_t>(kRows, a_.rows - first);
    read(a_.start, first, rows, kValues);
    read(update_.cross, first, rows, kCross);
    if (a_.l1_stride) read(a_.l1, first, rows, kL1);
    for (int64_t sweep = 0; sweep < a_.sweeps; ++sweep) a_.multiplicative ? multiply() : descend();
    if (a_.losses) measure(a_.losses + first, rows);
    // A square that passes the end of its rows spills into the next ones, which are written later.
    for (int64_t row = 0; row < rows; row += kLanes<T>) {
      for (int64_t atom = size_ / kRows - kLanes<T>; atom >= 0; atom -= kLanes<T>) {
        turn(part(kValues) + atom * kRows + row, kRows, part(kStaged) + row * a_.atoms + atom,
             a_.atoms);
      }
    }
    finish_factor(a_, part(kStaged), first * a_.atoms, rows * a_.atoms);
  }

 private:
  // All are (atoms, kRows), but for the last, which is (kRows, atoms).
  enum Part { kValues, kCross, kL1, kNext, kStaged };
  T* part(Part which) const { return memory_.data() + which * size_; }
  V* at(Part which, int64_t atom) const { return reinterpret_cast<V*>(part(which) + atom * kRows); }
  const T* gram(int64_t atom) const {
    return static_cast<const T*>(update_.gram) + atom * a_.atoms;
  }

  static __attribute__((noinline)) void turn(const T* from, int64_t from_stride, T* to,
                                             int64_t to_stride) {
    transpose_block(from, from_stride, to, to_stride);
  }

  void read(const void* matrix, int64_t first, int64_t rows, Part to) {
    const T* from = static_cast<const T*>(matrix) + first * a_.atoms;
    if ((a_.rows - first - kRows) * a_.atoms < kLanes<T>) {  // a square could pass the array's end
      T* const end = std::copy_n(from, rows * a_.atoms, part(kStaged));
      std::fill(end, part(kStaged) + size_ + kLanes<T>, T(0));
      from = part(kStaged);
    }
    for (int64_t row = 0; row < kRows; row += kLanes<T>) {
      for (int64_t atom = 0; atom < a_.atoms; atom += kLanes<T>) {
        turn(from + row * a_.atoms + atom, a_.atoms, part(to) + atom * kRows + row, kRows);
      }
    }
  }

  // Calls use(atom, group, sum) with each atom's products of the values and the Gram matrix.
  template <class Use>
  REGDEEP_INLINE void each_product(Use use) {
    const V* const values = at(kValues, 0);
    for (int64_t atom = 0, atoms = a_.atoms; atom < atoms; ++atom) {
      if (atom % 256 == 255) tasks_.check();
      const T* const row = gram(atom);
      V sums[kGroups] = {};
      for (int64_t other = 0; other < atoms; ++other) {
        REGDEEP_UNROLL for (int g = 0; g < kGroups; ++g) {
          sums[g] += row[other] * values[other * kGroups + g];
        }
      }
      REGDEEP_UNROLL for (int g = 0; g < kGroups; ++g) use(atom, g, sums[g]);
    }
  }

  void descend() {
    each_product([&](int64_t atom, int g, V sum) {
      const T l2 = penalty_at<T>(a_.l2, 0, 0, atom);
      V& value = at(kValues, atom)[g];
      const V gradient = sum - at(kCross, atom)[g] + (at(kL1, atom)[g] + l2 * value);
      value = parabola_step(value, gradient, gram(atom)[atom] + l2);
    });
  }

  void multiply() {
    each_product([&](int64_t atom, int g, V sum) {
      const V value = at(kValues, atom)[g];
      const V fall = sum + at(kL1, atom)[g] + penalty_at<T>(a_.l2, 0, 0, atom) * value;
      at(kNext, atom)[g] = multiplicative_step(value, at(kCross, atom)[g], fall, T(a_.least));
    });
    std::copy_n(part(kNext), a_.atoms * kRows, part(kValues));
  }

  void measure(double* losses, int64_t rows) {
    each_product([&](int64_t atom, int g, V sum) {
      at(kNext, atom)[g] = at(kValues, atom)[g] * (T(0.5) * sum - at(kCross, atom)[g]);
    });
    std::fill_n(losses, rows, 0.0);
    for (int64_t atom = 0; atom < a_.atoms; ++atom) {
      for (int64_t row = 0; row < rows; ++row) losses[row] += part(kNext)[atom * kRows + row];
    }
  }

  const GramUpdate& update_;
  const FactorUpdate& a_;
  Tasks& tasks_;
  const int64_t size_;
  Zeros<T> memory_;
};

}  // namespace

void update_by_gram(const GramUpdate& update, const Context& context) {
  Tasks tasks(context);
  const FactorUpdate& a = update.factor;
  visit_math(a.dtype, [&](auto t) {
    using Block = GramBlock<decltype(t)>;
    const int64_t work = Block::kGroups * a.atoms * (a.atoms * a.sweeps + 32);
    const int64_t rows = ceil_div(kFactorTask, work) * Block::kRows;
    tasks.share(ceil_div(a.rows, rows), [&] {
      [[maybe_unused]] const FlushDenormals flush;
      Block block(update, tasks);
      for (int64_t task; tasks.take(task);) {
        const int64_t end = lesser(a.rows, (task + 1) * rows);
        for (int64_t first = task * rows; first < end; first += Block::kRows) block.solve(first);
      }
    });
  });
}

}  // namespace regdeep::REGDEEP_ISA
