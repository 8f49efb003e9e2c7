// One optimizer step on the CPU: every tensor of every group in one parallel region.
#include <atomic>
#include <memory>

#include "common/kernels.h"
#include "common/simd.h"
#include "common/threads.h"
#include "pwd/noise.h"

namespace regdeep::REGDEEP_ISA {
namespace {

// The hardware's prefetcher starts anew at each page and each tensor, so a block of elements is
// requested this far ahead. It goes to the L2 cache, which can wait for more lines at once than L1.
constexpr int64_t kBlock = 64, kAhead = 1024;
// The chunks that a thread takes at a time.
constexpr int64_t kGrain = 32;

// The block may lie outside the array, which may be null: a prefetch never faults.
template <class T>
REGDEEP_INLINE void prefetch_block(const void* array, int64_t first) {
  const std::uintptr_t start = reinterpret_cast<std::uintptr_t>(array) + first * sizeof(T);
  for (size_t byte = 0; byte < kBlock * sizeof(T); byte += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(start + byte), 0, 2);
  }
}

#ifdef __AVX2__
// GCC's own conversions take several times as many instructions.
template <class Stored>
REGDEEP_INLINE Vec<float> widen_16_bits(const Stored* from) {
  constexpr bool kHalf = std::is_same_v<Stored, Half>;
#ifdef __AVX512F__
  const __m256i bits = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
  if constexpr (kHalf) return _mm512_maskz_cvtph_ps(0xffff, bits);
  return bit_cast<Vec<float>>(bit_cast<Vec<uint32_t>>(_mm512_maskz_cvtepu16_epi32(0xffff, bits))
                              << 16);
#else
  const __m128i bits = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  if constexpr (kHalf) return _mm256_cvtph_ps(bits);
  const __m256i order = _mm256_setr_epi32(0x0100ffff, 0x0302ffff, 0x0504ffff, 0x0706ffff,
                                          0x0908ffff, 0x0b0affff, 0x0d0cffff, 0x0f0effff);
  return bit_cast<Vec<float>>(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(bits), order));
#endif
}

template <class Stored>
REGDEEP_INLINE void widen_block(const Stored* from, float* to) {
  REGDEEP_UNROLL for (int64_t i = 0; i < kBlock; i += kLanes<float>) {
    store(to + i, widen_16_bits(from + i));
  }
}

// Rounds a block to 16 bits. If the update has a residual, that gets what was lost.
template <class Update, class Stored>
REGDEEP_INLINE void narrow_block(const float* from, Stored* to, float* residual = nullptr) {
  if constexpr (std::is_same_v<Stored, Half>) {
    REGDEEP_UNROLL for (int64_t i = 0; i < kBlock; i += kLanes<float>) {
      const Vec<float> exact = load(from + i);
#ifdef __AVX512F__
      const __m256i bits = _mm512_maskz_cvtps_ph(0xffff, exact, _MM_FROUND_TO_NEAREST_INT);
#else
      const __m128i bits = _mm256_cvtps_ph(exact, _MM_FROUND_TO_NEAREST_INT);
#endif
      memcpy(static_cast<void*>(to + i), &bits, sizeof bits);
      if constexpr (Update::kResidual) store(residual + i, exact - widen_16_bits(to + i));
    }
  } else {
    REGDEEP_INDEPENDENT for (int64_t i = 0; i < kBlock; ++i) Update::keep(i, from[i], to, residual);
  }
}

template <class Update>
REGDEEP_INLINE void move_block(const Update& update, int64_t begin, float* w, const float* g,
                               float* first, float* second, float* peak) {
  if (update.looks_ahead()) {
    REGDEEP_INDEPENDENT for (int64_t i = 0; i < kBlock; ++i) {
      w[i] = update.moved(begin + i, w[i], g[i], first, second, peak);
    }
  } else {
    REGDEEP_INDEPENDENT for (int64_t i = 0; i < kBlock; ++i) {
      const float gradient = Update::kGrad ? g[i] : 0;
      w[i] = update.template moved<false>(begin + i, w[i], gradient, first, second, peak);
    }
  }
}
#endif

