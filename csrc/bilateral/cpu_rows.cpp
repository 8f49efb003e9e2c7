// The filter for small windows, along the image's own rows. With few taps, the transposition into
// tiles would take longer than the sums.
//
// A strip of columns passes through a ring of lines. Each row's weights to the half of the window
// that follows it are computed once, and kept until the rows below have read them too.
#include <vector>

#include "bilateral/lines.h"
#include "bilateral/rows.h"
#include "common/exp.h"
#include "common/tasks.h"

namespace regdeep::REGDEEP_ISA {
namespace {

class RowFilter {
 public:
  using V = Vec<float>;
  static constexpr int64_t kWidth = kLanes<float>, kStrip = 256;
  // A line has a vector of margin, and room for a window beyond that, on each side.
  static constexpr int64_t kMargin = kWidth + 8, kPitch = round_up(kStrip + 2 * kMargin, 16);

  // Rows [top, bottom) and `width` columns from `left` on, of `planes` planes from `group` on.
  struct Part {
    int64_t sample, group, planes, z, top, bottom, left, width;
  };

  RowFilter(const BilateralForward& args, int64_t planes)
      : args_(args),
        f_(args.filter),
        lines_(planes * f_.channels),
        taps_(half_window(f_)),
        terms_(2 * taps_.size()),
        values_((2 * f_.radius[1] + 1) * lines_ * kPitch + 2 * kPitch),
        weights_((taps_.back().first + taps_.back().dy + 1) * planes * kPitch + 2 * kPitch),
        results_((2 * lines_ + planes) * kPitch) {}

  // Values near either end of float's range are filtered again, moved away from it by a power of
  // two, so that sums neither overflow nor are flushed.
  void filter(const Part& part) {
    part_ = part;
    const float largest = pass(1);
    if (largest > 0x1p100f) pass(0x1p-27f);
    if (largest < 0x1p-60f && largest > 0) pass(0x1p60f);
  }

 private:
  struct HalfTap {
    int dy, dx;
    int64_t first;  // of its dy + 1 lines of weights
    float log_space;
  };
  // One neighbour of the pixels of a row.
  struct Term {
    const float *weights, *values;
  };

  static std::vector<HalfTap> half_window(const Filter& f) {
    std::vector<HalfTap> taps;
    for (int dy = 0, lines = 0; dy <= f.radius[1]; ++dy) {
      for (int last = f.reach(0, dy), dx = dy ? -last : 1; dx <= last; ++dx, lines += dy + 1) {
        taps.push_back({dy, dx, lines, 0});
      }
    }
    return taps;
  }

  // Rows count from the first one of the halo.
  float* values(unsigned row, int64_t plane = 0) const {
    const unsigned slot = row % unsigned(2 * f_.radius[1] + 1);
    return values_.data() + (slot * lines_ + plane * f_.channels + 1) * kPitch;
  }
  float* weights(const HalfTap& tap, unsigned row, int64_t plane) const {
    const int64_t line = tap.first + row % unsigned(tap.dy + 1);
    return weights_.data() + (line * part_.planes + plane + 1) * kPitch;
  }

  // Returns the largest magnitude that it has read, if the dtype has extreme values.
  float pass(float unit) {
    const int ry = f_.radius[1], rows = int(part_.bottom - part_.top);
    const float down = f_.inv_sigma<float>(part_.sample, 1);
    const float across = f_.inv_sigma<float>(part_.sample, 2);
    for (HalfTap& tap : taps_) {
      tap.log_space = -(down * down * (tap.dy * tap.dy) + across * across * (tap.dx * tap.dx));
    }
    inv_sigma_ = f_.inv_sigma<float>(part_.sample, kRangeSigma, unit);
    largest_ = V{};
    for (int row = 0; row < ry; ++row) load_row(row, unit);
    for (int row = 0; row < ry + rows; ++row) {
      load_row(row + ry, unit);
      for (int64_t plane = 0; plane < part_.planes; ++plane) {
        if (f_.channels == 1) {
          filter_row<1, false>(row, plane);
        } else if (f_.l1) {
          filter_row<3, true>(row, plane);
        } else {
          filter_row<3, false>(row, plane);
        }
      }
      if (row >= ry) store_row(part_.top + row - ry, unit);
    }
    return fold_lanes<float>(largest_, [](auto a, auto b) { return regdeep::greater(a, b); });
  }

