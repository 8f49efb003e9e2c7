// Splat, blur and slice on the CPU. A chunk of pixels works on its own copies of its vertices.
#include "lattice/grid.h"

namespace regdeep::REGDEEP_ISA {
namespace {

template <class T>
class Chunk {
 public:
  explicit Chunk(const Transfer& args) : pixels(args), m_(args.mesh), width_(args.width) {}

  PixelRows<T> pixels;
  int64_t sample = 0;

  void select(int64_t number) {
    const int64_t each = ceil_div(m_.pixels, kChunkPixels);
    sample = number / each, begin_ = number % each * kChunkPixels;
    owners_ = m_.owners + m_.firsts[number], count_ = m_.firsts[number + 1] - m_.firsts[number];
    if (count_ > room_) copies_ = Scratch<T>((room_ = count_ + count_ / 2) * width_);
  }

  T* copies() const { return copies_.data(); }
  void clear() { std::fill_n(copies(), count_ * width_, T(0)); }
  void fetch(const T* table) {
    each_piece(const_cast<T*>(table), [](Piece& copy, Piece& vertex) { copy = vertex; });
  }
  void add_to(T* table) {
    each_piece(table, [](Piece& copy, Piece& vertex) { vertex += copy; });
  }

  // Calls visit(corners, first pixel) for each block.
  template <class Visit>
  void each_block(Visit visit) {
    const int64_t end = lesser(m_.pixels, begin_ + kChunkPixels);
    for (int64_t p = begin_; p < end; p += kBlockPixels) {
      pixels.select(sample, p, end);
      const int64_t point = sample * m_.pixels + p;
      const T* const weights = static_cast<const T*>(m_.weights);
      visit(Corners<T>{m_.corners + point, weights + point, m_.points(), m_.dims + 1}, p);
    }
  }

 private:
  using Piece = typename VectorOf<T, 16>::type;

  template <class Visit>
  void each_piece(T* table, Visit visit) const {
    const int64_t pieces = width_ * sizeof(T) / sizeof(Piece);
    Piece* copy = reinterpret_cast<Piece*>(copies());
    for (int64_t i = 0; i < count_; ++i) {
      __builtin_prefetch(table + owners_[lesser(i + 8, count_ - 1)] * width_);
      Piece* const vertex = reinterpret_cast<Piece*>(table + owners_[i] * width_);
      for (int64_t k = 0; k < pieces; ++k) visit(*copy++, vertex[k]);
    }
  }

  const Mesh& m_;
  const int64_t width_;
  const std::int32_t* owners_ = nullptr;
  int64_t begin_ = 0, count_ = 0, room_ = 0;
  Scratch<T> copies_{0};
};

template <class T, class Work>
void each_chunk(const Transfer& args, Tasks& tasks, Work work) {
  tasks.share(args.mesh.samples * ceil_div(args.mesh.pixels, kChunkPixels), [&] {
    [[maybe_unused]] const FlushDenormals flush{};
    Chunk<T> chunk(args);
    for (int64_t task; tasks.take(task);) {
      chunk.select(task);
      work(chunk, task);
    }
  });
}

// One axis by the kernel (1, 2, 1) / 4.
template <class T>
void blur_lattice(const Blur& args, Tasks& tasks, int axis, const T* from, T* to) {
  using Piece = typename VectorOf<T, 16>::type;
  const int64_t count = args.mesh.vertices, pieces = args.width * sizeof(T) / sizeof(Piece);
  const std::int32_t* const pairs = args.mesh.neighbours + 2 * axis * count;
  tasks.ranges(count, ceil_div(1 << 13, pieces), [=](int64_t begin, int64_t end) {
    [[maybe_unused]] const FlushDenormals flush{};
    const Piece* const in = reinterpret_cast<const Piece*>(from);
    for (int64_t v = begin; v < end; ++v) {
      const Piece *a = in + pairs[2 * v] * pieces, *b = in + pairs[2 * v + 1] * pieces;
      Piece* const out = reinterpret_cast<Piece*>(to) + v * pieces;
      for (int64_t k = 0; k < pieces; ++k) {
        out[k] = T(0.5) * in[v * pieces + k] + T(0.25) * (a[k] + b[k]);
      }
    }
  });
}

}  // namespace

void mesh_splat(const Splat& args, const Context& context) {
  Tasks tasks(context);
  visit_math(args.mesh.dtype, [&](auto t) {
    using T = decltype(t);
    T* const table = static_cast<T*>(args.table);
    tasks.ranges((args.mesh.vertices + 1) * args.width, 1 << 17,
                 [&](int64_t begin, int64_t end) { std::fill(table + begin, table + end, T(0)); });
    if (args.mesh.is_grid()) return splat_grid<T>(args, tasks);
    each_chunk<T>(args, tasks, [&](Chunk<T>& chunk, int64_t task) {
      chunk.clear();
      chunk.each_block([&](const Corners<T>& corners, int64_t) {
        chunk.pixels.read();
        chunk.pixels.scatter(corners, chunk.copies());
      });
      tasks.in_turn(task, [&] { chunk.add_to(table); });
    });
  });
}

void mesh_blur(const Blur& args, const Context& context) {
  Tasks tasks(context);
  visit_math(args.mesh.dtype, [&](auto t) {
    using T = decltype(t);
    args.each_pass<T>([&](int axis, const T* from, T* to) {
      (args.mesh.is_grid() ? blur_grid<T> : blur_lattice<T>)(args, tasks, axis, from, to);
      std::fill_n(to + args.mesh.vertices * args.width, args.width, T(0));
    });
  });
}

void mesh_slice(const Slice& args, const Context& context) {
  Tasks tasks(context);
  visit_math(args.mesh.dtype, [&](auto t) {
    using T = decltype(t);
    if (args.mesh.is_grid()) return slice_grid<T>(args, tasks);
    each_chunk<T>(args, tasks, [&](Chunk<T>& chunk, int64_t) {
      chunk.fetch(static_cast<const T*>(args.table));
      chunk.each_block([&](const Corners<T>& corners, int64_t) {
        chunk.pixels.gather(corners, chunk.copies());
        chunk.pixels.write(args);
      });
    });
  });
}

// A step along an axis moves weight from the corner before that step to the one after it.
void mesh_tilt(const Tilt& args, const Context& context) {
  Tasks tasks(context);
  const Mesh& m = args.mesh;
  visit_math(m.dtype, [&](auto t) {
    using T = decltype(t);
    if (m.is_grid()) return tilt_grid<T>(args, tasks);
    each_chunk<T>(args, tasks, [&](Chunk<T>& chunk, int64_t) {
      chunk.fetch(static_cast<const T*>(args.table));
      chunk.each_block([&](const Corners<T>& corners, int64_t first) {
        chunk.pixels.read();
        T* const slopes = static_cast<T*>(args.slopes) + chunk.sample * m.dims * m.pixels + first;
        const std::uint8_t* const steps = m.steps + chunk.sample * m.pixels + first;
        for (int i = 0; i < chunk.pixels.count; ++i) {
          T before = chunk.pixels.dot(i, chunk.copies(), corners.row[i]);
          for (int64_t r = 0, j = i; r < m.dims; ++r, j += corners.step) {
            const T after = chunk.pixels.dot(i, chunk.copies(), corners.row[j + corners.step]);
            slopes[steps[j] * m.pixels + i] += after - before;
            before = after;
          }
        }
      });
    });
  });
}

}  // namespace regdeep::REGDEEP_ISA
