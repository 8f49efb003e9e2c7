// Moves runs of pixels between an image of any dtype and layout, and a line for each channel.
#pragma once

#include <algorithm>

#include "bilateral/image.h"
#include "common/simd.h"

namespace regdeep::REGDEEP_ISA {

#ifdef __AVX2__
// One vector between integers and floats, which the compiler would convert one by one.
REGDEEP_INLINE void convert_vector(float* to, const Byte* from) {
  const auto* const bytes = reinterpret_cast<const __m128i*>(from);
#ifdef __AVX512F__
  const auto levels = Vec<int>(_mm512_maskz_cvtepu8_epi32(0xffff, _mm_loadu_si128(bytes)));
#else
  const auto levels = Vec<int>(_mm256_cvtepu8_epi32(_mm_loadl_epi64(bytes)));
#endif
  store(to, __builtin_convertvector(levels, Vec<float>) * (1.f / 255.f));
}

// NaN becomes the lowest integer, and so 0.
REGDEEP_INLINE void convert_vector(Byte* to, const float* from) {
  const Vec<float> levels = load(from) * 255.f + 0.5f;
  auto* const bytes = reinterpret_cast<__m128i*>(to);
#ifdef __AVX512F__
  const __m512i words = _mm512_maskz_cvttps_epi32(0xffff, levels);
  const __m512i positive = _mm512_maskz_max_epi32(0xffff, words, __m512i{});
  _mm_storeu_si128(bytes, _mm512_maskz_cvtusepi32_epi8(0xffff, positive));
#else
  const __m256i words = _mm256_cvttps_epi32(levels);
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
  _mm_storel_epi64(bytes, _mm_packus_epi16(shorts, shorts));
#endif
}

REGDEEP_INLINE void convert_vector(Level<std::uint16_t>* to, const float* from) {
  const Vec<float> levels = lesser(load(from) * 65535.f + 0.5f, splat(65535.f));
#ifdef __AVX512F__
  const __m512i words = _mm512_maskz_cvttps_epi32(0xffff, levels);
  const __m256i shorts =
      _mm512_maskz_cvtepi32_epi16(0xffff, _mm512_maskz_max_epi32(0xffff, words, __m512i{}));
#else
  const __m256i words = _mm256_cvttps_epi32(levels);
  const __m128i shorts =
      _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
#endif
  memcpy(static_cast<void*>(to), &shorts, sizeof shorts);
}
#endif

// Converts n values by way of the computing type T.
template <class T, class To, class From>
REGDEEP_INLINE void convert(To* __restrict to, int64_t to_step, const From* __restrict from,
                            int64_t from_step, int64_t n) {
  // A vector of the narrower type at a time. The last one overlaps the one before it.
  constexpr int kCount = std::min<int>(32, kVectorBytes / std::min(sizeof(To), sizeof(From)));
  if (to_step != 1 || from_step != 1 || n < kCount) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < n; ++i) to[i * to_step] = To(T(from[i * from_step]));
    return;
  }
#ifdef __AVX2__
  if constexpr (std::is_same_v<To, Byte> != std::is_same_v<From, Byte> ||
                std::is_same_v<To, Level<std::uint16_t>>) {
    for (int64_t next = 0; next < n; next += kLanes<float>) {
      const int64_t start = lesser<int64_t>(next, n - kLanes<float>);
      convert_vector(to + start, from + start);
    }
    return;
  }
#endif
  for (int64_t next = 0; next < n; next += kCount) {
    const int64_t start = lesser(next, n - kCount);
    if constexpr (std::is_same_v<To, From>) {
      memcpy(to + start, from + start, kVectorBytes);
    } else {
#pragma omp simd
      for (int i = 0; i < kCount; ++i) to[start + i] = To(T(from[start + i]));
    }
  }
}

