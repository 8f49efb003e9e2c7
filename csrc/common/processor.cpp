#include "common/processor.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace regdeep {

#ifdef __x86_64__
// __builtin_cpu_supports would need a support library that clang does not link on Windows.
static Processor ask_processor() {
  const auto has = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  __get_cpuid(0, &eax, &ebx, &ecx, &edx);
  Processor found{ebx == signature_INTEL_ebx, false, false};
  __get_cpuid(1, &eax, &ebx, &ecx, &edx);
  if (!has(ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return found;
  if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx)) return found;
  // The operating system must also keep the wider registers when it switches threads.
  constexpr unsigned kYmmState = 0x06, kZmmState = 0xe6;
  unsigned kept;
  asm volatile("xgetbv" : "=a"(kept), "=d"(edx) : "c"(0));
  found.has_avx2 = has(ebx, bit_AVX2) && has(kept, kYmmState);
  found.has_avx512 = found.has_avx2 && has(kept, kZmmState) &&
                     has(ebx, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL);
  return found;
}

const Processor processor = ask_processor();
#else
const Processor processor = {};
#endif

}  // namespace regdeep
