// Draws units from their activations on the CPU.
#pragma once

#include <algorithm>
#include <cmath>

#include "common/exp.h"
#include "common/philox.h"
#include "gibbs/args.h"
#include "gibbs/bits.h"

namespace regdeep::REGDEEP_ISA {

// One word of each of a span's counters.
struct SpanWords {
  static constexpr int kVectors = kPhiloxLanes / kLanes<float>;
  Vec<uint32_t> of[kVectors];

  REGDEEP_INLINE SpanWords operator^(SpanWords other) const {
    REGDEEP_UNROLL for (int v = 0; v < kVectors; ++v) other.of[v] ^= of[v];
    return other;
  }
  REGDEEP_INLINE SpanWords operator^(uint32_t key) const {
    SpanWords result;
    REGDEEP_UNROLL for (int v = 0; v < kVectors; ++v) result.of[v] = of[v] ^ key;
    return result;
  }
};

struct VectorMultiply {
  using Words = Vec<uint32_t>;
  using Wide = Vec<uint64_t>;

  REGDEEP_INLINE void operator()(Words a, uint32_t b, Words& high, Words& low) const {
#if defined(__aarch64__)
    const uint64x2_t first = vmull_n_u32(vget_low_u32(a), b), second = vmull_high_n_u32(a, b);
    high = vuzp2q_u32(Words(first), Words(second));
#else
    const Wide factor = Wide(splat(b));
    const Wide even = low_products(Wide(a), factor), odd = low_products(Wide(a) >> 32, factor);
#if defined(__AVX512F__)
    high = Words(_mm512_mask_shuffle_epi32(__m512i(odd), 0x5555, __m512i(even), _MM_PERM_CDAB));
#elif defined(__AVX2__)
    high = Words(_mm256_blend_epi32(__m256i(even >> 32), __m256i(odd), 0xaa));
#else
    high = Words((even >> 32) | (odd & 0xffffffff00000000));
#endif
#endif
    low = a * b;
  }
  REGDEEP_INLINE void operator()(const SpanWords& a, uint32_t b, SpanWords& high,
                                 SpanWords& low) const {
    REGDEEP_UNROLL for (int v = 0; v < SpanWords::kVectors;
                        ++v) (*this)(a.of[v], b, high.of[v], low.of[v]);
  }
};

// The random numbers of one layer of one chain.
struct Stream {
  uint64_t key;
  uint32_t chain, half_step, update;

  // Fills the whole spans that hold units [begin, end), and returns the place of unit `begin`.
  const float* fill(float* uniforms, int64_t begin, int64_t end) const {
    Vec<uint32_t> lane;
    for (int l = 0; l < kLanes<float>; ++l) lane[l] = l;
    const int64_t start = begin - begin % kPhiloxSpan;
    for (int64_t span = start; span < end; span += kPhiloxSpan) {
      // The vectors of a span go through the rounds together, and share their keys.
      SpanWords words[4];
      REGDEEP_UNROLL for (int v = 0; v < SpanWords::kVectors; ++v) {
        words[0].of[v] = lane + philox_block(uint32_t(span)) + v * kLanes<float>;
        words[1].of[v] = splat(chain), words[2].of[v] = splat(half_step),
        words[3].of[v] = splat(update);
      }
      philox(words, key, VectorMultiply());
      REGDEEP_UNROLL for (int j = 0; j < kPhiloxSpan; j += kLanes<float>) {
        store(uniforms + (span - start) + j,
              uniform<Vec<float>>(words[j / kPhiloxLanes].of[j % kPhiloxLanes / kLanes<float>]));
      }
    }
    return uniforms + (begin - start);
  }