#ifdef __AVX2__
// One vector of RGB bytes. Each 128 bits of a register hold four pixels.
struct RgbBytes {
#ifdef __AVX512F__
  using Bits = __m512i;
  static REGDEEP_INLINE Bits shuffle(Bits v, __m128i order) {
    return _mm512_shuffle_epi8(v, _mm512_maskz_broadcast_i32x4(0xffff, order));
  }
  static REGDEEP_INLINE Bits load(const Byte* from) {
    const Vec<int> order = {0, 1, 2, 0, 3, 4, 5, 0, 6, 7, 8, 0, 9, 10, 11, 0};
    return _mm512_maskz_permutexvar_epi32(0xffff, Bits(order),
                                          _mm512_maskz_loadu_epi32(0xfff, from));
  }
  static REGDEEP_INLINE void store(Byte* to, Bits v) {
    const Vec<int> order = {0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14};
    _mm512_mask_storeu_epi32(to, 0xfff, _mm512_maskz_permutexvar_epi32(0xffff, Bits(order), v));
  }
  static REGDEEP_INLINE Bits narrow(Bits r, Bits g, Bits b) {
    return _mm512_packus_epi16(_mm512_packs_epi32(r, g), _mm512_packs_epi32(b, b));
  }
  static REGDEEP_INLINE Bits truncate(Vec<float> v) { return _mm512_maskz_cvttps_epi32(0xffff, v); }
#else
  using Bits = __m256i;
  static REGDEEP_INLINE Bits shuffle(Bits v, __m128i order) {
    return _mm256_shuffle_epi8(v, _mm256_broadcastsi128_si256(order));
  }
  static REGDEEP_INLINE Bits load(const Byte* from) {
    const auto half = [](const Byte* at) { return reinterpret_cast<const __m128i*>(at); };
    return _mm256_set_m128i(_mm_srli_si128(_mm_loadu_si128(half(from + 8)), 4),
                            _mm_loadu_si128(half(from)));
  }
  static REGDEEP_INLINE void store(Byte* to, Bits v) {
    v = _mm256_permutevar8x32_epi32(v, _mm256_setr_epi32(0, 1, 2, 4, 5, 6, 0, 0));
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_castsi256_si128(v));
    _mm_storel_epi64(reinterpret_cast<__m128i*>(to + 16), _mm256_extracti128_si256(v, 1));
  }
  static REGDEEP_INLINE Bits narrow(Bits r, Bits g, Bits b) {
    return _mm256_packus_epi16(_mm256_packs_epi32(r, g), _mm256_packs_epi32(b, b));
  }
  static REGDEEP_INLINE Bits truncate(Vec<float> v) { return _mm256_cvttps_epi32(v); }
#endif

  static REGDEEP_INLINE void read(const Byte* from, float* to, int64_t pitch) {
    const Bits pixels = load(from);
    REGDEEP_UNROLL for (int c = 0; c < 3; ++c) {
      const __m128i order = _mm_setr_epi32(c - 256, c - 253, c - 250, c - 247);
      const Vec<float> levels =
          __builtin_convertvector(Vec<int>(shuffle(pixels, order)), Vec<float>);
      REGDEEP_ISA::store(to + c * pitch, levels * (1.f / 255.f));
    }
  }
  // NaN becomes the lowest integer, and so 0.
  static REGDEEP_INLINE void write(Byte* to, const float* from, int64_t pitch) {
    Bits levels[3];
    REGDEEP_UNROLL for (int c = 0; c < 3; ++c) {
      levels[c] = truncate(REGDEEP_ISA::load(from + c * pitch) * 255.f + 0.5f);
    }
    const __m128i order = _mm_setr_epi8(0, 4, 8, 1, 5, 9, 2, 6, 10, 3, 7, 11, 0, 0, 0, 0);
    store(to, shuffle(narrow(levels[0], levels[1], levels[2]), order));
  }
};
#endif

// `count` pixels along x with `channels` channels each, from element `at` of an image on.
template <class T>
struct Run {
  const Image& image;
  int64_t at, count, channels;

