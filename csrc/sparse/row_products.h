// Products of rows with atoms that are read where they lie, and a fingerprint of those atoms.
//
// Packing the atoms into panels takes longer than their products with a few rows. Here each product
// is one sum in a fixed order, so a row of the Gram matrix has the same bits whether it is computed
// alone or with all others, and that matrix is symmetric to the bit.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <vector>

#include "common/simd.h"
#include "common/tasks.h"
#include "sparse/args.h"

namespace regdeep::REGDEEP_ISA {

// A tile is the products of up to kTileRows rows with kTileAtoms atoms.
constexpr int kTileRows = 6, kTileAtoms = kRegisters / 8;

// Writes the sum of each vector's lanes. All of them are added in the same order.
template <class T, int kBytes = kVectorBytes>
REGDEEP_INLINE void fold_into(T* to, typename VectorOf<T, kBytes>::type sums) {
  if constexpr (kBytes == kTileAtoms * sizeof(T)) {
    memcpy(to, &sums, kBytes);
  } else {
    typename VectorOf<T, kBytes / 2>::type halves[2];
    memcpy(halves, &sums, kBytes);
    fold_into<T, kBytes / 2>(to, halves[0] + halves[1]);
  }
}

template <class T>
REGDEEP_INLINE void store_lane_sums(T* to, const Vec<T>* sums) {
  const auto merge = [](Vec<T> a, Vec<T> b) {
    constexpr auto lanes = std::make_integer_sequence<int, kLanes<T>>();
    return zip<0>(a, b, lanes) + zip<1>(a, b, lanes);
  };
  if constexpr (kTileAtoms == 2 * kLanes<T>) {
    store(to, merge(sums[0], sums[1])), store(to + 2, merge(sums[2], sums[3]));
  } else if constexpr (kTileAtoms == 4) {
    fold_into(to, merge(merge(sums[0], sums[2]), merge(sums[1], sums[3])));
  } else {
    fold_into(to, merge(sums[0], sums[1]));
  }
}

// Rows of `width` values, a multiple of 16, and atoms that are `stride` apart. Row p of `result`
// gets the products of rows[p].
template <class T>
struct RowProducts {
  const T* const* rows;
  int64_t width, stride;
  T* result;
  int64_t result_stride;

  // Rows [first, end), as far as they fit one tile, with the atoms of columns j and after.
  void tile(int64_t first, int64_t end, const T* atoms, int64_t j) const {
    if (end - first > 2) return multiply<kTileRows>(first, end - 1, atoms, j);
    multiply<2>(first, end - 1, atoms, j);
  }

  // So many tiles of atoms stay in the L2 cache while the rows pass them.
  int64_t block() const {
    return greater<int64_t>(1, (1 << 17) / (width * kTileAtoms * sizeof(T)));
  }

  // Rows [first, last) with the tiles [begin, end) of `atoms`.
  void run(int64_t first, int64_t last, const T* atoms, int64_t begin, int64_t end) const {
    for (; first < last; first += kTileRows) {
      for (int64_t j = begin * kTileAtoms; j < end * kTileAtoms; j += kTileAtoms) {
        tile(first, last, atoms + j * stride, j);
      }
    }
  }

