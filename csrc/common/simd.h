// Vectors as wide as the instruction set that this file is being compiled for.
#pragma once

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include <memory>
#include <utility>

#include "common/portable.h"

namespace regdeep::REGDEEP_ISA {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

template <class T, int kBytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(kBytes)));
};
template <class T>
using Vec = typename VectorOf<T, kVectorBytes>::type;
template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);
// The unsigned integer as wide as T.
template <class T>
using Word = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;

template <class T>
REGDEEP_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};
}

template <class T>
REGDEEP_INLINE Vec<T> load(const T* from) {
  Vec<T> v;
  memcpy(&v, from, sizeof v);
  return v;
}

template <class T>
REGDEEP_INLINE void store(T* to, Vec<T> v) {
  memcpy(to, &v, sizeof v);
}

template <class T>
REGDEEP_INLINE Vec<T> magnitude(Vec<T> v) {
  return bit_cast<Vec<T>>(bit_cast<Vec<Word<T>>>(v) & (~Word<T>(0) >> 1));
}

// Beside a constant, GCC makes a comparison and a blend of the general forms.
using regdeep::greater;
using regdeep::lesser;
#if defined(__AVX512F__)
REGDEEP_INLINE Vec<float> lesser(Vec<float> a, Vec<float> b) {
  return _mm512_maskz_min_ps(0xffff, b, a);
}
REGDEEP_INLINE Vec<float> greater(Vec<float> a, Vec<float> b) {
  return _mm512_maskz_max_ps(0xffff, b, a);
}
#elif defined(__AVX2__)
REGDEEP_INLINE Vec<float> lesser(Vec<float> a, Vec<float> b) { return _mm256_min_ps(b, a); }
REGDEEP_INLINE Vec<float> greater(Vec<float> a, Vec<float> b) { return _mm256_max_ps(b, a); }
#endif

// a * b + c, fused by name where the processor can. Left to itself, a compiler may fuse in one of
// two loops that must agree, and not in the other.
template <class T>
REGDEEP_INLINE Vec<T> multiply_add(Vec<T> a, Vec<T> b, Vec<T> c) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) return _mm512_fmadd_ps(a, b, c);
  if constexpr (sizeof(T) == 8) return _mm512_fmadd_pd(a, b, c);
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 4) return _mm256_fmadd_ps(a, b, c);
  if constexpr (sizeof(T) == 8) return _mm256_fmadd_pd(a, b, c);
#elif defined(__aarch64__)
  if constexpr (sizeof(T) == 4) return vfmaq_f32(c, a, b);
  if constexpr (sizeof(T) == 8) return vfmaq_f64(c, a, b);
#else
  return a * b + c;
#endif
}

// The 64-bit products of the lower halves of each lane.
REGDEEP_INLINE Vec<uint64_t> low_products(Vec<uint64_t> a, Vec<uint64_t> b) {
#if defined(__AVX512F__)
  return Vec<uint64_t>(_mm512_maskz_mul_epu32(0xff, __m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  return Vec<uint64_t>(_mm256_mul_epu32(__m256i(a), __m256i(b)));
#elif defined(__x86_64__)
  return Vec<uint64_t>(_mm_mul_epu32(__m128i(a), __m128i(b)));
#elif defined(__aarch64__)
  return vmull_u32(vmovn_u64(a), vmovn_u64(b));
#else
  return (a & 0xffffffff) * (b & 0xffffffff);
#endif
}

// Interleaves the lower (kHalf = 0) or upper halves of a and b.
template <int kHalf, class V, int... kLane>
REGDEEP_INLINE V zip(V a, V b, std::integer_sequence<int, kLane...>) {
  constexpr int n = sizeof...(kLane);
#ifdef __clang__
  return __builtin_shufflevector(a, b, (kHalf * n / 2 + kLane / 2 + kLane % 2 * n)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){(kHalf * n / 2 + kLane / 2 + kLane % 2 * n)...});
#endif
}

// Transposes a square of kLanes vectors by log2(kLanes) perfect shuffles.
template <class T>
REGDEEP_INLINE void transpose(Vec<T>* rows) {
  constexpr int n = kLanes<T>;
  constexpr auto lanes = std::make_integer_sequence<int, n>();
  REGDEEP_UNROLL for (int round = 0; round < __builtin_ctz(n); ++round) {
    Vec<T> next[n];
    REGDEEP_UNROLL for (int i = 0; i < n / 2; ++i) {
      next[2 * i] = zip<0>(rows[i], rows[i + n / 2], lanes);
      next[2 * i + 1] = zip<1>(rows[i], rows[i + n / 2], lanes);
    }
    REGDEEP_UNROLL for (int i = 0; i < n; ++i) rows[i] = next[i];
  }
}

// Copies a square of kLanes rows and columns, transposed.
template <class T>
REGDEEP_INLINE void transpose_block(const T* from, int64_t from_stride, T* to, int64_t to_stride) {
  Vec<T> rows[kLanes<T>];
  REGDEEP_UNROLL for (int l = 0; l < kLanes<T>; ++l) rows[l] = load(from + l * from_stride);
  transpose<T>(rows);
  REGDEEP_UNROLL for (int l = 0; l < kLanes<T>; ++l) store(to + l * to_stride, rows[l]);
}

// Combines a vector's lanes pairwise, half with half.
template <class T, int kBytes = kVectorBytes, class Combine>
REGDEEP_INLINE T fold_lanes(typename VectorOf<T, kBytes>::type v, Combine combine) {
  if constexpr (kBytes == 2 * sizeof(T)) {
    return combine(T(v[0]), T(v[1]));
  } else {
    typename VectorOf<T, kBytes / 2>::type halves[2];
    memcpy(halves, &v, sizeof v);
    return fold_lanes<T, kBytes / 2>(combine(halves[0], halves[1]), combine);
  }
}

template <class T>
REGDEEP_INLINE T lane_sum(Vec<T> v) {
  return fold_lanes<T>(v, [](auto a, auto b) { return a + b; });
}

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

// Uninitialised memory for `count` values, aligned and padded to whole vectors.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count) : blocks_(new Block[ceil_div(count, kLanes<T>)]) {}
  T* data() const { return reinterpret_cast<T*>(blocks_.get()); }
  T& operator[](int64_t i) const { return data()[i]; }
  Vec<T>* vectors() const { return reinterpret_cast<Vec<T>*>(blocks_.get()); }

 private:
  struct alignas(kVectorBytes) Block {
    T values[kLanes<T>];
  };
  std::unique_ptr<Block[]> blocks_;
};

template <class T>
struct Zeros : Scratch<T> {
  explicit Zeros(int64_t count) : Scratch<T>(count) {
    memset(this->data(), 0, round_up(count, kLanes<T>) * sizeof(T));
  }
};

// Treats denormal numbers as zero on this thread while it lives: on x86 they can cost a hundred
// cycles each.
class FlushDenormals {
#if defined(__x86_64__)
 public:
  FlushDenormals() { _mm_setcsr(saved_ | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
#endif
};

}  // namespace regdeep::REGDEEP_ISA
