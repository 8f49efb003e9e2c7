// The CPU's product of a batch of states with a weight matrix.
//
// Most units of a trained RBM are off, so a chain's input is the sum of a few rows. Where many are
// on, a dense product shares each row between chains. Both add the rows in the same order, so the
// choice, the batch and the thread count change no bit of the result, which a BLAS cannot promise.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "common/simd.h"

namespace regdeep::REGDEEP_ISA {

// The units that are not zero in each of a batch of states.
template <class T>
class ActiveUnits {
 public:
  ActiveUnits(int64_t chains, int64_t units)
      : stride_(units + 16), indices_(chains * stride_), counts_(chains) {}

  void find(int64_t chain, const T* state, int64_t units) {
    uint32_t* list = indices_.data() + chain * stride_;
    int64_t count = 0, i = 0;
#ifdef __AVX512F__
    if constexpr (sizeof(T) == 4) {
      Vec<uint32_t> at = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
      for (; i < units; i += 16, at += 16) {
        const __mmask16 inside = (1u << lesser<int64_t>(units - i, 16)) - 1;
        const __mmask16 on =
            _mm512_cmp_ps_mask(_mm512_maskz_loadu_ps(inside, state + i), Vec<T>{}, _CMP_NEQ_UQ);
        _mm512_storeu_si512(list + count, _mm512_maskz_compress_epi32(on, __m512i(at)));
        count += __builtin_popcount(on);
      }
    }
#endif
    for (; i < units; ++i) {
      list[count] = uint32_t(i);
      count += bit_cast<Word<T>>(state[i]) != 0;
    }
    counts_[chain] = count;
  }

  int64_t total(int64_t begin, int64_t end) const {
    return std::accumulate(counts_.begin() + begin, counts_.begin() + end, int64_t(0));
  }
  const uint32_t* begin(int64_t chain) const { return indices_.data() + chain * stride_; }
  const uint32_t* end(int64_t chain) const { return begin(chain) + counts_[chain]; }

 private:
  const int64_t stride_;
  Scratch<uint32_t> indices_;
  std::vector<int64_t> counts_;
};

// An (inputs, outputs) matrix cut into panels of columns, each contiguous so that it stays in the
// L2 cache while every chain of a batch passes over it.
template <class T, int kPanelVectors = 8>
class Panels {
 public:
  using V = Vec<T>;
  using Lists = ActiveUnits<T>;
  static constexpr int kVectors = kPanelVectors, kColumns = kVectors * kLanes<T>;

  // With `depth`, each panel ends in rows of zeros up to that number.
  Panels(int64_t inputs, int64_t outputs, int64_t depth = 0)
      : inputs(inputs),
        outputs(outputs),
        count(ceil_div(outputs, kColumns)),
        width((count - 1) * kColumns + vectors(count - 1) * kLanes<T>),
        depth_(greater(inputs, depth)),
        data_(depth_ * width) {
    for (int64_t p = 0; p < count; ++p) std::fill(row(p, inputs), row(p, depth_), T(0));
  }

  const int64_t inputs, outputs, count, width;

  int columns(int64_t panel) const {
    return panel < count - 1 ? kColumns : int(width - panel * kColumns);
  }
  T* row(int64_t panel, int64_t i) const {
    return data_.data() + panel * kColumns * depth_ + i * columns(panel);
  }

  // Fills one panel from an (inputs, outputs) matrix.
  void pack(int64_t panel, const T* matrix) {
    const int n = vectors(panel);
    for (int64_t i = 0; i < inputs; ++i) {
      for (int k = 0; k < n; ++k) {
        start(panel)[i * n + k] =
            read(matrix + i * outputs, panel * kColumns + k * kLanes<T>, outputs);
      }
    }
  }

  // Fills one panel from an (outputs, inputs) matrix.
  void pack_transposed(int64_t panel, const T* matrix) {
    const int n = vectors(panel);
    V* const to = start(panel);
    for (int k = 0; k < n; ++k) {
      const int64_t j = panel * kColumns + k * kLanes<T>;
      for (int64_t i = 0; i < inputs; i += kLanes<T>) {
        V block[kLanes<T>];
        REGDEEP_UNROLL for (int l = 0; l < kLanes<T>; ++l) {
          block[l] = j + l < outputs ? read(matrix + (j + l) * inputs, i, inputs) : V{};
        }
        transpose<T>(block);
        REGDEEP_UNROLL for (int l = 0; l < kLanes<T>; ++l) {
          if (i + l < inputs) to[(i + l) * n + k] = block[l];
        }
      }
    }
  }

  void unpack_transposed(int64_t panel, T* matrix) const {
    const int64_t first = panel * kColumns, n = columns(panel), real = lesser(n, outputs - first);
    const T* const from = row(panel, 0);
    for (int64_t j = 0; j < real; j += kLanes<T>) {
      int64_t i = 0;
      for (; j + kLanes<T> <= real && i + kLanes<T> <= inputs; i += kLanes<T>) {
        transpose_block(from + i * n + j, n, matrix + (first + j) * inputs + i, inputs);
      }
      for (int64_t k = j; k < lesser(j + kLanes<T>, real); ++k) {
        for (int64_t rest = i; rest < inputs; ++rest)
          matrix[(first + k) * inputs + rest] = from[rest * n + k];
      }
    }
  }

