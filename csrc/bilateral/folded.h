// A square window on a small plane with a reflected border, without the border.
//
// A pixel's mirror image is no farther from p than the window's reach only if the pixel is too, and
// both have one range weight. So its spatial weight g(p + q) is added to the pixel's own g(p - q).
// An edge pixel is its own mirror image, and counts half. If each pixel's sums are halved where it
// is one too, a pair's weight is still the same from both ends. On 32 x 32 that saves a quarter of
// them.
#pragma once

#include "bilateral/window.h"
#include "common/exp.h"

namespace regdeep::REGDEEP_ISA {

class FoldedWindow {
 public:
  using V = Vec<float>;

  // It depends on neither the batch nor the threads, so that they change no bit.
  static bool suits(const Filter& f) {
    const auto fits = [&](int axis) {
      return f.radius[axis] > 1 && f.radius[axis] <= 8 && f.radius[axis] < f.size[axis] - 1 &&
             f.size[axis] <= 12 * f.radius[axis];
    };
    return f.border == Border::kReflect && !f.disc && f.channels == 1 && !f.guides &&
           f.size[0] == 1 && f.radius[0] == 0 && fits(1) && fits(2);
  }

  FoldedWindow(const Tile<float>& tile, Tasks&) : tile_(tile), down_(tile, 1), across_(tile, 2) {}

  // Takes the places and sigmas of the tile's current lanes.
  void select() { down_.select(), across_.select(); }

  // Calls visit(cell, the weight of the pixel and its mirror images), which starts its sums. Those
  // weights are rounded as HalfWindow's backward pass will round them.
  template <class Visit>
  void start(Visit visit) const {
    const int64_t step = tile_.fields;
    for (int64_t y = 0; y < tile_.tiling.size[1]; ++y) {
      V* cell = tile_.cell(0, y, 0);
      const Own& row = down_.own(y);
      const bool is_mirrored = lane_sum<float>(row.mirror) > 0;
      for (int64_t x = 0; x < tile_.tiling.size[2]; ++x, cell += step) {
        const Own& column = across_.own(x);
        V sum = 1 + column.mirror;
        if (is_mirrored) sum += row.mirror + exp2_fast<float>(row.log_mirror + column.log_mirror);
        visit(cell, row.share * column.share * sum);
      }
    }
  }

  // The factor on the sums of the pixel at (y, x) of the tile or its halo: a half for each edge.
  V share(int64_t y, int64_t x) const { return down_.own(y).share * across_.own(x).share; }

  // Undoes the halving in the forward pass's sums of weights.
  void finish() const {
    for (int64_t y = 0; y < tile_.tiling.size[1]; ++y) {
      V* cell = tile_.cell(0, y, 0);
      for (int64_t x = 0; x < tile_.tiling.size[2]; ++x, cell += 3) {
        cell[2] /= share(y, x);
      }
    }
  }

  // As HalfWindow::sweep. A pair that leaves the image has weight 0, and is skipped if it does so
  // in every lane.
  template <class Pairs, class Shared>
  __attribute__((noinline)) void sweep(Shared& shared) const {
    constexpr int kBlock = Pairs::kBlock;
    const Tiling& t = tile_.tiling;
    const int64_t height = t.size[1], width = t.size[2], ry = down_.radius, rx = across_.radius;
    const int64_t top = t.count[1] > 1 ? -ry : 0, side = t.count[2] > 1 ? t.halo[2] : 0;
    const int64_t step = tile_.row_step;
    for (int64_t y = top; y < height; ++y) {
      for (int64_t x = -side; x < width + side; x += kBlock) {
        const bool inside = y >= 0 && x >= 0 && x < width;
        const bool clips_x = !inside || !side, clips_y = !inside || !top;
        const int64_t left = clips_x ? greater(-rx, 1 - kBlock - x) : -rx;
        const int64_t right = clips_x ? lesser(rx, width - 1 - x) : rx;
        const int64_t lowest = clips_y ? lesser(ry, height - 1 - y) : ry;
        Pairs pairs(tile_.cell(0, y, x), shared);
        const int64_t highest = greater<int64_t>(0, -y);
        const V *const columns = across_.logs(x, 0), *const end = columns + (right + 1) * kQuad;
        const V* row = down_.logs(y, highest);
        V* middle = tile_.cell(0, y + highest, x);
        int64_t first = highest ? left : greater<int64_t>(left, 1);
        for (int64_t dy = highest; dy <= lowest; ++dy, row += kQuad, middle += step, first = left) {
          V* partners = middle + Pairs::kFields * first;
          for (Logs logs = {*row, columns + first * kQuad}; logs.columns < end;
               logs.columns += kQuad) {
            pairs.add(partners, logs);
            partners += Pairs::kFields;
          }
        }
        pairs.finish(inside);
      }
    }
  }

