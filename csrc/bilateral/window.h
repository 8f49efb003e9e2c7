// Visits every pair of neighbours that touches a tile, once.
#pragma once

#include "bilateral/tile.h"
#include "common/tasks.h"

namespace regdeep::REGDEEP_ISA {

template <class T>
struct Tap {
  Vec<T> log;  // log2 of the spatial weight
  int64_t offset;
  T squares[3];  // dz^2, dy^2, dx^2

  // For pixel i of a block.
  REGDEEP_INLINE Vec<T> log_space(int) const { return log; }
};

// w(p,q) = w(q,p), so each weight is computed once and added to both pixels. This holds the half of
// the window that follows its centre in raster order.
template <class T>
class HalfWindow {
 public:
  using V = Vec<T>;

  HalfWindow(const Tile<T>& tile, Tasks& tasks) : tile_(tile), tasks_(tasks) {
    const Filter& f = tile.filter;
    for (int dz = 0; dz <= f.radius[0]; ++dz) {
      for (int dy = dz ? -f.radius[1] : 0; dy <= f.radius[1]; ++dy) {
        const int last = f.reach(dz, dy), first = dz || dy ? -last : 1;
        if (last < 0 || first > last) continue;
        const int64_t offset = dz * tile.slice_step + dy * tile.row_step;
        rows_.push_back({dz, dy, first, last, int64_t(taps_.size()) - first});
        for (int dx = first; dx <= last; ++dx) {
          taps_.push_back({V{}, offset + dx * tile.fields, {T(dz * dz), T(dy * dy), T(dx * dx)}});
        }
      }
    }
  }

  // Takes the spatial sigmas of the tile's current lanes.
  void select() {
    V inv_sigmas[3] = {};
    for (int axis = 0; axis < 3; ++axis) {
      for (int l = 0; l < kLanes<T>; ++l) {
        inv_sigmas[axis][l] = tile_.filter.template inv_sigma<T>(tile_.lanes[l].sample, axis);
      }
    }
    for (Tap<T>& tap : taps_) {
      tap.log = V{};
      for (int axis = 0; axis < 3; ++axis) {
        tap.log -= inv_sigmas[axis] * inv_sigmas[axis] * tap.squares[axis];
      }
    }
  }

  // For each block of Pairs::kBlock cells along x, makes a Pairs from the block and `shared`, and
  // calls its add(partners, tap) for each tap, then its
  // finish(whether no other tile holds the block). A block of the halo gets only the offsets that
  // reach into the tile. The order in which a pixel gets its terms is the same under every tiling.
  template <class Pairs, class Shared>
  __attribute__((noinline)) void sweep(Shared& shared) const {
    constexpr int kBlock = Pairs::kBlock;
    const Tiling& t = tile_.tiling;
    // Where the one tile holds the border too, pairs that lie wholly in that are left out.
    const bool whole = t.per_plane() == 1;
    const int64_t front = whole ? -t.origin[0] : 0, top = whole ? -t.origin[1] : 0;
    const int64_t left = whole ? -t.origin[2] / kQuad * kQuad : 0, *size = tile_.filter.size;
    const int64_t depth = whole ? size[0] : t.size[0], height = whole ? size[1] : t.size[1];
    const int64_t width = whole ? round_up(size[2] - t.origin[2], kQuad) - left : t.size[2];
    const Tap<T>* const taps = taps_.data();
    const int64_t count = taps_.size();
    const Row *first_row = rows_.data(), *end_row = first_row + rows_.size();
    for (int64_t z = -t.halo[0]; z < depth; ++z) {
      for (int64_t y = -t.halo[1]; y < height + (t.halo[0] ? t.halo[1] : 0); ++y) {
        if ((unchecked_ += count * t.span(2)) > 1 << 20) unchecked_ = 0, tasks_.check();
        for (int64_t x = -t.halo[2]; x < width + t.halo[2]; x += kBlock) {
          const bool inside = z >= 0 && y >= 0 && y < height && x >= 0 && x < width;
          V* const own = tile_.cell(front + z, top + y, left + x);
          Pairs pairs(own, shared);
          // Inside, the taps are one run.
          const Tap<T>*tap = taps, *end = inside ? taps + count : taps;
          for (const Row* row = inside ? end_row : first_row;; ++row) {
            for (; tap < end; ++tap) pairs.add(own + tap->offset, *tap);
            while (row < end_row && (uint64_t(z + row->dz) >= uint64_t(depth) ||
                                     uint64_t(y + row->dy) >= uint64_t(height))) {
              ++row;
            }
            if (row == end_row) break;
            const int64_t first = greater<int64_t>(row->first, 1 - kBlock - x);
            const int64_t last = lesser<int64_t>(row->last, width - 1 - x);
            if (first > last) continue;
            tap = taps + (row->middle + first), end = taps + (row->middle + last + 1);
          }
          pairs.finish(inside || whole);
        }
      }
    }
  }

