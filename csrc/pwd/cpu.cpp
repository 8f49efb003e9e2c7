// One optimizer step on the CPU: every tensor of every group in one parallel region.
#include "common/kernels.h"
#include "common/threads.h"
#include "pwd/rule.h"

namespace regdeep::REGDEEP_ISA {
namespace {

// The hardware's prefetcher starts anew at each page and each tensor, so a block of elements is
// requested this far ahead.
constexpr int64_t kBlock = 64, kAhead = 512;

// The block may lie outside the array, which may be null: a prefetch never faults.
template <class T>
REGDEEP_INLINE void prefetch_block(const void* array, int64_t first) {
  const std::uintptr_t start = reinterpret_cast<std::uintptr_t>(array) + first * sizeof(T);
  for (size_t byte = 0; byte < kBlock * sizeof(T); byte += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(start + byte));
  }
}

template <class Update>
__attribute__((noinline)) void update_span(const Update update, const StepTensor& t,
                                           const StepTensor& next, Span span) {
  using T = typename Update::T;
  auto* const param = static_cast<typename Update::Stored*>(t.param);
  auto* const grad = static_cast<typename Update::Stored*>(t.grad);
  T *const first = static_cast<T*>(t.first), *const second = static_cast<T*>(t.second);
  T* const peak = static_cast<T*>(t.peak);
  float* const residual = t.residual;
  int64_t begin = span.begin;
  for (; begin + kBlock <= span.end; begin += kBlock) {
    const bool inside = begin + kAhead < t.size;
    const StepTensor& soon = inside ? t : next;
    const int64_t at = begin + kAhead - (inside ? 0 : t.size);
    prefetch_block<typename Update::Stored>(soon.param, at);
    if constexpr (Update::kGrad) prefetch_block<typename Update::Stored>(soon.grad, at);
    if constexpr (Update::kReadsFirst) prefetch_block<T>(soon.first, at);
    if constexpr (Update::kAdam) prefetch_block<T>(soon.second, at);
#pragma GCC ivdep
    for (int64_t i = 0; i < kBlock; ++i) {
      update(begin + i, param, grad, first, second, peak, residual);
    }
  }
#pragma GCC ivdep
  for (int64_t i = begin; i < span.end; ++i) {
    update(i, param, grad, first, second, peak, residual);
  }
  if (!update.unscales) return;
  for (int64_t i = span.begin; i < span.end; ++i) update.unscale(grad[i]);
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
    visit_update<kRule>(step, step.groups[t.group], t,
                        [&](const auto& update) { update_span(update, t, next, span); });
    chunk += ceil_div(span.end - span.begin, step.chunk_size);
  }
}

}  // namespace

void optimizer_step(const OptimizerStep& step, const Context& context) {
  if (step.found_inf.get() != 0) return;
  visit_rule(step.rule, [&](auto rule) {
    parallel_ranges(step.chunk_count < 32 ? 1 : context.threads, step.chunk_count,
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
