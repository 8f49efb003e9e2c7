// A block of pixels as rows of a table, and the sums between them and their corners.
#pragma once

#include <algorithm>

#include "common/exp.h"
#include "lattice/chunks.h"

namespace regdeep::REGDEEP_ISA {

// `count` corners for each pixel of a block. Corner r of pixel i is at r * kBlockPixels + i.
template <class T>
struct Corners {
  const std::int32_t* row;
  const T* weight;
  int count;
};

// Tables and scratch are aligned to a whole vector at least, and no piece is wider.
template <class Piece, class T>
REGDEEP_INLINE Piece* pieces_at(const T* address) {
  return reinterpret_cast<Piece*>(const_cast<T*>(address));
}

// Calls visit(a vector type, how many of them, first column) across the width of a table.
template <class T, class Visit>
REGDEEP_INLINE void each_strip(int64_t width, Visit visit) {
  using Piece = typename VectorOf<T, std::min(kVectorBytes, 32)>::type;
  constexpr int64_t kEach = sizeof(Piece) / sizeof(T);
  if constexpr (kEach > 4) {
    if (width == 4) return visit(typename VectorOf<T, 16>::type(), Constant<1>(), 0);
  }
  int64_t column = 0;
  for (; column + 3 * kEach <= width; column += 3 * kEach) visit(Piece(), Constant<3>(), column);
  if (column + 2 * kEach == width) return visit(Piece(), Constant<2>(), column);
  if (column < width) visit(Piece(), Constant<1>(), column);
}

template <class T>
class PixelRows {
 public:
  explicit PixelRows(const Transfer& args)
      : args_(args),
        width_(args.width),
        pitch_(width_ == 4 ? 4 : round_up(width_, kLanes<T>)),
        rows_(kBlockPixels * pitch_) {}

  void select(const Block& block) {
    sample_ = block.sample, first_ = block.first, ahead_ = block.ahead, count = block.count;
  }
  int count = 0;

  // Takes the rows from the values.
  __attribute__((noinline)) void read() {
    const Planes& in = args_.values;
    const T* const scale = scales();
    const int whole = in.pixel == 1 ? count / kLanes<T> * kLanes<T> : 0;
    const auto plane = [&](int64_t c, int i) REGDEEP_INLINE_LAMBDA {
      const V factor = scale ? load(scale + i) : splat<T>(1);
      if (c >= in.channels) return args_.counts && c == in.channels ? factor : V{};
      const T* const from = in.at<T>(sample_, c, first_ + i);
      __builtin_prefetch(from + ahead_);
      return factor == 0 ? V{} : factor * load(from);
    };
    for (int64_t c = 0; c < width_; c += pitch_ == 4 ? 4 : kLanes<T>) {
      for (int i = 0; i < whole; i += kLanes<T>) {
        if (pitch_ == 4) {
          V four[4] = {plane(0, i), plane(1, i), plane(2, i), plane(3, i)};
          shuffle_four(four, 2);
          memcpy(row(i), four, sizeof four);
          continue;
        }
        V square[kLanes<T>];
        REGDEEP_UNROLL for (int l = 0; l < kLanes<T>; ++l) square[l] = plane(c + l, i);
        transpose<T>(square);
        REGDEEP_UNROLL for (int l = 0; l < kLanes<T>; ++l) store(row(i + l) + c, square[l]);
      }
    }
    if (whole == count) return;
    std::fill(row(whole), row(count), T(0));
    for (int i = whole; i < count; ++i) {
      const T factor = scale ? scale[i] : 1;
      if (factor == 0) continue;
      const T* const from = in.at<T>(sample_, 0, first_ + i);
      T* const to = row(i);
      for (int64_t c = 0; c < in.channels; ++c) to[c] = factor * from[c * in.channel];
      if (args_.counts) to[in.channels] = factor;
    }
  }