  // Channel c of pixel i is lines[c * pitch + i].
  void read(T* lines, int64_t pitch) const { move<false>(lines, pitch); }
  void write(const T* lines, int64_t pitch) const { move<true>(const_cast<T*>(lines), pitch); }

 private:
  static constexpr int64_t kPixels = 64, kWidth = kLanes<T>;

  template <bool kWrite>
  __attribute__((noinline)) void copy(int64_t first, int64_t step, T* line, int64_t n) const {
    visit_stored<T>(image.data, image.dtype, [&](auto* data) {
      if constexpr (kWrite) {
        convert<T>(data + first, step, line, 1, n);
      } else {
        convert<T>(line, 1, data + first, step, n);
      }
    });
  }

  template <bool kWrite, int kChannels>
  static void interleave(T* __restrict mixed, T* __restrict lines, int64_t pitch, int64_t n) {
#pragma omp simd
    for (int64_t i = 0; i < n; ++i) {
      REGDEEP_UNROLL for (int c = 0; c < kChannels; ++c) {
        T &a = mixed[i * kChannels + c], &b = lines[c * pitch + i];
        (kWrite ? a : b) = kWrite ? b : a;
      }
    }
  }

  template <bool kWrite>
  __attribute__((noinline)) void move(T* lines, int64_t pitch) const {
    const int64_t step = image.stride[2];
    const bool is_last = image.channel == 1 && step > 1, is_dense = is_last && step == channels;
#ifdef __AVX2__
    if constexpr (sizeof(T) == 4) {
      if (is_dense && channels == 3 && image.dtype == DType::kUInt8 && count >= kWidth) {
        Byte* const pixels = static_cast<Byte*>(image.data) + at;
        for (int64_t next = 0, n = count; next < n; next += kWidth) {
          const int64_t i = lesser(next, n - kWidth);
          if constexpr (kWrite) {
            RgbBytes::write(pixels + 3 * i, lines + i, pitch);
          } else {
            RgbBytes::read(pixels + 3 * i, lines + i, pitch);
          }
        }
        return;
      }
    }
#endif
    if (sizeof(T) == 4 && is_dense && (channels == 3 || channels == 4)) {
      for (int64_t i = 0; i < count; i += kPixels) {
        T mixed[4 * kPixels];
        const int64_t n = lesser(kPixels, count - i);
        if (!kWrite) copy<false>(at + i * step, 1, mixed, n * step);
        (step == 3 ? interleave<kWrite, 3> : interleave<kWrite, 4>)(mixed, lines + i, pitch, n);
        if (kWrite) copy<true>(at + i * step, 1, mixed, n * step);
      }
    } else if (is_last && channels >= kWidth && count >= kWidth) {
      // Squares of pixels and channels are transposed. The last ones overlap those before them.
      for (int64_t next = 0; next < count; next += kWidth) {
        for (int64_t group = 0; group < channels; group += kPixels) {
          T mixed[kWidth * kPixels];
          const int64_t i = lesser(next, count - kWidth), first = lesser(group, channels - kWidth);
          const int64_t n = lesser(kPixels, channels - first), corner = at + i * step + first;
          for (int64_t l = 0; !kWrite && l < kWidth; ++l) {
            copy<false>(corner + l * step, 1, mixed + l * kPixels, n);
          }
          for (int64_t k = 0; k < n; k += kWidth) {
            const int64_t c = lesser(k, n - kWidth);
            T *const a = mixed + c, *const b = lines + (first + c) * pitch + i;
            kWrite ? transpose_block(b, pitch, a, kPixels) : transpose_block(a, kPixels, b, pitch);
          }
          for (int64_t l = 0; kWrite && l < kWidth; ++l) {
            copy<true>(corner + l * step, 1, mixed + l * kPixels, n);
          }
        }
      }
    } else {
      for (int64_t c = 0; c < channels; ++c) {
        copy<kWrite>(at + c * image.channel, step, lines + c * pitch, count);
      }
    }
  }
};

}  // namespace regdeep::REGDEEP_ISA
