// The product of binary hidden states with the transpose of the weights' panels.
//
// Training changes the weights at every batch, so it keeps no transposed copy. It transposes a
// strip of one cache line at a time, into a table of every sum of a few hidden units' weights. A
// chain then takes one row of the table for those few units, however many of them are on, and no
// branch depends on a state.
#pragma once

#include "common/product.h"
#include "gibbs/bits.h"

namespace regdeep::REGDEEP_ISA {

template <class T>
class Feedback {
 public:
  using V = Vec<T>;
  static constexpr int kStrip = 64 / sizeof(T), kWide = 64 / sizeof(V);
  static constexpr int kColumns = Panels<T>::kColumns;
  // The hidden units of one table.
  static constexpr int kLeaf = kColumns < 64 ? kColumns : 64;

  // For up to `panels` panels at a time. Few chains do not pay for large tables.
  Feedback(int64_t chains, int64_t panels)
      : chains_(chains),
        bits_(chains < 24 ? 2 : 4),
        codes_(panels * chains * kColumns / bits_),
        table_(kLeaf / 4 * 16 * kStrip),
        sums_((65 - __builtin_clzll(panels)) * chains * kStrip) {}

  // Takes a chain's states of the `leaf`th kLeaf units, counted from the first panel of `multiply`.
  void set(int64_t leaf, int64_t chain, uint64_t states) {
    std::uint8_t* const code = &codes_[(leaf * chains_ + chain) * (kLeaf / bits_)];
    // In 8 bytes, which an x86 address scales for free.
    if (bits_ == 4) {
      for (int g = 0; g < kLeaf / 4; ++g) code[g] = (states >> 4 * g & 15) * 8;
    } else {
      for (int g = 0; g < kLeaf / 2; ++g) code[g] = (states >> 2 * g & 3) * 8;
    }
  }

  // Each chain's input from the `span` panels at `first`, as far as they exist. `span` is a power
  // of two, and the panels are added as a balanced tree, which the caller may continue.
  template <class BeforeStrip>
  void multiply(const Panels<T>& weights, int64_t first, int64_t span, int64_t chains, T* result,
                int64_t stride, BeforeStrip before_strip) {
    for (int64_t row = 0; row < weights.inputs; row += kStrip) {
      before_strip();
      subtree({weights, first, row, chains}, first, span, sums_.vectors());
      for (int64_t c = 0; c < chains; ++c) {
        claim(result + c * stride + row + kStrip, 64);
        memcpy(result + c * stride + row, &sums_[c * kStrip], 64);
      }
    }
  }

 private:
  struct Strip {
    const Panels<T>& weights;
    int64_t first, row, chains;
  };

  // `sums` is followed by space for the deeper levels.
  void subtree(const Strip& strip, int64_t panel, int64_t span, V* sums) {
    if (span == 1) return bits_ == 4 ? sum<4>(strip, panel, sums) : sum<2>(strip, panel, sums);
    subtree(strip, panel, span / 2, sums);
    if (panel + span / 2 >= strip.weights.count) return;
    V* const right = sums + chains_ * kWide;
    subtree(strip, panel + span / 2, span / 2, right);
    for (int64_t i = 0; i < strip.chains * kWide; ++i) sums[i] += right[i];
  }

  template <int kBits>
  void sum(const Strip& strip, int64_t panel, V* sums) {
    constexpr int kGroups = kLeaf / kBits, kBytes = 64 << kBits;
    const int columns = strip.weights.columns(panel);
    const T* const rows = strip.weights.row(panel, strip.row);
    const char* const table = reinterpret_cast<const char*>(table_.data());
    for (int first = 0; first < columns; first += kLeaf) {
      const int units = lesser(kLeaf, columns - first);
      tabulate<kBits>(rows + first, columns, units);
      const int64_t leaf = ((panel - strip.first) * kColumns + first) / kLeaf;
      const std::uint8_t* code = &codes_[leaf * chains_ * kGroups];
      const auto look_up = [&](const int groups) REGDEEP_INLINE_LAMBDA {
        for (int64_t c = 0; c < strip.chains; ++c, code += kGroups) {
          V sum[kWide];
          REGDEEP_UNROLL for (int k = 0; k < kWide; ++k) sum[k] = first ? sums[c * kWide + k] : V{};
          REGDEEP_UNROLL for (int g = 0; g < groups; ++g) {
            const V* const row = reinterpret_cast<const V*>(table + g * kBytes + code[g] * 8);
            REGDEEP_UNROLL for (int k = 0; k < kWide; ++k) sum[k] += row[k];
          }
          REGDEEP_UNROLL for (int k = 0; k < kWide; ++k) sums[c * kWide + k] = sum[k];
        }
      };
      units == kLeaf ? look_up(kGroups) : look_up(int(ceil_div(units, kBits)));
    }
  }