  // Gives the rows to the values. Any `own` factors replace the scale.
  __attribute__((noinline)) void write(const Slice& args, const T* own = nullptr) const {
    const Planes &out = args.values, &base = args.base;
    const T* const scale = own ? own : scales();
    T factors[kBlockPixels];
    if (args.totals) {
      T* const totals = static_cast<T*>(args.totals) + sample_ * args.mesh.pixels + first_;
      for (int i = 0; i < count; ++i) totals[i] = row(i)[out.channels];
      for (int i = 0; i < count; ++i) factors[i] = 1 / totals[i];
    } else {
      for (int i = 0; i < count; ++i) factors[i] = T(args.gain) * (scale ? scale[i] : 1);
    }
    const bool planar = out.pixel == 1 && (!base.data || base.pixel == 1);
    const int whole = planar ? count / kLanes<T> * kLanes<T> : 0;
    const auto put = [&](int64_t c, int i, V value) REGDEEP_INLINE_LAMBDA {
      if (c >= out.channels) return;
      T* const to = out.at<T>(sample_, c, first_ + i);
      __builtin_prefetch(to + ahead_, 1);
      value *= load(factors + i);
      if (base.data) {
        const T* const from = base.at<T>(sample_, c, first_ + i);
        __builtin_prefetch(from + ahead_);
        value += load(from);
      }
      store(to, value);
    };
    for (int64_t c = 0; c < out.channels; c += pitch_ == 4 ? 4 : kLanes<T>) {
      for (int i = 0; i < whole; i += kLanes<T>) {
        if (pitch_ == 4) {
          V four[4];
          memcpy(four, row(i), sizeof four);
          shuffle_four(four, __builtin_ctz(kLanes<T>));
          REGDEEP_UNROLL for (int l = 0; l < 4; ++l) put(l, i, four[l]);
          continue;
        }
        V square[kLanes<T>];
        REGDEEP_UNROLL for (int l = 0; l < kLanes<T>; ++l) square[l] = load(row(i + l) + c);
        transpose<T>(square);
        REGDEEP_UNROLL for (int l = 0; l < kLanes<T>; ++l) put(c + l, i, square[l]);
      }
    }
    for (int i = whole; i < count; ++i) {
      T* const to = out.at<T>(sample_, 0, first_ + i);
      for (int64_t c = 0; c < out.channels; ++c) {
        const T value = row(i)[c] * factors[i];
        to[c * out.channel] = base.data ? value + *base.at<T>(sample_, c, first_ + i) : value;
      }
    }
  }

  // Adds each row, weighted and times any factor, to its corners.
  __attribute__((noinline)) void scatter(const Corners<T> corners, T* table,
                                         const T* factors = nullptr) const {
    each_unrolled(corners.count,
                  [&](auto piece, auto pieces, int64_t column, auto each) REGDEEP_INLINE_LAMBDA {
                    using Piece = decltype(piece);
                    constexpr int kPieces = decltype(pieces)::value;
                    const int64_t width = width_, pitch = pitch_;
                    const T* from = row(0) + column;
                    for (int64_t i = 0, n = count; i < n; ++i, from += pitch) {
                      fetch_ahead(corners, i);
                      Piece own[kPieces];
                      const T factor = factors ? factors[i] : 1;
                      REGDEEP_UNROLL for (int k = 0; k < kPieces; ++k) own[k] =
                          factor * pieces_at<Piece>(from)[k];
                      for (int r = 0; r < each; ++r) {
                        const int64_t j = i + r * kBlockPixels;
                        Piece* const to = pieces_at<Piece>(table + column + corners.row[j] * width);
                        const T weight = corners.weight[j];
                        REGDEEP_UNROLL for (int k = 0; k < kPieces; ++k) to[k] += weight * own[k];
                      }
                    }
                  });
  }

  // Sets each row to the weighted sum of its corners or, with factors, adds that times its factor.
  __attribute__((noinline)) void gather(const Corners<T> corners, const T* table,
                                        const T* factors = nullptr) {
    each_unrolled(corners.count, [&](auto piece, auto pieces, int64_t column,
                                     auto each) REGDEEP_INLINE_LAMBDA {
      using Piece = decltype(piece);
      constexpr int kPieces = decltype(pieces)::value;
      const int64_t width = width_, pitch = pitch_;
      Piece* to = pieces_at<Piece>(row(0) + column);
      for (int64_t i = 0, n = count; i < n; ++i, to += pitch * sizeof(T) / sizeof(Piece)) {
        fetch_ahead(corners, i);
        Piece sum[kPieces] = {};
        for (int r = 0; r < each; ++r) {
          const int64_t j = i + r * kBlockPixels;
          const Piece* const from = pieces_at<Piece>(table + column + corners.row[j] * width);
          const T weight = corners.weight[j];
          REGDEEP_UNROLL for (int k = 0; k < kPieces; ++k) sum[k] += weight * from[k];
        }
        REGDEEP_UNROLL for (int k = 0; k < kPieces; ++k) {
          to[k] = factors ? to[k] + factors[i] * sum[k] : sum[k];
        }
      }
    });
  }

  // Takes each row to the exponentials of its values less the largest, and gives 1 / their sum.
  __attribute__((noinline)) void exponentiate(T* inverse_sums) {
    for (int64_t c = args_.values.channels; c < width_; ++c) {
      for (int i = 0; i < count; ++i) row(i)[c] = -std::numeric_limits<T>::infinity();
    }
    V largest[kBlockPixels / kLanes<T>];
    fold_rows(largest, [](auto a, auto b) { return greater(a, b); });
    const T* const tops = reinterpret_cast<const T*>(largest);
    T* const rows = row(0);
    const int64_t pitch = pitch_, n = count;
    if (pitch < kLanes<T>) {
      for (int i = 0; i < 4 * n; ++i) rows[i] -= tops[i / 4];
      for (int i = 0; i < 4 * n; i += kLanes<T>) {
        store(rows + i, exp2_accurate<T>(load(rows + i) * T(kLog2E)));
      }
    } else {
      for (T* column = rows; column < rows + width_; column += kLanes<T>) {
        for (int i = 0; i < n; ++i) {
          V& v = *pieces_at<V>(column + i * pitch);
          v = exp2_accurate<T>((v - tops[i]) * T(kLog2E));
        }
      }
    }
    fold_rows(largest, [](auto a, auto b) { return a + b; });
    for (int i = 0; i < kBlockPixels; ++i) inverse_sums[i] = 1 / tops[i];
  }

