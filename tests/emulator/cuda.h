// Enough of CUDA for a host compiler to run kernels that use warps and barriers, but no cluster and no tensor core.
//
// Each thread is a fiber. A warp runs alone until it reaches a block's barrier, so a missing barrier gives a wrong
// result. Even blocks run their threads first to last, and odd ones last to first.
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <memory>
#include <numeric>
#include <type_traits>
#include <utility>

#define __host__
#define __device__
#define __global__
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __launch_bounds__(...)

struct int2 { int x, y; };
struct int4 { int x, y, z, w; };
struct uint2 { unsigned x, y; };
struct uint4 { unsigned x, y, z, w; };
struct float2 { float x, y; };
struct float4 { float x, y, z, w; };

static struct { unsigned x; } threadIdx, blockIdx;
__align__(1024) char dynamic_bytes[256 << 10];

namespace emulator {

enum Stop { kInWarp, kAtBarrier, kAtEnd };
constexpr int kMostThreads = 1024, kStackBytes = 32 << 10;

static jmp_buf scheduler, fibers[kMostThreads];
static Stop stop;
static unsigned offered[32], shown[32];
static void (*run_thread)();

__attribute__((noinline)) static void pause(Stop where) {
  stop = where;
  if (!_setjmp(fibers[threadIdx.x])) _longjmp(scheduler, 1);
}
__attribute__((noinline)) static Stop resume(int thread) {
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) _longjmp(fibers[thread], 1);
  return stop;
}
__attribute__((noinline)) static void start(int thread, char* stack) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stack, 0, kStackBytes};
  makecontext(&context, [] { for (;;) pause(kAtEnd), run_thread(); }, 0);
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) setcontext(&context);
}

// A set of Stops, with more than one if the threads went different ways.
static unsigned run_warp(int first, int mirror) {
  unsigned stops;
  do {
    stops = 0;
    for (int thread = first; thread < first + 32; ++thread) stops |= 1 << resume(thread ^ mirror);
    memcpy(shown, offered, sizeof(shown));
  } while (stops == 1 << kInWarp);
  return stops;
}

// Whether every thread came to every barrier, and kept within its shared memory. `threads` is a power of two.
static bool run_grid(int blocks, int threads, int shared) {
  const auto stacks = std::make_unique_for_overwrite<char[]>(threads * kStackBytes);
  for (int thread = 0; thread < threads; ++thread) start(thread, &stacks[thread * kStackBytes]);
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    memset(dynamic_bytes, 0x7f, sizeof(dynamic_bytes));
    unsigned stops;
    do {
      stops = 0;
      for (int first = 0; first < threads; first += 32) stops |= run_warp(first, blockIdx.x % 2 * (threads - 1));
    } while (stops == 1 << kAtBarrier);
    const auto is_untouched = [](char byte) { return byte == 0x7f; };
    if (stops != 1 << kAtEnd || !std::all_of(dynamic_bytes + shared, std::end(dynamic_bytes), is_untouched)) return false;
  }
  return true;
}

// For kernels that take only integers and pointers.
template <class... Parameters>
static bool launch(void (*kernel)(Parameters...), const int64_t* arguments, int blocks, int threads, int shared) {
  static decltype(kernel) function;
  static const int64_t* given;
  function = kernel, given = arguments;
  run_thread = [] {
    []<size_t... i>(std::index_sequence<i...>) { function(Parameters(given[i])...); }(std::index_sequence_for<Parameters...>());
  };
  return run_grid(blocks, threads, shared);
}

// Every lane's value.
static const unsigned* exchange(auto value) {
  offered[threadIdx.x % 32] = std::bit_cast<unsigned>(value);
  pause(kInWarp);
  return shown;
}

}  // namespace emulator

inline void __syncthreads() { emulator::pause(emulator::kAtBarrier); }
inline void __syncwarp() { emulator::pause(emulator::kInWarp); }

template <class T> T __shfl_sync(unsigned, T value, int lane) { return std::bit_cast<T>(emulator::exchange(value)[lane & 31]); }
template <class T> T __shfl_xor_sync(unsigned all, T value, int bits) { return __shfl_sync(all, value, threadIdx.x ^ bits); }
template <class T> T __shfl_up_sync(unsigned all, T value, int distance) {
  return __shfl_sync(all, value, threadIdx.x - (threadIdx.x % 32 < distance ? 0 : distance));
}
template <class T> T __reduce_add_sync(unsigned, T value) {
  const unsigned* values = emulator::exchange(value);
  return std::accumulate(values, values + 32, 0u);
}
template <class T> T __reduce_max_sync(unsigned, T value) {
  const unsigned* values = emulator::exchange(value);
  return *std::max_element(values, values + 32, [](T a, T b) { return a < b; });
}
inline unsigned __ballot_sync(unsigned all, bool holds) { return __reduce_add_sync(all, unsigned(holds) << threadIdx.x % 32); }

inline int atomicAdd(int* to, int value) { return std::exchange(*to, *to + value); }
template <class A, class B> auto min(A a, B b) { return std::min<std::common_type_t<A, B>>(a, b); }
template <class A, class B> auto max(A a, B b) { return std::max<std::common_type_t<A, B>>(a, b); }
inline int __popc(unsigned bits) { return std::popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
inline int __float_as_int(float value) { return std::bit_cast<int>(value); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline float __int_as_float(int bits) { return std::bit_cast<float>(bits); }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fdividef(float a, float b) { return a / b; }
inline float __saturatef(float value) { return value > 0 ? std::min(value, 1.f) : 0; }
#define __log2f log2f
size_t __cvta_generic_to_shared(const void*);  // only PTX has a use for the result