  void load_row(int row, float unit) {
    const Image& image = args_.input;
    const int64_t rx = f_.radius[2], count = part_.planes * f_.channels, width = part_.width;
    const int64_t y = f_.source(1, part_.top - f_.radius[1] + row), left = part_.left;
    float* const lines = values(row);
    if (y < 0) {
      for (int64_t c = 0; c < count; ++c) std::fill_n(lines + c * kPitch - rx, width + 2 * rx, 0.f);
      return;
    }
    const int64_t at = image.offset(part_.sample, part_.group, part_.z, y, 0);
    const int64_t begin = greater(-rx, -left), end = lesser(width + rx, f_.size[2] - left);
    const Run<float> run = {image, at + (left + begin) * image.stride[2], end - begin, count};
    prefetch_below<0>(run);
    run.read(lines + begin, kPitch);
    const auto outside = [&](int64_t i) {
      const int64_t x = f_.source(2, left + i), from = at + x * image.stride[2];
      for (int64_t c = 0; c < count; ++c) {
        lines[c * kPitch + i] = x < 0 ? 0 : image.read<float>(from + c * image.channel);
      }
    };
    for (int64_t i = -rx; i < begin; ++i) outside(i);
    for (int64_t i = end; i < width + rx; ++i) outside(i);

    if (image.dtype != DType::kFloat32 && image.dtype != DType::kBFloat16) return;
    V largest = largest_;
    for (float* line = lines - rx; line < lines - rx + count * kPitch; line += kPitch) {
      const int64_t n = width + 2 * rx;
      for (int64_t i = 0; i < n; i += kWidth) {
        largest = greater(largest, magnitude<float>(load(line + lesser(i, n - kWidth))));
      }
      for (int64_t i = 0; unit != 1 && i < n; ++i) line[i] *= unit;
    }
    largest_ = largest;
  }

  // A strip's rows are too short for the hardware to guess the next one. Out of line, GCC would
  // take this for a function without effects, and drop its calls.
  template <int kWrite>
  REGDEEP_INLINE void prefetch_below(const Run<float>& run) const {
    const Image& image = run.image;
    if (part_.width == f_.size[2] || image.stride[2] > run.channels) return;
    const int64_t size = image.dtype == DType::kFloat32 ? 4 : image.dtype == DType::kUInt8 ? 1 : 2;
    const int64_t bytes = run.count * image.stride[2] * size;
    for (int64_t c = 0; c < (image.stride[2] == 1 ? run.channels : 1); ++c) {
      const std::uintptr_t first = reinterpret_cast<std::uintptr_t>(image.data) +
                                   (run.at + c * image.channel + 2 * image.stride[1]) * size;
      for (int64_t byte = 0; byte < bytes + 63; byte += 64) {
        __builtin_prefetch(reinterpret_cast<const void*>(first + byte), kWrite);
      }
    }
  }

  // Two vectors at a time, since one weight is a long chain of operations.
  template <int kChannels, bool kL1>
  REGDEEP_INLINE void weigh(const float* own, const float* partners, float* weights,
                            const HalfTap& tap) const {
    const V inv_sigma = splat(inv_sigma_), log_space = splat(tap.log_space);
    const auto weight = [&](int64_t x) REGDEEP_INLINE_LAMBDA {
      V exponent = log_space, length = {};
      REGDEEP_UNROLL for (int c = 0; c < kChannels; ++c) {
        const V d = load(partners + c * kPitch + x) - load(own + c * kPitch + x);
        if constexpr (kL1) {
          length = c ? length + magnitude<float>(d) : magnitude<float>(d);
        } else {
          exponent -= (d * inv_sigma) * (d * inv_sigma);
        }
      }
      if constexpr (kL1) exponent -= (length * inv_sigma) * (length * inv_sigma);
      return exp2_fast<float>(exponent);
    };
    const int64_t end = part_.width + greater(-tap.dx, 0);
    int64_t x = -round_up(greater(tap.dx, 0), kWidth);
    for (; x + kWidth < end; x += 2 * kWidth) {
      const V first = weight(x), second = weight(x + kWidth);
      store(weights + x, first), store(weights + x + kWidth, second);
    }
    if (x < end) store(weights + x, weight(x));
  }

  template <int kChannels, bool kL1>
  __attribute__((noinline)) void filter_row(int row, int64_t plane) {
    const int ry = f_.radius[1];
    const float* const own = values(row, plane);
    Term* term = terms_.data();
    for (const HalfTap& tap : taps_) {
      if (row + tap.dy < ry) continue;
      const float* const partners = values(row + tap.dy, plane) + tap.dx;
      float* const line = weights(tap, row, plane);
      weigh<kChannels, kL1>(own, partners, line, tap);
      if (row < ry) continue;
      *term++ = {line, partners};
      *term++ = {weights(tap, row - tap.dy, plane) - tap.dx, values(row - tap.dy, plane) - tap.dx};
    }
    if (row >= ry) sum_terms<kChannels>(own, plane);
  }