 private:
  struct Row {
    int dz, dy, first, last;
    int64_t middle;  // the number of its tap at dx = 0
  };

  const Tile<T>& tile_;
  Tasks& tasks_;
  mutable int64_t unchecked_ = 0;  // pairs since the last look for Ctrl-C
  std::vector<Tap<T>> taps_;
  std::vector<Row> rows_;
};

// Calls work(tile, window, number of the first lane's tile) until every tile has been in a lane.
template <class T, class Window = HalfWindow<T>, class Work>
void each_tile(const Filter& f, const Tiling& tiling, int64_t fields, const Context& context,
               Work work) {
  const int64_t batches = ceil_div(f.planes() * tiling.per_plane(), kLanes<T>);
  Tasks tasks(context);
  tasks.share(batches, [&] {
    [[maybe_unused]] const FlushDenormals flush{};
    Tile<T> tile(f, tiling, fields);
    Window window(tile, tasks);
    for (int64_t batch; tasks.take(batch);) {
      tile.select(batch * kLanes<T>);
      window.select();
      work(tile, window, batch * kLanes<T>);
    }
  });
}

// u^2 between each of kBlock cells and its partner, over `count` fields.
template <class T, int kBlock>
REGDEEP_INLINE void squared_distances(const Vec<T>* own, const Vec<T>* partners, int64_t step,
                                      int64_t count, Vec<T> inv_sigma, bool l1, Vec<T>* squares) {
  REGDEEP_UNROLL for (int i = 0; i < kBlock; ++i) squares[i] = Vec<T>{};
  for (int64_t k = 0; k < count; ++k) {
    REGDEEP_UNROLL for (int i = 0; i < kBlock; ++i) {
      const Vec<T> u = (partners[i * step + k] - own[i * step + k]) * inv_sigma;
      squares[i] += l1 ? magnitude<T>(u) : u * u;
    }
  }
  if (!l1) return;
  REGDEEP_UNROLL for (int i = 0; i < kBlock; ++i) squares[i] *= squares[i];
}

// The inverse range sigma of each lane, for a guide that has been multiplied by `unit`.
template <class T>
Vec<T> range_inv_sigmas(const Tile<T>& tile, Vec<T> unit) {
  Vec<T> inv_sigma;
  for (int l = 0; l < kLanes<T>; ++l) {
    inv_sigma[l] = tile.filter.template inv_sigma<T>(tile.lanes[l].sample, kRangeSigma, unit[l]);
  }
  return inv_sigma;
}

// Loads channels into the fields from `field` on. A lane near either end of T's range is moved away
// from it by a power of two, which is returned, so that sums neither overflow nor are flushed.
template <class T>
Vec<T> load_in_range(Tile<T>& tile, const Image& image, int64_t channels, int64_t field,
                     bool bordered = true) {
  constexpr T kHuge = sizeof(T) == 4 ? 0x1p100 : 0x1p996,
              kTiny = sizeof(T) == 4 ? 0x1p-60 : 0x1p-900;
  const Vec<T> largest = tile.load(image, channels, field, bordered);
  Vec<T> unit = splat<T>(1);
  bool extreme = false;
  for (int l = 0; l < tile.used; ++l) {
    if (largest[l] > kHuge) unit[l] = 0x1p-27;
    if (largest[l] < kTiny && largest[l] > 0) unit[l] = 0x1p60;
    extreme |= unit[l] != 1;
  }
  if (extreme) {
    tile.each_cell([&](Vec<T>* cell) {
      for (int64_t c = 0; c < channels; ++c) cell[field + c] *= unit;
    });
  }
  return unit;
}

}  // namespace regdeep::REGDEEP_ISA