  template <int kBits>
  void tabulate(const T* rows, int stride, int units) {
    for (int j = 0; j < units; j += 4) {
      prefetch(rows + (kStrip + j * kStrip / kLeaf) * stride, 4 * 64);
      REGDEEP_UNROLL for (int k = 0; k < kWide; ++k) {
        V weight[4];
        four_columns(rows + k * kLanes<T> * stride + j, stride, units - j, weight);
        REGDEEP_UNROLL for (int g = 0; g < 4; g += kBits) {
          V* const to = table_.vectors() + ((j + g) / kBits << kBits) * kWide + k;
          const V low[4] = {V{}, weight[g], weight[g + 1], weight[g] + weight[g + 1]};
          const V high[4] = {V{}, weight[2], weight[3], weight[2] + weight[3]};
          REGDEEP_UNROLL for (int code = 0; code < 1 << kBits; ++code) {
            to[code * kWide] = code < 4        ? low[code % 4]
                               : code % 4 == 0 ? high[code / 4]
                                               : low[code % 4] + high[code / 4];
          }
        }
      }
    }
  }

  // Four columns of kLanes rows, of which `real` or all exist. Loads do half of the transposition.
  static REGDEEP_INLINE void four_columns(const T* from, int stride, int real, V* column) {
#if defined(__AVX2__)
    if constexpr (sizeof(T) == 4) {
      V row[4];
      REGDEEP_UNROLL for (int r = 0; r < 4; ++r) {
        const auto part = [&](int i) { return _mm_load_ps(from + (4 * i + r) * stride); };
#if defined(__AVX512F__)
        row[r] = _mm512_maskz_broadcast_f32x4(0xffff, part(0));
        REGDEEP_UNROLL for (int i = 1; i < 4; ++i) {
          row[r] = _mm512_mask_broadcast_f32x4(row[r], 15 << 4 * i, part(i));
        }
#else
        row[r] = _mm256_set_m128(part(1), part(0));
#endif
      }
      const auto zip = [](V a, V b, int half) -> V {
#if defined(__AVX512F__)
        return half ? _mm512_maskz_unpackhi_ps(0xffff, a, b)
                    : _mm512_maskz_unpacklo_ps(0xffff, a, b);
#else
        return half ? _mm256_unpackhi_ps(a, b) : _mm256_unpacklo_ps(a, b);
#endif
      };
      REGDEEP_UNROLL for (int j = 0; j < 4; ++j) {
        column[j] = zip(zip(row[0], row[2], j / 2), zip(row[1], row[3], j / 2), j % 2);
      }
      return;
    }
#else
    if constexpr (sizeof(T) == 4) {
      REGDEEP_UNROLL for (int r = 0; r < 4; ++r) column[r] = load(from + r * stride);
      return transpose<T>(column);
    }
#endif
    for (int j = 0; j < 4; ++j) {
      V lanes = {};
      for (int l = 0; j < real && l < kLanes<T>; ++l) lanes[l] = from[l * stride + j];
      column[j] = lanes;
    }
  }

  const int64_t chains_;
  const int bits_;               // hidden units in one look-up
  Scratch<std::uint8_t> codes_;  // (leaves, chains, look-ups)
  Scratch<T> table_, sums_;
};

}  // namespace regdeep::REGDEEP_ISA
