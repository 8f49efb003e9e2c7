// Makes the calls that a compiler would make for `#pragma omp parallel` and `#pragma omp barrier`.
#include "common/pool.h"

#include "common/system.h"

namespace regdeep::pool {
namespace {

// Where a construct stands in the source, for the runtime's messages: LLVM's ident_t.
const struct Location {
  int reserved = 0, flags = 2, more_reserved[2] = {};
  const char* source = ";regdeep_native;pool;0;0;;";
} location;

int (*thread_num)();
int (*num_threads)();
// The interface of LLVM's and Intel's runtimes. On Apple's processors it matters that the last
// arguments are declared as variadic.
void (*kmpc_fork_call)(const Location*, int count, void (*)(int*, int*, void*), ...);
int (*kmpc_global_thread_num)(const Location*);
void (*kmpc_push_num_threads)(const Location*, int thread, int threads);
void (*kmpc_barrier)(const Location*, int thread);
// GCC's.
void (*gomp_parallel)(void (*)(void*), void* data, unsigned threads, unsigned flags);
void (*gomp_barrier)();

enum class Runtime { kNone, kLlvm, kGnu } runtime = Runtime::kNone;

struct Region {
  Work work;
  void* data;
};

void enter(void* shared) {
  const Region& region = *static_cast<Region*>(shared);
  region.work(region.data, thread_num(), num_threads());
}

}  // namespace

std::string attach(const std::string& extension) {
  const TorchLibrary library(extension, "omp_get_thread_num");
  library.find(thread_num, "omp_get_thread_num"), library.find(num_threads, "omp_get_num_threads");
  if (library.find(kmpc_fork_call, "__kmpc_fork_call")) {
    library.find(kmpc_global_thread_num, "__kmpc_global_thread_num");
    library.find(kmpc_push_num_threads, "__kmpc_push_num_threads");
    library.find(kmpc_barrier, "__kmpc_barrier");
    runtime = Runtime::kLlvm;
  } else if (library.find(gomp_parallel, "GOMP_parallel")) {
    library.find(gomp_barrier, "GOMP_barrier");
    runtime = Runtime::kGnu;
  }
  return runtime == Runtime::kNone ? "" : library.name();
}

void run(int threads, Work work, void* data) {
  Region region{work, data};
  if (runtime == Runtime::kGnu) {
    gomp_parallel(enter, &region, threads, 0);
  } else if (runtime == Runtime::kLlvm) {
    kmpc_push_num_threads(&location, kmpc_global_thread_num(&location), threads);
    kmpc_fork_call(&location, 1, [](int*, int*, void* shared) { enter(shared); }, &region);
  } else {
    work(data, 0, 1);
  }
}

void barrier() {
  if (runtime == Runtime::kGnu) {
    gomp_barrier();
  } else {
    kmpc_barrier(&location, kmpc_global_thread_num(&location));
  }
}

}  // namespace regdeep::pool