  // The uniforms of a vector of units that need not be neighbours.
  Vec<float> pick(Vec<uint32_t> units) const {
    Vec<uint32_t> words[4] = {units / kPhiloxSpan * kPhiloxLanes + units % kPhiloxLanes,
                              splat(chain), splat(half_step), splat(update)};
    philox(words, key, VectorMultiply());
    const auto odd = (units & kPhiloxLanes) != 0, late = (units & 2 * kPhiloxLanes) != 0;
    return uniform<Vec<float>>(late ? (odd ? words[3] : words[2]) : (odd ? words[1] : words[0]));
  }
};

template <class T>
REGDEEP_INLINE Vec<T> widen(const float* from) {
  typename VectorOf<float, 4 * kLanes<T>>::type narrow;
  memcpy(&narrow, from, sizeof narrow);
  return __builtin_convertvector(narrow, Vec<T>);
}

// 1 / p = 1 + e^-a, bounded where p is far below the smallest uniform.
template <class T>
REGDEEP_INLINE Vec<T> odds_against(Vec<T> activation) {
  return 1 +
         exp2_accurate<T>(lesser(activation * T(-kLog2E), splat<T>(sizeof(T) == 4 ? 100 : 1000)));
}

// u < p without a division. A NaN fails both tests, and is passed on.
template <class T>
REGDEEP_INLINE Vec<T> bernoulli(const float* uniforms, Vec<T> odds) {
  const Vec<T> ratio = widen<T>(uniforms) * odds;
  return ratio < 1 ? splat<T>(1) : ratio >= 1 ? Vec<T>{} : ratio;
}

// Draws `count` units of one span, from `first` on, as bits. Those past `count` may be set too.
template <class T>
REGDEEP_INLINE uint64_t draw_bits(const Stream& stream, int64_t first, int count,
                                  const Vec<T>* odds) {
  float buffer[kPhiloxSpan];
  const float* const u = stream.fill(buffer, first, first + count);
  uint64_t bits = 0;
  for (int j = 0; j < count; j += kLanes<T>) {
    bits |= uint64_t(lanes_below<T>(widen<T>(u + j) * odds[j / kLanes<T>], splat<T>(1))) << j;
  }
  return bits;
}

// Box and Muller's  sqrt(-2 ln u) cos(2 pi w),  for u and w in (0, 1).
template <class T>
REGDEEP_INLINE Vec<T> normal(Vec<T> u, Vec<T> w) {
  using V = Vec<T>;
  constexpr int kMantissa = std::numeric_limits<T>::digits - 1, kTerms = sizeof(T) == 4 ? 6 : 11;
  // u = m / 2^e with m in [1/sqrt(2), sqrt(2)), and ln m = 2 atanh((m - 1) / (m + 1)).
  const auto bits = bit_cast<Vec<Word<T>>>(u);
  const auto e = (bit_cast<Word<T>>(T(1.4142135623730951)) - bits) >> kMantissa;
  const V m = bit_cast<V>(bits + (e << kMantissa)), s = (m - 1) / (m + 1);
  // cos(2 pi w) = sin(x), with x in [-pi/2, pi/2].
  const V x = (magnitude<T>(w - T(0.5)) - T(0.25)) * T(2 * kPi);
  V atanh = {}, sine = {};
  REGDEEP_UNROLL for (int k = kTerms - 1; k >= 0; --k) {
    atanh = atanh * (s * s) + T(1) / (2 * k + 1);
    sine = 1 - sine * (x * x) * (T(1) / ((2 * k + 2) * (2 * k + 3)));
  }
  constexpr T kWhole = T(Word<T>(1) << kMantissa);
  V radius = (bit_cast<V>(e | bit_cast<Word<T>>(kWhole)) - kWhole) * T(2 / kLog2E) - 4 * s * atanh;
  for (int l = 0; l < kLanes<T>; ++l) radius[l] = std::sqrt(radius[l]);
  return radius * x * sine;
}

// As `choose_category`, with a site in each lane. It overwrites the `count` vectors of activations,
// and returns the categories' numbers.
template <class T>
REGDEEP_INLINE Vec<T> choose_categories(Vec<T> uniform, int64_t count, Vec<T>* input) {
  Vec<T> top = input[0], total = {}, chosen = {};
  for (int64_t k = 1; k < count; ++k) top = greater(top, input[k]);
  for (int64_t k = 0; k < count; ++k) {
    input[k] = total += exp2_accurate<T>((input[k] - top) * T(kLog2E));
  }
  for (int64_t k = 0; k < count - 1; ++k)
    chosen += input[k] <= uniform * total ? splat<T>(1) : Vec<T>{};
  return total == total ? chosen : total;
}

// Draws whole layers. Every row that it is given is padded to whole vectors.
template <class T>
class LayerDraw {
 public:
  LayerDraw(Units kind, int64_t units)
      : kind_(kind), units_(units), span_(round_up(units, kPhiloxSpan)), uniforms_(2 * span_) {}

  // `state` may be `input`.
  void operator()(const T* input, const T* bias, Stream stream, T* state) const {
    const float* const u = stream.fill(uniforms_.data(), 0, units_ / kind_.categories);
    const auto each = [&](auto value) {
      for (int64_t j = 0; j < units_; j += kLanes<T>)
        store(state + j, value(j, load(input + j) + load(bias + j)));
    };
    if (kind_.family == Family::kBernoulli) {
      each([&](int64_t j, Vec<T> a) { return bernoulli<T>(u + j, odds_against<T>(a)); });
    } else if (kind_.family == Family::kGaussian) {
      stream.update |= kSecondUniform;
      const float* const w = stream.fill(uniforms_.data() + span_, 0, units_);
      each([&](int64_t j, Vec<T> a) { return a + normal<T>(widen<T>(u + j), widen<T>(w + j)); });
    } else {
      each([](int64_t, Vec<T> a) { return a; });
      choose(u, state);
    }
  }

 private:
  void choose(const float* uniforms, T* state) const {
    const int64_t count = kind_.categories;
    for (T* site = state; site < state + units_; site += count) {
      const T top = *std::max_element(site, site + count);
      for (int64_t k = 0; k < count; ++k) site[k] -= top;
    }
    for (int64_t j = 0; j < units_; j += kLanes<T>) {
      store(state + j, exp2_accurate<T>(load(state + j) * T(kLog2E)));
    }
    for (T* site = state; site < state + units_; site += count) {
      choose_category(*uniforms++, count, [&](int64_t k) { return site[k]; }, site);
    }
  }

  const Units kind_;
  const int64_t units_, span_;
  Scratch<float> uniforms_;
};

}  // namespace regdeep::REGDEEP_ISA