template <class Update, class Stored, class State>
REGDEEP_INLINE void update_block(const Update& update, int64_t begin, Stored* param,
                                 const Stored* grad, State* first, State* second, State* peak,
                                 float* residual) {
#ifdef __AVX2__
  // In one pass, each element's chain of dependent instructions is too long for the CPU to overlap
  // it with the next ones, and the constants do not fit the registers.
  if constexpr (Update::kResidual) {
    alignas(64) float w[kBlock], g[kBlock];
    REGDEEP_UNROLL for (int64_t i = 0; i < kBlock; i += kLanes<float>) {
      store(w + i, restored<Stored>(widen_16_bits(param + begin + i), load(residual + begin + i)));
      if constexpr (Update::kGrad) store(g + i, widen_16_bits(grad + begin + i));
    }
    move_block(update, begin, w, g, first, second, peak);
    return narrow_block<Update>(w, param + begin, residual + begin);
  } else if constexpr (sizeof(Stored) == 2) {
    alignas(64) float w[kBlock], g[kBlock], m[kBlock], v[kBlock], top[kBlock];
    widen_block(param + begin, w);
    if constexpr (Update::kGrad) widen_block(grad + begin, g);
    if constexpr (Update::kReadsFirst) widen_block(first + begin, m);
    if constexpr (Update::kAdam) widen_block(second + begin, v);
    if constexpr (Update::kPeak) widen_block(peak + begin, top);
    move_block(update, 0, w, g, m, v, top);
    if constexpr (Update::kWritesFirst) narrow_block<Update>(m, first + begin);
    if constexpr (Update::kAdam) narrow_block<Update>(v, second + begin);
    if constexpr (Update::kPeak) narrow_block<Update>(top, peak + begin);
    return narrow_block<Update>(w, param + begin);
  }
#endif
  REGDEEP_INDEPENDENT for (int64_t i = 0; i < kBlock; ++i) {
    update(begin + i, param, grad, first, second, peak, residual);
  }
}

template <class Update>
__attribute__((noinline)) void update_span(const Update update, const StepTensor& t,
                                           const StepTensor& next, Span span) {
  using State = typename Update::State;
  auto* const param = static_cast<typename Update::Stored*>(t.param);
  auto* const grad = static_cast<typename Update::Stored*>(t.grad);
  State *const first = static_cast<State*>(t.first), *const second = static_cast<State*>(t.second);
  State* const peak = static_cast<State*>(t.peak);
  float* const residual = t.residual;
  int64_t begin = span.begin;
  for (; begin + kBlock <= span.end; begin += kBlock) {
    const bool inside = begin + kAhead < t.size;
    const StepTensor& soon = inside ? t : next;
    const int64_t at = begin + kAhead - (inside ? 0 : t.size);
    prefetch_block<typename Update::Stored>(soon.param, at);
    if constexpr (Update::kGrad) prefetch_block<typename Update::Stored>(soon.grad, at);
    if constexpr (Update::kReadsFirst) prefetch_block<State>(soon.first, at);
    if constexpr (Update::kAdam) prefetch_block<State>(soon.second, at);
    if constexpr (Update::kResidual) prefetch_block<float>(soon.residual, at);
    update_block(update, begin, param, grad, first, second, peak, residual);
  }
  REGDEEP_INDEPENDENT for (int64_t i = begin; i < span.end; ++i) {
    update(i, param, grad, first, second, peak, residual);
  }
  if (!update.unscales) return;
  for (int64_t i = span.begin; i < span.end; ++i) update.unscale(grad[i]);
}