  // The product of row i with a row of a table.
  REGDEEP_INLINE T dot(int i, const T* table, int64_t corner) const {
    using Piece = typename VectorOf<T, 16>::type;
    Piece sum = {};
    const Piece *mine = pieces_at<Piece>(row(i)),
                *theirs = pieces_at<Piece>(table + corner * width_);
    for (uint64_t k = 0; k < width_ * sizeof(T) / 16; ++k) sum += mine[k] * theirs[k];
    return fold_lanes<T, 16>(sum, [](auto a, auto b) { return a + b; });
  }

 private:
  using V = Vec<T>;

  // The next block's corners follow this one's, and are asked for a little with each pixel.
  static REGDEEP_INLINE void fetch_ahead(const Corners<T>& corners, int64_t i) {
    __builtin_prefetch(corners.row + (kBlockPixels + i) * corners.count);
    __builtin_prefetch(corners.weight + (kBlockPixels + i) * corners.count);
  }
  T* row(int i) const { return rows_.data() + i * pitch_; }
  const T* scales() const {
    const T* const all = static_cast<const T*>(args_.scale);
    return all ? all + sample_ * args_.mesh.pixels + first_ : nullptr;
  }

  // each_strip, which also gives visit the corners: as a constant where they are usual.
  template <class Visit>
  REGDEEP_INLINE void each_unrolled(int corners, Visit visit) const {
    each_strip<T>(width_, [&](auto piece, auto pieces, int64_t column) REGDEEP_INLINE_LAMBDA {
      if constexpr (sizeof(T) == 4 && kVectorBytes * kRegisters >= 512) {
        if (corners == 6) return visit(piece, pieces, column, Constant<6>());
        if (corners == 4 && sizeof piece == 16) return visit(piece, pieces, column, Constant<4>());
        if (corners == 3) return visit(piece, pieces, column, Constant<3>());
      }
      visit(piece, pieces, column, corners);
    });
  }

  // Combines the columns of each row. A square of pieces is folded together, which takes two
  // shuffles a row.
  template <class Combine>
  REGDEEP_INLINE void fold_rows(V* results, Combine combine) const {
    each_strip<T>(width_, [&](auto piece, auto pieces, int64_t column) REGDEEP_INLINE_LAMBDA {
      using Piece = decltype(piece);
      constexpr int kPieces = decltype(pieces)::value, kEach = sizeof(Piece) / sizeof(T);
      constexpr auto lanes = std::make_integer_sequence<int, kEach>();
      for (int first = 0; first < kBlockPixels; first += kEach) {
        Piece folded[kEach];
        REGDEEP_UNROLL for (int i = 0; i < kEach; ++i) {
          const Piece* const own = pieces_at<Piece>(row(first + i) + column);
          folded[i] = own[0];
          REGDEEP_UNROLL for (int k = 1; k < kPieces; ++k) folded[i] = combine(folded[i], own[k]);
        }
        REGDEEP_UNROLL for (int round = 1; round <= __builtin_ctz(kEach); ++round) {
          REGDEEP_UNROLL for (int i = 0; i < kEach >> round; ++i) {
            const Piece a = folded[i], b = folded[i + (kEach >> round)];
            folded[i] = combine(zip<0>(a, b, lanes), zip<1>(a, b, lanes));
          }
        }
        Piece& result = pieces_at<Piece>(results)[first / kEach];
        result = column ? combine(result, folded[0]) : folded[0];
      }
    });
  }

  // Two perfect shuffles interleave four planes, and log2(kLanes) part them again.
  static REGDEEP_INLINE void shuffle_four(V* four, int rounds) {
    constexpr auto lanes = std::make_integer_sequence<int, kLanes<T>>();
    REGDEEP_UNROLL for (int round = 0; round < rounds; ++round) {
      const V a = four[0], b = four[1], c = four[2], d = four[3];
      four[0] = zip<0>(a, c, lanes), four[1] = zip<1>(a, c, lanes);
      four[2] = zip<0>(b, d, lanes), four[3] = zip<1>(b, d, lanes);
    }
  }

  const Transfer& args_;
  const int64_t width_, pitch_;
  Zeros<T> rows_;
  int64_t sample_ = 0, first_ = 0, ahead_ = 0;
};

}  // namespace regdeep::REGDEEP_ISA
