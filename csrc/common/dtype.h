// Element types as they are stored, and their conversions to and from the type computed in.
#pragma once

#include <type_traits>

#include "common/portable.h"

namespace regdeep {

enum class DType : std::uint8_t {
  kFloat32,
  kFloat64,
  kFloat16,
  kBFloat16,
  kUInt8,
  kUInt16,
  kInt64,
  kOther
};

// The host conversions have no branches, so that loops over them vectorise.
struct Half {
  std::uint16_t bits;

  Half() = default;
  REGDEEP_INLINE explicit Half(float value) {
#ifdef __CUDA_ARCH__
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#elif defined(__aarch64__) && !defined(__CUDACC__)
    bits = bit_cast<std::uint16_t>(__fp16(value));
#else
    const uint32_t word = bit_cast<uint32_t>(value), size = word & 0x7fffffff;
    // Floats in [0.5, 1) are spaced as subnormal halves are, so adding 0.5 does the rounding.
    const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(size) + 0.5f) - 0x3f000000;
    const uint32_t normal = (size - 0x38000000 + 0xfff + ((size >> 13) & 1)) >> 13;
    const uint32_t finite = size < 0x38800000 ? subnormal : lesser(normal, 0x7c00u);
    bits = ((word >> 16) & 0x8000) | (size > 0x7f800000 ? 0x7e00 : finite);
#endif
  }
  REGDEEP_INLINE explicit operator float() const {
#ifdef __CUDA_ARCH__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#elif defined(__aarch64__) && !defined(__CUDACC__)
    __fp16 value;
    memcpy(&value, &bits, sizeof value);
    return value;
#else
    const uint32_t size = bits & 0x7fff;
    const uint32_t subnormal = bit_cast<uint32_t>(float(int(size)) * 0x1p-24f);
    const uint32_t normal = (size << 13) + (size >= 0x7c00 ? 0x70000000 : 0x38000000);
    return bit_cast<float>((uint32_t(bits & 0x8000) << 16) | (size < 0x400 ? subnormal : normal));
#endif
  }
};

struct BFloat16 {
  std::uint16_t bits;

  BFloat16() = default;
  REGDEEP_INLINE explicit BFloat16(float value) {
    const uint32_t word = bit_cast<uint32_t>(value);
    bits = value != value ? 0x7fc0 : (word + 0x7fff + ((word >> 16) & 1)) >> 16;
  }
  REGDEEP_INLINE explicit operator float() const { return bit_cast<float>(uint32_t(bits) << 16); }
};

// An integer pixel, which stands for value / 255 or value / 65535.
template <class Bits>
struct Level {
  static constexpr float kWhite = Bits(~0u);
  Bits bits;

  Level() = default;
  REGDEEP_INLINE explicit Level(float value) {
    bits = int(lesser(float(kWhite), greater(0.f, value * kWhite + 0.5f)));
  }
  REGDEEP_INLINE explicit operator float() const { return float(int(bits)) * (1.f / kWhite); }
};
using Byte = Level<std::uint8_t>;

// The type that arithmetic on a stored type is done in.
template <class Stored>
using Math = std::conditional_t<std::is_same_v<Stored, double>, double, float>;

// Calls visit(pointer) with `data` as a pointer to the stored type. Whatever is computed in double
// is stored in double.
template <class T, class Visit>
REGDEEP_INLINE void visit_stored(void* data, DType dtype, Visit visit) {
  if (std::is_same_v<T, double> || dtype == DType::kFloat32) {
    visit(static_cast<T*>(data));
  } else if constexpr (std::is_same_v<T, float>) {
    if (dtype == DType::kFloat16) {
      visit(static_cast<Half*>(data));
    } else if (dtype == DType::kBFloat16) {
      visit(static_cast<BFloat16*>(data));
    } else if (dtype == DType::kUInt16) {
      visit(static_cast<Level<std::uint16_t>*>(data));
    } else {
      visit(static_cast<Byte*>(data));
    }
  }
}

// Calls visit(T()) with the type that `dtype` is computed in.
template <class Visit>
auto visit_math(DType dtype, Visit visit) {
  return dtype == DType::kFloat64 ? visit(double()) : visit(float());
}

}  // namespace regdeep