template <class Perturbation>
__attribute__((noinline)) void perturb_span(const Perturbation noise, Span span) {
  using T = typename Perturbation::T;
  constexpr int kQuads = 64;
  alignas(64) T normals[4 * kQuads];
  for (int64_t begin = span.begin, count; begin < span.end; begin += count) {
    const int64_t whole = noise.whole_index(begin), skipped = whole % 4;
    count = lesser(span.end - begin, noise.source.run - begin % noise.source.run);
    count = lesser(count, 4 * kQuads - skipped);
    const int quads = ceil_div(skipped + count, 4);
    for (int q = 0; q < quads; ++q) {
      uint32_t words[4];
      noise.draw(whole / 4 + q, words);
      normal_pair(words[0], words[1], normals[4 * q], normals[4 * q + 1]);
      normal_pair(words[2], words[3], normals[4 * q + 2], normals[4 * q + 3]);
    }
    if (whole < noise.source.padding_end && whole + count > noise.source.padding_begin) {
      for (int64_t i = 0; i < count; ++i) {
        if (noise.is_padding(whole + i)) normals[skipped + i] = 0;
      }
    }
    if (noise.has_residual()) {
      REGDEEP_INDEPENDENT for (int64_t i = 0; i < count; ++i)
          noise.template add<true>(begin + i, normals[skipped + i]);
    } else {
      REGDEEP_INDEPENDENT for (int64_t i = 0; i < count; ++i)
          noise.template add<false>(begin + i, normals[skipped + i]);
    }
  }
}

template <Rule kRule>
void update_chunks(const OptimizerStep& step, int64_t chunk, int64_t end) {
  const auto tensor_at = [&](int64_t i) -> const StepTensor& { return step.tensors[i]; };
  while (chunk < end) {
    // Gradients are unscaled after each span, so a short one finds them in the cache.
    const Span span =
        find_span(step, tensor_at, chunk, step.unscales ? lesser(end, chunk + 4) : end);
    const StepTensor& t = step.tensors[span.tensor];
    const StepTensor& next = step.tensors[lesser(span.tensor + 1, step.tensor_count - 1)];
    __builtin_prefetch(next.step);
    visit_update<kRule>(step, step.groups[t.group], t,
                        [&](const auto& update) { update_span(update, t, next, span); });
    visit_noise(step, step.groups[t.group], t,
                [&](const auto& noise) { perturb_span(noise, span); });
    chunk += ceil_div(span.end - span.begin, step.chunk_size);
  }
}

// Each thread begins with its own share, which its cache may still hold, and then helps the others:
// a thread that wakes late or has a slower core would otherwise keep them all waiting.
template <class Work>
void share_chunks(int64_t threads, int64_t count, Work work) {
  if (threads <= 1 || count < 8 * kGrain * threads) return parallel_ranges(threads, count, work);
  struct alignas(64) Share {
    std::atomic<int64_t> taken{0};
  };
  const auto shares = std::make_unique<Share[]>(threads);
  parallel_team(threads, [&](const Team& team) {
    for (int64_t turn = 0; turn < threads; ++turn) {
      const int64_t owner = (team.member + turn) % threads;
      const int64_t start = count * owner / threads, end = count * (owner + 1) / threads;
      for (int64_t begin; (begin = start + shares[owner].taken.fetch_add(kGrain)) < end;) {
        work(begin, lesser(begin + kGrain, end));
      }
    }
  });
}

}  // namespace

void optimizer_step(const OptimizerStep& step, const Context& context) {
  if (step.found_inf.get() != 0) return;
  visit_rule(step.rule, [&](auto rule) {
    share_chunks(step.chunk_count < 32 ? 1 : context.threads, step.chunk_count,
                 [&](int64_t begin, int64_t end) {
                   update_chunks<decltype(rule)::value>(step, begin, end);
                 });
  });
  for (int64_t t = 0; t < step.tensor_count; ++t) {
    if (step.tensors[t].step) ++*step.tensors[t].step;
  }
  *step.clock += step.advance;
}

}  // namespace regdeep::REGDEEP_ISA