 private:
  struct Own {
    V share;               // a half at an edge
    V mirror, log_mirror;  // the weight of its mirror images
  };
  struct Logs {
    V row;
    const V* columns;
    REGDEEP_INLINE V log_space(int i) const { return row + columns[i]; }
  };

  // The weights along one axis, for each of a tile's places.
  class Axis {
   public:
    Axis(const Tile<float>& tile, int axis)
        : radius(tile.filter.radius[axis]),
          tile_(tile),
          axis_(axis),
          halo_(tile.tiling.halo[axis]),
          span_(tile.tiling.span(axis)),
          logs_(round_up(span_, kQuad) * (2 * radius + 1) * kLanes<float>),
          own_(span_) {}

    const int64_t radius;

    // Those of kQuad neighbouring places lie side by side.
    V* logs(int64_t place, int64_t step) const {
      const uint64_t i = place + halo_;
      return logs_.vectors() + (i / kQuad * (2 * radius + 1) + radius + step) * kQuad + i % kQuad;
    }
    const Own& own(int64_t place) const { return own_[place + halo_]; }

    void select() {
      const int64_t last = tile_.filter.size[axis_] - 1;
      for (int l = 0; l < kLanes<float>; ++l) {
        const Lane now = {tile_.lanes[l].origin[axis_],
                          tile_.filter.inv_sigma<float>(tile_.lanes[l].sample, axis_)};
        if (now.origin == lanes_[l].origin && now.inv_sigma == lanes_[l].inv_sigma) continue;
        lanes_[l] = now;
        const float square = now.inv_sigma * now.inv_sigma;
        for (int64_t place = -halo_; place < span_ - halo_; ++place) {
          const int64_t p = now.origin + place;
          const int halves = p == 0 || p == last;
          for (int64_t step = -radius; step <= radius; ++step) {
            const int64_t q = p + step;
            float log = -square * (step * step) - halves - (q == 0 || q == last), mirrored = 0;
            if (lesser(p, q) < 0 || greater(p, q) > last) {
              log = -INFINITY;
            } else {
              for (const int64_t far : {p + q, 2 * last - p - q}) {
                if (far <= radius) mirrored += std::exp2(-square * (far * far - step * step));
              }
            }
            (*logs(place, step))[l] = mirrored ? log + std::log2(1 + mirrored) : log;
            if (step != 0) continue;
            own_[place + halo_].share[l] = halves ? 0.5f : 1;
            own_[place + halo_].log_mirror[l] =
                halves || !mirrored ? -INFINITY : std::log2(mirrored);
          }
        }
      }
      for (Own& own : own_) own.mirror = exp2_fast<float>(own.log_mirror);
    }

   private:
    struct Lane {
      int64_t origin = -1;
      float inv_sigma = 0;
    };
    const Tile<float>& tile_;
    const int64_t axis_, halo_, span_;
    Zeros<float> logs_;
    std::vector<Own> own_;
    Lane lanes_[kLanes<float>];
  };

  const Tile<float>& tile_;
  Axis down_, across_;
};

}  // namespace regdeep::REGDEEP_ISA