  // Rows of `width` results from rows of `inputs` states.
  void multiply(const T* states, int64_t stride, int64_t chains, ActiveUnits<T>& active, T* result,
                int64_t result_stride) const {
    for (int64_t chain = 0; chain < chains; ++chain)
      active.find(chain, states + chain * stride, inputs);
    for (int64_t panel = 0; panel < count; ++panel) {
      multiply_panel(
          panel, inputs, states, stride, active, 0, chains, [=](int64_t chain, int k, V sum) {
            store(result + chain * result_stride + panel * kColumns + k * kLanes<T>, sum);
          });
    }
  }

  // Calls finish(chain, k, sum) with vector k of the product of each state in [begin, end) with a
  // panel's first `rows` rows. With `skip_empty`, it may leave out a state that is all zeros.
  template <class Finish>
  void multiply_panel(int64_t panel, int64_t rows, const T* states, int64_t stride,
                      const ActiveUnits<T>& active, int64_t begin, int64_t end, Finish finish,
                      bool skip_empty = false) const {
    // A row from L2 costs about twice the multiply-adds that use it.
    const bool dense = double(active.total(begin, end)) > 0.55 * double((end - begin) * rows);
    visit_width(panel, [&](auto n) {
      int64_t chain = begin;
      for (; dense && chain + kTogether <= end; chain += kTogether) {
        sum_all<n()>(start(panel), rows, states + chain * stride, stride, chain, finish);
      }
      for (; chain < end; ++chain) {
        if (skip_empty && active.begin(chain) == active.end(chain)) continue;
        sum_active<n()>(start(panel), states + chain * stride, active.begin(chain),
                        active.end(chain), chain, finish);
      }
    });
  }

  // Calls run(n) with the number of vectors in a panel's row as a compile-time constant.
  template <class Run>
  void visit_width(int64_t panel, Run run) const {
    switch (vectors(panel)) {
      case 1:
        return run(Constant<1>());
      case 2:
        return run(Constant<2>());
      case 4:
        return run(Constant<4>());
      default:
        return run(Constant<kVectors>());
    }
  }

 protected:
  static constexpr int kTogether = kRegisters == 32 ? 5 : 2;

  // The last of the wide panels is 1, 2, 4 or 8 vectors wide.
  int vectors(int64_t panel) const {
    int n = kVectors < 8 ? kVectors : 1;
    while (n < kVectors && n * kLanes<T> < outputs - panel * kColumns) n *= 2;
    return n;
  }
  V* start(int64_t panel) const { return data_.vectors() + panel * kVectors * depth_; }

  static REGDEEP_INLINE V read(const T* row, int64_t at, int64_t length) {
    if (at + kLanes<T> <= length) return load(row + at);
    T rest[kLanes<T>] = {};
    for (int64_t i = at; i < length; ++i) rest[i - at] = row[i];
    return load(rest);
  }

  template <int kWide, class Finish>
  static REGDEEP_INLINE void sum_active(const V* panel, const T* state, const uint32_t* unit,
                                        const uint32_t* end, int64_t chain, Finish& finish) {
    V sum[kWide] = {};
    for (; unit < end; ++unit) {
      const V* row = panel + int64_t(*unit) * kWide;
      const T value = state[*unit];
      REGDEEP_UNROLL for (int k = 0; k < kWide; ++k) sum[k] =
          multiply_add<T>(row[k], splat(value), sum[k]);
    }
    REGDEEP_UNROLL for (int k = 0; k < kWide; ++k) finish(chain, k, sum[k]);
  }

  template <int kWide, class Finish>
  static void sum_all(const V* panel, int64_t rows, const T* states, int64_t stride, int64_t chain,
                      Finish& finish) {
    constexpr int kPart = kWide < 4 ? kWide : 4;
    for (int part = 0; part < kWide; part += kPart) {
      V sum[kTogether][kPart] = {};
      for (int64_t i = 0; i < rows; ++i) {
        const V* row = panel + i * kWide + part;
        REGDEEP_UNROLL for (int c = 0; c < kTogether; ++c) {
          const T value = states[c * stride + i];
          REGDEEP_UNROLL for (int k = 0; k < kPart; ++k) {
            sum[c][k] = multiply_add<T>(row[k], splat(value), sum[c][k]);
          }
        }
      }
      REGDEEP_UNROLL for (int c = 0; c < kTogether; ++c) {
        REGDEEP_UNROLL for (int k = 0; k < kPart; ++k) { finish(chain + c, part + k, sum[c][k]); }
      }
    }
  }

  const int64_t depth_;
  Scratch<T> data_;
};

}  // namespace regdeep::REGDEEP_ISA
