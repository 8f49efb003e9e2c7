// The product of many sparse states with a weight matrix whose columns fit the L1 cache.
//
// `Panels` alone waits for rows from L2. A strip is one cache line wide, so it stays in L1 while
// every chain sums its rows. The rows are added in the same order, and give the same bits.
#pragma once

#include "common/product.h"

namespace regdeep::REGDEEP_ISA {

template <class T>
class Strips : public Panels<T, 64 / sizeof(Vec<T>)> {
 public:
  using V = Vec<T>;
  static constexpr int kWide = 64 / sizeof(V), kTogether = 8 / kWide;
  static constexpr int64_t kMostInputs = 2000;

  // Chains with about as many active units form a group, whose lists are interleaved and are padded
  // with a row of zeros.
  class Lists {
   public:
    Lists(int64_t chains, int64_t units)
        : active_(chains, units),
          order_(round_up(chains, kTogether)),
          ends_(order_.size() / kTogether),
          places_(order_.size() * units),
          values_(order_.size() * units) {}

   private:
    friend Strips;

    // Returns whether every active unit is 1.
    bool fill(const T* states, int64_t stride, int64_t chains, int64_t units) {
      int others = 0;
      for (int64_t c = 0; c < chains; ++c) {
        const T* const state = states + c * stride;
        active_.find(c, state, units);
        for (int64_t i = 0; i < units; ++i) others |= (state[i] != 0) & (state[i] != 1);
        order_[c] = {active_.end(c) - active_.begin(c), c};
      }
      std::sort(order_.begin(), order_.begin() + chains, std::greater());
      // The last chain fills its group, and is computed more than once.
      std::fill(order_.begin() + chains, order_.end(), order_[chains - 1]);
      for (int64_t first = 0, at = 0; first < chains; first += kTogether) {
        const int64_t longest = order_[first].first;
        std::fill_n(places_.data() + at, longest * kTogether, std::uint16_t(units * 8));
        if (others) std::fill_n(values_.data() + at, longest * kTogether, T(0));
        for (int member = 0; member < kTogether; ++member) {
          const auto [count, c] = order_[first + member];
          const uint32_t* const unit = active_.begin(c);
          for (int64_t i = 0; i < count; ++i)
            places_.data()[at + i * kTogether + member] = std::uint16_t(unit[i] * 8);
          for (int64_t i = 0; others && i < count; ++i)
            values_.data()[at + i * kTogether + member] = states[c * stride + unit[i]];
        }
        ends_[first / kTogether] = at += longest * kTogether;
      }
      return !others;
    }

    ActiveUnits<T> active_;
    std::vector<std::pair<int64_t, int64_t>> order_;  // the count of active units, and the chain
    std::vector<int64_t> ends_;
    Scratch<std::uint16_t> places_;  // in 8 bytes, which an x86 address scales for free
    Scratch<T> values_;
  };

  Strips(int64_t inputs, int64_t outputs) : Panels<T, kWide>(inputs, outputs, inputs + 1) {}

  // Strips win where a thread has many states, and fewer than half their units are on.
  static bool suits(const T* states, int64_t units, int64_t share) {
    constexpr int64_t kFewest = 12;
    return share >= kFewest && units <= kMostInputs &&
           2 * std::count(states, states + kFewest * units, T(0)) > kFewest * units;
  }

  void multiply(const T* states, int64_t stride, int64_t chains, Lists& lists, T* result,
                int64_t result_stride) const {
    const bool binary = lists.fill(states, stride, chains, this->inputs);
    for (int64_t strip = 0; strip < this->count; ++strip) {
      (binary ? sum<true> : sum<false>)(this->row(strip, 0), lists, chains,
                                        result + strip * this->kColumns, result_stride);
    }
  }

 private:
  template <bool kBinary>
  static void sum(const T* strip, const Lists& lists, int64_t chains, T* result, int64_t stride) {
    const std::uint16_t* const places = lists.places_.data();
    const T* const values = lists.values_.data();
    for (int64_t first = 0, at = 0; first < chains; first += kTogether) {
      V sums[kTogether][kWide] = {};
      for (const int64_t end = lists.ends_[first / kTogether]; at < end; at += kTogether) {
        REGDEEP_UNROLL for (int c = 0; c < kTogether; ++c) {
          const T* const row = strip + int64_t(places[at + c]) * (8 / sizeof(T));
          REGDEEP_UNROLL for (int k = 0; k < kWide; ++k) {
            const V weights = load(row + k * kLanes<T>);
            sums[c][k] = kBinary ? sums[c][k] + weights
                                 : multiply_add<T>(weights, splat(values[at + c]), sums[c][k]);
          }
        }
      }
      REGDEEP_UNROLL for (int c = 0; c < kTogether; ++c) {
        REGDEEP_UNROLL for (int k = 0; k < kWide; ++k) {
          store(result + lists.order_[first + c].second * stride + k * kLanes<T>, sums[c][k]);
        }
      }
    }
  }
};

}  // namespace regdeep::REGDEEP_ISA
