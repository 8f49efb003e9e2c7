// Binary states as one bit a unit.
#pragma once

#include "common/simd.h"

namespace regdeep::REGDEEP_ISA {

// Bit l says whether lane l of `a` is below that of `b`.
template <class T>
REGDEEP_INLINE uint32_t lanes_below(Vec<T> a, Vec<T> b) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ);
  if constexpr (sizeof(T) == 8) return _mm512_cmp_pd_mask(a, b, _CMP_LT_OQ);
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 4) return _mm256_movemask_ps(__m256(a < b));
  if constexpr (sizeof(T) == 8) return _mm256_movemask_pd(__m256d(a < b));
#elif defined(__aarch64__)
  if constexpr (sizeof(T) == 4) return vaddvq_u32(vcltq_f32(a, b) & uint32x4_t{1, 2, 4, 8});
  if constexpr (sizeof(T) == 8) return vaddvq_u64(vcltq_f64(a, b) & uint64x2_t{1, 2});
#else
  uint32_t bits = 0;
  for (int l = 0; l < kLanes<T>; ++l) bits |= uint32_t(a[l] < b[l]) << l;
  return bits;
#endif
}

// `lesser` and `greater` for floats that are not NaN, in one instruction even beside a constant.
REGDEEP_INLINE Vec<float> least(Vec<float> a, Vec<float> b) {
#if defined(__AVX512F__)
  return _mm512_maskz_min_ps(0xffff, a, b);
#elif defined(__AVX2__)
  return _mm256_min_ps(a, b);
#elif defined(__aarch64__)
  return vminq_f32(a, b);
#else
  return lesser(a, b);
#endif
}
REGDEEP_INLINE Vec<float> most(Vec<float> a, Vec<float> b) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(0xffff, a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#elif defined(__aarch64__)
  return vmaxq_f32(a, b);
#else
  return greater(a, b);
#endif
}

// `list_bits` may write this many places past its list.
constexpr int kSpareUnits = 8;

// Appends `first` plus the place of each bit that is set. Groups of eight keep its branch regular.
REGDEEP_INLINE uint32_t* list_bits(uint64_t bits, int64_t first, uint32_t* list) {
  uint32_t* const end = list + __builtin_popcountll(bits);
  do {
    REGDEEP_UNROLL for (int i = 0; i < kSpareUnits; ++i, bits &= bits - 1) {
      uint32_t unit = uint32_t(first) + __builtin_ctzll(bits | uint64_t(1) << 63);
      asm("" : "+r"(unit));  // or GCC builds a vector of them, which takes twice as long
      *list++ = unit;
    }
  } while (list < end);
  return end;
}

// Rows of bits, which start as zeros. Each has whole words.
class Bits {
 public:
  Bits(int64_t rows, int64_t units) : words(ceil_div(units, 64)), data_(rows * words) {}

  const int64_t words;

  uint64_t* operator[](int64_t row) const { return data_.data() + row * words; }

  template <class T>
  void read(int64_t row, const T* state, int64_t units) const {
    for (int64_t first = 0; first < units; first += 64) {
      uint64_t word = 0;
      for (int64_t j = lesser<int64_t>(64, units - first) - 1; j >= 0; --j) {
        word = 2 * word + (state[first + j] != 0);
      }
      (*this)[row][first / 64] = word;
    }
  }

  template <class T>
  void write(int64_t row, T* state, int64_t units) const {
    const uint64_t* const word = (*this)[row];
    for (int64_t j = 0; j < units; ++j) state[j] = T(int(word[j / 64] >> j % 64 & 1));
  }

 private:
  Zeros<uint64_t> data_;
};

// Asks for the right to write `bytes` that another core has read. Stores would ask one at a time.
REGDEEP_INLINE void claim(const void* from, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += 64) {
#if defined(__AVX2__)
    asm volatile("prefetchw (%0)" : : "r"(static_cast<const char*>(from) + at));
#else
    __builtin_prefetch(static_cast<const char*>(from) + at, 1);
#endif
  }
}

// Asks for `bytes` to be brought to the L2 cache.
REGDEEP_INLINE void prefetch(const void* from, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += 64) {
    __builtin_prefetch(static_cast<const char*>(from) + at, 0, 2);
  }
}

}  // namespace regdeep::REGDEEP_ISA
