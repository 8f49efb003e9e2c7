// How the CPU cuts an image. A block is a piece of a line, which goes through each step together. A
// chunk is a tile of blocks, small enough that its own copies of its vertices stay in cache.
#pragma once

#include "lattice/args.h"

namespace regdeep {

constexpr int kBlockPixels = 64, kChunkAcross = 2, kChunkLines = 32;

struct Chunks {
  // A narrow image is read as one of a chunk's width.
  int64_t pixels, width, lines, line_blocks, across, each;

  REGDEEP_INLINE Chunks(int64_t image_width, int64_t pixels)
      : pixels(pixels),
        width(greater<int64_t>(image_width, kChunkAcross * kBlockPixels)),
        lines(ceil_div(pixels, width)),
        line_blocks(ceil_div(width, kBlockPixels)),
        across(ceil_div(line_blocks, kChunkAcross)),
        each(across * ceil_div(lines, kChunkLines)) {}
  REGDEEP_INLINE explicit Chunks(const Mesh& m) : Chunks(m.size[0], m.pixels) {}

  REGDEEP_INLINE int64_t blocks() const { return lines * line_blocks; }
};

struct Block {
  int64_t number, sample, first;
  int count;
  int64_t ahead;  // from its first pixel to that of a block that comes soon

  // Where its corners start in a lattice's arrays.
  REGDEEP_INLINE int64_t start(const Mesh& m) const { return number * (m.dims + 1) * kBlockPixels; }
};

struct Chunk {
  const Chunks& all;
  int64_t number;

  template <class Visit>
  REGDEEP_INLINE void each_block(Visit visit) const {
    const int64_t sample = number / all.each, top = number % all.each / all.across * kChunkLines;
    const int64_t left = number % all.across * kChunkAcross;
    const int64_t lines = lesser<int64_t>(kChunkLines, all.lines - top);
    const int64_t right = lesser(left + kChunkAcross, all.line_blocks);
    int64_t block = sample * all.blocks() + top * all.line_blocks + left * lines;
    for (int64_t line = top; line < top + lines; ++line) {
      const int64_t end = lesser(all.pixels, (line + 1) * all.width);
      for (int64_t x = left; x < right; ++x, ++block) {
        const int64_t first = line * all.width + x * kBlockPixels;
        if (first >= end) return;
        visit(Block{block, sample, first, int(lesser<int64_t>(kBlockPixels, end - first)),
                    all.width});
      }
    }
  }
};

}  // namespace regdeep