 private:
  template <int kRows>
  __attribute__((noinline)) void multiply(int64_t first, int64_t last, const T* atoms,
                                          int64_t j) const {
    const T* own[kRows];
    REGDEEP_UNROLL for (int p = 0; p < kRows; ++p) own[p] = rows[lesser(first + p, last)];
    Vec<T> sums[kRows][kTileAtoms] = {};
    for (int64_t f = 0; f < width; f += kLanes<T>) {
      Vec<T> values[kTileAtoms];
      REGDEEP_UNROLL for (int k = 0; k < kTileAtoms; ++k) values[k] = load(atoms + k * stride + f);
      REGDEEP_UNROLL for (int byte = 0; byte < kTileAtoms * kVectorBytes; byte += 64) {
        __builtin_prefetch(atoms + kTileAtoms * (stride + f) + byte / sizeof(T));
      }
      REGDEEP_UNROLL for (int p = 0; p < kRows; ++p) {
        const Vec<T> row = load(own[p] + f);
        REGDEEP_UNROLL for (int k = 0; k < kTileAtoms; ++k) sums[p][k] += row * values[k];
      }
    }
    REGDEEP_UNROLL for (int p = 0; p < kRows; ++p) {
      store_lane_sums(result + lesser(first + p, last) * result_stride + j, sums[p]);
    }
  }
};

// The finaliser of SplitMix64.
constexpr uint64_t scrambled(uint64_t bits) {
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

// Each run of 2 KiB is hashed by NH (Black, Halevi, Krawczyk, Krovetz and Rogaway, 1999), under
// which a change goes unseen for at most one in 2^32 random keys.
inline uint64_t fingerprint_of(const void* data, int64_t bytes, uint64_t seed) {
  using Words = Vec<uint32_t>;
  using Sums = Vec<uint64_t>;
  constexpr int kRun = 2048;
  alignas(64) static constexpr auto kKeys = [] {
    std::array<uint32_t, kRun / 4> keys = {};
    for (int i = 0; i < kRun / 4; ++i) keys[i] = uint32_t(scrambled(i + 1));
    return keys;
  }();
  const auto term = [](const void* from, int64_t place) {
    const Words words = load(static_cast<const uint32_t*>(from)) + load(&kKeys[place / 4]);
    return low_products(bit_cast<Sums>(words), bit_cast<Sums>(words) >> 32);
  };
  uint64_t print = scrambled(seed);
  for (int64_t first = 0; first < bytes; first += kRun) {
    const char* const run = static_cast<const char*>(data) + first;
    const int64_t count = lesser<int64_t>(kRun, bytes - first);
    Sums sums = {};
    int64_t at = 0;
    for (; at + kVectorBytes <= count; at += kVectorBytes) sums += term(run + at, at);
    if (at < count) {
      Words rest = {};
      memcpy(&rest, run + at, count - at);
      sums += term(&rest, at);
    }
    print = scrambled(print + lane_sum<uint64_t>(sums));
  }
  return print;
}

template <class T>
std::vector<const T*> row_pointers(const Correlate& a) {
  std::vector<const T*> rows(a.signals);
  for (int64_t n = 0; n < a.signals; ++n) rows[n] = static_cast<const T*>(a.input) + n * a.features;
  return rows;
}

// A task computes a block of columns down to the diagonal, and mirrors them into its rows.
template <class T>
void gram_by_rows(const Correlate& a, const Context& context) {
  const std::vector<const T*> rows = row_pointers<T>(a);
  T* const gram = static_cast<T*>(a.result);
  const RowProducts<T> products = {rows.data(), a.features, a.features, gram, a.atoms};
  const int64_t side = std::clamp<int64_t>(products.block() * kTileAtoms / 8 * 16, 16, 64);
  const int64_t blocks = ceil_div(a.atoms, side);
  Tasks tasks(context);
  tasks.share(blocks, [&] {
    [[maybe_unused]] const FlushDenormals flush;
    for (int64_t task; tasks.take(task);) {
      const int64_t begin = (blocks - 1 - task) * side, end = lesser(begin + side, a.atoms);
      for (int64_t first = 0; first < end; first += 48) {
        tasks.check();
        products.run(first, lesser(first + 48, end), rows[0], begin / kTileAtoms, end / kTileAtoms);
        for (int64_t i = first; i < lesser(first + 48, begin); i += kLanes<T>) {
          for (int64_t j = begin; j < end; j += kLanes<T>) {
            transpose_block(gram + i * a.atoms + j, a.atoms, gram + j * a.atoms + i, a.atoms);
          }
        }
      }
    }
  });
}

// The atoms need no padding: a row's own is zero, so it ignores the start of the next atom. Only
// the last few atoms, after which there is nothing to read, are copied.
template <class T>
void correlate_by_rows(const Correlate& a, const Context& context) {
  const int64_t columns = round_up(a.atoms, 16), size = kTileAtoms * a.stride;
  const int64_t total = a.atoms * a.stride, beyond = -a.stride & 15;
  const int64_t tiles = columns / kTileAtoms, whole = greater<int64_t>(total - beyond, 0) / size;
  const T* const atoms = static_cast<const T*>(a.dictionary);
  const Zeros<T> last((tiles - whole) * size + 16);
  std::copy(atoms + whole * size, atoms + total, last.data());

  const std::vector<const T*> rows = row_pointers<T>(a);
  const RowProducts<T> products = {rows.data(), a.stride + beyond, a.stride,
                                   static_cast<T*>(a.result), columns};
  std::atomic<uint64_t> print = 0;
  Tasks(context).ranges(tiles, products.block(), [&](int64_t begin, int64_t end) {
    [[maybe_unused]] const FlushDenormals flush;
    uint64_t own = 0;
    for (int64_t first = 0; first == 0 || first < a.signals; first += kTileRows) {
      for (int64_t t = begin; t < end; ++t) {
        const T* const from = t < whole ? atoms + t * size : &last[(t - whole) * size];
        if (a.signals) products.tile(first, a.signals, from, t * kTileAtoms);
        if (a.fingerprint && first == 0) own += fingerprint_of(from, size * sizeof(T), t);
      }
    }
    print += own;
  });
  if (a.fingerprint) *a.fingerprint = print;
}

}  // namespace regdeep::REGDEEP_ISA
