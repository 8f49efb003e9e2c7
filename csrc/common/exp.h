// Vectorised powers of two. Both return NaN for NaN, and exactly 0 on underflow and for -inf.
#pragma once

#include <limits>

#include "common/simd.h"

namespace regdeep::REGDEEP_ISA {

// Returns 2^round(t), and leaves t - round(t) in t. Needs t <= T's largest exponent.
template <class T>
REGDEEP_INLINE Vec<T> split_exponent(Vec<T>& t) {
  constexpr int kMantissa = std::numeric_limits<T>::digits - 1;
  constexpr T kBias = std::numeric_limits<T>::max_exponent - 1;
  // Adding this rounds to an integer, and leaves the biased exponent in the lowest bits.
  constexpr T kRounder = T(Word<T>(3) << (kMantissa - 1)) + kBias;
  t = greater(t, splat<T>(-kBias));
  const Vec<T> rounded = t + kRounder;
  t -= rounded - kRounder;
  return bit_cast<Vec<T>>(bit_cast<Vec<Word<T>>>(rounded) << kMantissa);
}

// ln(2)^n / n!, the nth Taylor coefficient of 2^t.
constexpr double exp2_coefficient(int n) {
  return n == 0 ? 1 : exp2_coefficient(n - 1) / (kLog2E * n);
}

template <class T, int kTerm = 0>
REGDEEP_INLINE Vec<T> exp2_series(Vec<T> t) {
  constexpr T kCoefficient = exp2_coefficient(kTerm);
  if constexpr (kTerm == (sizeof(T) == 4 ? 6 : 12)) {
    return splat<T>(kCoefficient);
  } else {
    return exp2_series<T, kTerm + 1>(t) * t + kCoefficient;
  }
}

// 2^t to two units in the last place, for t up to T's largest exponent.
template <class T>
REGDEEP_INLINE Vec<T> exp2_accurate(Vec<T> t) {
  const Vec<T> power = split_exponent<T>(t);
  return exp2_series<T>(t) * power;
}

// 2^t for t <= 0. In float it is a minimax polynomial of degree 4, within 3e-6 relative; a
// weighted mean inherits that error only times its values' spread.
template <class T>
REGDEEP_INLINE Vec<T> exp2_fast(Vec<T> t) {
  if constexpr (sizeof(T) == 8) {
    return exp2_accurate<T>(t);
  } else {
#ifdef __AVX512F__
    const Vec<T> f = _mm512_reduce_ps(t, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    const Vec<T> p = (((0.01342678f * f + 0.05224232f) * f + 0.24128028f) * f + 0.69304484f) * f;
    return _mm512_maskz_scalef_ps(0xffff, p + 1.f, t);
#elif defined(__AVX2__) || defined(__aarch64__)
    // In g = kScale * (t - round(t)) + 0.4569 the polynomial is monic and has no cubic term, so it
    // takes three operations. That constant is what kOffset has over kScale * kRounder, which a
    // fused multiply-add keeps. kRounder is as in split_exponent, plus a multiple of 512.
    constexpr float kScale = 0.31277293f, kRounder = 13979263, kOffset = 4372335.5f;
#ifdef __aarch64__
    t = vmaxq_f32(t, splat(-127.f));  // one instruction, where `greater` takes two
#else
    t = greater(t, splat(-127.f));
#endif
    const Vec<T> rounded = t + kRounder, scale = splat(kScale);
    const Vec<T> g = multiply_add<T>(t, scale, multiply_add<T>(-rounded, scale, splat(kOffset)));
    const Vec<T> square = g * g + 0.601690792f;
    return (square * square + (g * 0.734954513f + 0.00740613924f)) *
           bit_cast<Vec<T>>(bit_cast<Vec<uint32_t>>(rounded) << 23);
#else
    const Vec<T> power = split_exponent<T>(t);
    const Vec<T> p = (((0.00958286f * t + 0.05590646f) * t + 0.24024099f) * t + 0.69312419f) * t;
    return (p + 1.f) * power;
#endif
  }
}

}  // namespace regdeep::REGDEEP_ISA
