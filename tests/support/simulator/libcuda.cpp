// Stands in for libcuda.so.1: cuda-bindings asks it for each function, and it asks the simulator.
// It also holds the GPU's kernel, built for the host.
#include <math.h>
#include <string.h>

extern "C" {
void* (*find_function)(const char*);

static int do_nothing() { return 0; }

int cuGetProcAddress_v2(const char* name, void** function, int, unsigned long long, int* status) {
  // cuda.core calls this one as a thread or the process ends, when Python can no longer run.
  *function = strcmp(name, "cuDevicePrimaryCtxRelease") ? find_function(name) : (void*)do_nothing;
  if (status) *status = !*function;
  return 0;
}

int variant[8];
}

template <typename To, typename From>
To bits_as(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

static struct {
  unsigned x;
} gridDim, blockDim, blockIdx, threadIdx;

#define __device__
#define __global__
#define __forceinline__ inline
#define __float_as_uint bits_as<unsigned, float>
#define __uint_as_float bits_as<float, unsigned>
#define __double_as_longlong bits_as<long long, double>
#define __longlong_as_double bits_as<double, long long>
#define atomicAnd(word, bits) (*(word) &= (bits))
#define atomicOr(word, bits) (*(word) |= (bits))

#define TW_FIXED const
#define TW_CAPACITY 64
#define TW_NAME kernel
#define TW_SOURCE variant[0]
#define TW_DESTINATION variant[1]
#define TW_FLAGS variant[2]
#define TW_FIRST variant[3]
#define TW_SECOND variant[4]
#define TW_THIRD variant[5]
#define TW_LOOPS variant[6]
#define TW_GROUP variant[7]
#include "convert.cu"

extern "C" int job_size(int loops) { return sizeof(Job) - (TW_CAPACITY - loops) * sizeof(Job::loops[0]); }

// The threads run last to first, so that no result can rest on their order.
extern "C" void launch(const void* given, unsigned blocks, unsigned threads) {
  Job job;
  memcpy(&job, given, job_size(TW_LOOPS));
  gridDim.x = blocks, blockDim.x = threads;
  for (blockIdx.x = blocks; blockIdx.x--;)
    for (threadIdx.x = threads; threadIdx.x--;) kernel(job);
}
