// What code that runs on both the CPU and the GPU needs.
#pragma once

#include <cstdint>
#include <cstring>

// Always inlined, so that no copy compiled for one instruction set is called from another.
#ifdef __CUDACC__
#define REGDEEP_INLINE __host__ __device__ __forceinline__
#define REGDEEP_DEVICE __device__ __forceinline__
#define REGDEEP_UNROLL _Pragma("unroll")
// Before a loop that a GPU must not unroll, because that would take more registers.
#define REGDEEP_ROLLED _Pragma("unroll 1")
#else
#define REGDEEP_INLINE inline __attribute__((always_inline))
#define REGDEEP_DEVICE REGDEEP_INLINE
#define REGDEEP_UNROLL _Pragma("GCC unroll 16")
#define REGDEEP_ROLLED
#endif
// After a lambda's parameters. Without it, clang leaves a large lambda out of line.
#define REGDEEP_INLINE_LAMBDA __attribute__((always_inline))
// Before a loop whose iterations do not depend on each other through memory.
#ifdef __clang__
#define REGDEEP_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define REGDEEP_INDEPENDENT _Pragma("GCC ivdep")
#endif

namespace regdeep {

using std::int64_t;
using std::uint32_t;
using std::uint64_t;

constexpr double kLog2E = 1.4426950408889634, kPi = 3.141592653589793;
// The shared memory that a block may use on every GPU without opting in.
constexpr int64_t kSharedBytes = 48 * 1024;

template <class To, class From>
REGDEEP_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

// For numbers and vectors alike. Both return `a` when it is NaN.
template <class T>
REGDEEP_INLINE T lesser(T a, T b) {
  return b < a ? b : a;
}
template <class T>
REGDEEP_INLINE T greater(T a, T b) {
  return b > a ? b : a;
}

REGDEEP_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
REGDEEP_INLINE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

}  // namespace regdeep
