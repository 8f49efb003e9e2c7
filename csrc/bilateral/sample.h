// Tells from a sample of its values whether an image is what a filter or a CRF expects.
// reference/_values.py has the same rules in plain PyTorch.
#pragma once

#include <cfloat>

#include "bilateral/image.h"
#include "common/fault.h"

namespace regdeep {

enum class Expect : int {
  kUnitRange,      // floats that suit a sigma for [0, 1]
  kFullRange,      // uint16 that uses its upper bits
  kProbabilities,  // values in [0, 1]
  kLogits,         // anything but probabilities
  kUnitSigma,      // at most 1, or infinite
  kPixels,         // as kUnitRange, for a photograph, which may not be normalised either
};

// At most 255, so that a count of them fits in a byte.
constexpr int kSampleSize = 128;

struct SampleCheck {
  Expect expect;
  Image image, mask;  // DType::kOther is bool, in the mask
  int64_t size[5];    // N, C, D, H, W
  Fault fault;        // where a GPU reports a refusal

  // A byte of the sum of all votes counts the values that are:
  enum Count {
    kKnown,     // finite, and not masked
    kMisfit,    // beyond what the rule allows
    kFraction,  // not whole
    kLevel,     // whole, and beyond where ReLU6 saturates
    kBright,    // above 4, in one of three colours
    kDim,       // a level of 16 bits below 16,384, but not 0
    kNotDim,    // neither 0 nor such a level
  };

  // What value number i adds to the counts.
  REGDEEP_INLINE uint64_t votes(Expect rule, int i) const {
    const int64_t n = place(0, i, 0x6a09e667), c = place(1, i, 0xbb67ae85);
    const int64_t z = place(2, i, 0x3c6ef373), y = place(3, i, 0xa54ff53b);
    const int64_t x = place(4, i, 0x510e527f);
    if (mask.data && read(mask, mask.offset(n, c, z, y, x)) == 0) return 0;
    const float value = read(image, image.offset(n, c, z, y, x));
    const float magnitude = value < 0 ? -value : value;
    if (!(magnitude <= FLT_MAX)) return rule == Expect::kLogits ? known(true) : 0;
    switch (rule) {
      case Expect::kUnitRange: {
        // Activations may be as large as grey levels, but few networks run in float64.
        const float most = image.dtype == DType::kFloat64 ? 32 : size[1] > 4 ? 128 : 64;
        return known(magnitude > most) | scale_votes(value, magnitude);
      }
      case Expect::kPixels:
        return known(value < -0.5f || value > 1.5f) | scale_votes(value, magnitude);
      case Expect::kFullRange:  // 65,535 often marks a hot or missing pixel
        return known(false) | vote(kDim, value > 0 && value < 16384) |
               vote(kNotDim, value >= 16384 && value < 65535);
      case Expect::kProbabilities:
        return known(value < -0.01f || value > 1.01f);
      case Expect::kUnitSigma:
        return known(value > 1);
      default:
        return pixel_votes(image.offset(n, 0, z, y, x));
    }
  }

  // From the sum of all votes.
  REGDEEP_INLINE bool refuses(Expect rule, uint64_t sum) const {
    const auto count = [sum](Count which) { return int(sum >> 8 * which & 255); };
    switch (rule) {
      case Expect::kUnitRange:
      case Expect::kPixels: {
        // In 16 bits, a few activations are whole numbers by chance.
        const bool narrow = image.dtype == DType::kFloat16 || image.dtype == DType::kBFloat16;
        return 16 * count(kMisfit) > count(kKnown) || 4 * count(kBright) > 3 * count(kKnown) ||
               (count(kFraction) == 0 && count(kLevel) >= (narrow ? 8 : 1)) ||
               (count(kNotDim) == 0 && count(kDim) >= 8);
      }
      case Expect::kFullRange:
        return count(kDim) > 0 && count(kNotDim) == 0;
      case Expect::kLogits:
        return count(kKnown) > 0 && count(kMisfit) == 0;
      default:
        return count(kMisfit) > 0;
    }
  }

 private:
  static REGDEEP_INLINE uint64_t vote(Count which, bool yes) { return uint64_t(yes) << 8 * which; }
  static REGDEEP_INLINE uint64_t known(bool misfit) { return 1 | vote(kMisfit, misfit); }

  // The signs of grey levels, of a dark picture from 0 to 255, and of few bits divided by 65,535.
  REGDEEP_INLINE uint64_t scale_votes(float value, float magnitude) const {
    if (magnitude >= 0.25f) {
      const bool whole = magnitude >= 0x1p23f || float(int(magnitude)) == magnitude;
      return vote(kFraction, !whole) | vote(kLevel, whole && magnitude > 6) |
             vote(kBright, size[1] == 3 && value > 4) | vote(kNotDim, true);
    }
    const float scaled = magnitude * 65535;
    const int level = int(scaled + 0.5f);
    const float error = scaled - level, allowed = scaled * 0x1p-21f;
    const bool is_level = (error <= allowed) & (-error <= allowed);
    // A multiple of 257 is also a level of 8 bits, which the default sigma suits.
    return vote(kFraction, magnitude > 0) | vote(kDim, is_level & (level % 257 != 0)) |
           vote(kNotDim, !is_level);
  }

  // The multiples of a prime's square root, modulo 1, cover an axis evenly.
  REGDEEP_INLINE int64_t place(int axis, int i, uint32_t step) const {
    return int64_t(uint64_t(uint32_t(i + 1) * step) * uint64_t(size[axis]) >> 32);
  }

  // uint16 is read in levels.
  static REGDEEP_INLINE float read(const Image& from, int64_t at) {
    if (from.dtype == DType::kOther) return static_cast<const std::uint8_t*>(from.data)[at];
    if (from.dtype == DType::kUInt16) return static_cast<const std::uint16_t*>(from.data)[at];
    return from.dtype == DType::kFloat64 ? float(from.read<double>(at)) : from.read<float>(at);
  }

  // A pixel that is no distribution is a misfit. One of zeros, as in padding, is not counted.
  REGDEEP_INLINE uint64_t pixel_votes(int64_t pixel) const {
    float sum = 0;
    for (int64_t c = 0; c < size[1]; ++c) {
      const float value = read(image, pixel + c * image.channel);
      if (!(value >= 0) || (sum += value) > 1.01f) return known(true);
    }
    return sum > 0 ? known(sum < 0.99f) : 0;
  }
};

}  // namespace regdeep
