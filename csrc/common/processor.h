// What an x86 processor can run.
#pragma once

namespace regdeep {

struct Processor {
  bool is_intel, has_avx2, has_avx512;
};
// All false on any other processor.
extern const Processor processor;

}  // namespace regdeep