  template <int kChannels>
  __attribute__((noinline)) void sum_terms(const float* own, int64_t plane) {
    constexpr int kBlock = (kChannels == 1 ? 4 : 2) * kRegisters / 32;
    float* const means = results_.data() + plane * kChannels * kPitch;
    float* const shifts = args_.shift.data ? means + lines_ * kPitch : nullptr;
    float* const totals = results_.data() + (2 * lines_ + plane) * kPitch;
    const Term *const first = terms_.data(), *const end = first + terms_.size();
    const bool keeps_totals = args_.normaliser.data;
    for (int64_t x = 0, width = part_.width; x < width; x += kBlock * kWidth) {
      V mine[kBlock][kChannels], sums[kBlock][kChannels], total[kBlock];
      REGDEEP_UNROLL for (int i = 0; i < kBlock; ++i) {
        total[i] = splat(1.f);
        REGDEEP_UNROLL for (int c = 0; c < kChannels; ++c) {
          mine[i][c] = load(own + c * kPitch + x + i * kWidth), sums[i][c] = V{};
        }
      }
      // A window has a multiple of two neighbours.
      for (const Term* term = first; term < end; term += 2) {
        REGDEEP_UNROLL for (int k = 0; k < 2; ++k) {
          const float *const weights = term[k].weights + x, *const theirs = term[k].values + x;
          REGDEEP_UNROLL for (int i = 0; i < kBlock; ++i) {
            const V weight = load(weights + i * kWidth);
            total[i] += weight;
            REGDEEP_UNROLL for (int c = 0; c < kChannels; ++c) {
              sums[i][c] += weight * (load(theirs + c * kPitch + i * kWidth) - mine[i][c]);
            }
          }
        }
      }
      REGDEEP_UNROLL for (int i = 0; i < kBlock; ++i) {
        const int64_t at = x + i * kWidth;
        const V share = 1 / total[i];
        REGDEEP_UNROLL for (int c = 0; c < kChannels; ++c) {
          sums[i][c] *= share;
          store(means + c * kPitch + at, mine[i][c] + sums[i][c]);
        }
        if (keeps_totals) store(totals + at, total[i]);
        if (!shifts) continue;
        REGDEEP_UNROLL for (int c = 0; c < kChannels; ++c) {
          store(shifts + c * kPitch + at, sums[i][c]);
        }
      }
    }
  }

  void store_row(int64_t y, float unit) {
    float* const results = results_.data();
    for (int64_t i = 0; unit != 1 && i < 2 * lines_ * kPitch; ++i) results[i] /= unit;
    const auto write = [&](const Image& image, int64_t line, int64_t channels) {
      if (!image.data) return;
      const int64_t at = image.offset(part_.sample, part_.group, part_.z, y, part_.left);
      const Run<float> run = {image, at, part_.width, part_.planes * channels};
      prefetch_below<1>(run);
      run.write(results + line * kPitch, kPitch);
    };
    if (args_.keep & 1) write(args_.output, 0, f_.channels);
    write(args_.carry, 0, f_.channels);
    write(args_.shift, lines_, f_.channels);
    write(args_.normaliser, 2 * lines_, 1);
  }

  const BilateralForward& args_;
  const Filter& f_;
  const int64_t lines_;
  std::vector<HalfTap> taps_;
  std::vector<Term> terms_;
  Zeros<float> values_, weights_, results_;
  Part part_ = {};
  float inv_sigma_ = 0;
  V largest_ = {};
};

}  // namespace

void filter_rows(const BilateralForward& args, const Context& context) {
  constexpr int64_t kBand = 128, kTogether = 16;
  const Filter& f = args.filter;
  // Planes that lie interleaved are read together.
  const int64_t together = args.input.channel == 1 ? lesser(f.groups, kTogether) : 1;
  const int64_t bundles = ceil_div(f.groups, together), height = f.size[1];
  const int64_t strips = ceil_div(f.size[2], RowFilter::kStrip);
  const int64_t vectors = ceil_div(f.size[2], 16),
                columns = f.samples * bundles * f.size[0] * strips;
  const int64_t bands =
      lesser(round_up(ceil_div(height, kBand), columns < 4 * context.threads ? context.threads : 1),
             ceil_div(height, 16));
  Tasks tasks(context);
  tasks.share(columns * bands, [&] {
    [[maybe_unused]] const FlushDenormals flush{};
    RowFilter rows(args, together);
    for (int64_t task; tasks.take(task);) {
      const int64_t strip = task % strips, band = task / strips % bands;
      const int64_t slice = task / strips / bands, bundle = slice / f.size[0];
      const int64_t group = bundle % bundles * together, left = strip * vectors / strips * 16;
      const int64_t right = lesser((strip + 1) * vectors / strips * 16, f.size[2]);
      rows.filter({bundle / bundles, group, lesser(together, f.groups - group), slice % f.size[0],
                   band * height / bands, (band + 1) * height / bands, left, right - left});
    }
  });
}

}  // namespace regdeep::REGDEEP_ISA
