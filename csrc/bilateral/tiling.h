// How the CPU cuts planes into tiles.
#pragma once

#include <algorithm>
#include <cmath>

#include "bilateral/args.h"
#include "common/simd.h"
#include "common/system.h"

namespace regdeep::REGDEEP_ISA {

// Tiles and their halos are whole numbers of this many pixels wide.
constexpr int kQuad = 4;

// How each plane is cut into tiles of one size.
struct Tiling {
  int64_t origin[3], extent[3];  // the region to cover, in the image's coordinates
  int64_t size[3], halo[3], count[3];

  int64_t per_plane() const { return count[0] * count[1] * count[2]; }
  int64_t span(int axis) const { return size[axis] + 2 * halo[axis]; }
  int64_t cells() const { return span(0) * span(1) * span(2); }

  void cut(int axis, int64_t parts) {
    size[axis] = round_up(ceil_div(extent[axis], parts), axis == 2 ? kQuad : 1);
    count[axis] = ceil_div(extent[axis], size[axis]);
  }
};

// One tile a plane, covering the image, or the image and its border.
inline Tiling whole_planes(const Filter& f, bool with_border) {
  Tiling t;
  for (int axis = 0; axis < 3; ++axis) {
    t.origin[axis] = with_border ? -f.radius[axis] : 0;
    t.extent[axis] = with_border ? f.padded(axis) : f.size[axis];
    t.halo[axis] = round_up(f.radius[axis], axis == 2 ? kQuad : 1);
    t.cut(axis, 1);
  }
  return t;
}

// A core's L2 cache, within what is usual.
inline int64_t tile_bytes() {
  static const int64_t bytes = std::clamp<int64_t>(l2_cache_bytes(), 1 << 19, 1 << 20);
  return bytes;
}

// Cuts the longest side ever shorter, and keeps the tiling whose busiest thread has least to do:
// large tiles waste less on halos, and small ones fill the lanes and the threads.
inline Tiling choose_tiling(const Filter& f, bool with_border, int64_t fields, int lanes,
                            int threads) {
  Tiling t = whole_planes(f, with_border), best = t;
  double least = INFINITY;
  while (true) {
    int longest = -1;
    double work = 1, longest_length = 0;
    for (int axis = 0; axis < 3; ++axis) {
      work *= t.size[axis] + 0.75 * t.halo[axis];
      // Rows are read faster than columns, so they are kept twice as long.
      const double length = t.size[axis] / (axis == 2 ? 2.0 : 1.0);
      if (t.size[axis] > greater<int64_t>(kQuad, t.halo[axis] / 2) && length > longest_length) {
        longest = axis;
        longest_length = length;
      }
    }
    const double overflow = double(t.cells()) * fields * kVectorBytes / tile_bytes();
    const double cost = work * ceil_div(f.planes() * t.per_plane(), lanes * threads) *
                        std::pow(greater(overflow, 1.0), 0.25);
    if (cost < least) {
      least = cost;
      best = t;
    }
    if (longest < 0) return best;
    const int64_t shorter = t.size[longest] - greater<int64_t>(t.size[longest] / 8, 1);
    t.cut(longest, ceil_div(t.extent[longest], longest == 2 ? shorter / kQuad * kQuad : shorter));
  }
}

}  // namespace regdeep::REGDEEP_ISA
