// Enough of CUDA for a host compiler to run kernels that use warps, barriers and clusters, but no tensor core.
//
// Each thread is a fiber. A warp runs alone until it reaches a block's barrier, so a missing barrier gives a wrong
// result. Even blocks run their threads first to last, and odd ones last to first.
// A block of a cluster runs alone until it waits for a peer. Its shared memory must all be dynamic.
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <memory>
#include <numeric>
#include <span>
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
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct float2 { float x, y; };
struct float4 { float x, y, z, w; };

static struct { unsigned x; } threadIdx, blockIdx;
char (*own_shared)[];
#define dynamic_bytes (*own_shared)

namespace emulator {

enum Stop { kInWarp, kAtBarrier, kAtPeer, kAtEnd };
constexpr int kMostThreads = 1024, kMostBlocks = 16, kStackBytes = 32 << 10;

struct Block {
  alignas(1024) char shared[256 << 10];
  jmp_buf fibers[kMostThreads];
  unsigned stops[kMostThreads / 32];  // of each warp, and none if it may run
  bool has_ended;
};

static Block cluster[kMostBlocks], *block;
static int cluster_blocks, cluster_threads, arrivals;
static uint64_t events;  // that may end a wait
static bool is_broken;
static jmp_buf scheduler;
static Stop stop;
static unsigned offered[32], shown[32];
static void (*run_thread)();

__attribute__((noinline)) static void pause(Stop where) {
  stop = where;
  if (!_setjmp(block->fibers[threadIdx.x])) _longjmp(scheduler, 1);
}
__attribute__((noinline)) static Stop resume(int thread) {
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) _longjmp(block->fibers[thread], 1);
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

// Until all the block's warps have ended or wait for a peer. Gives the set of their Stops.
static unsigned run_block(Block& own, int threads) {
  for (;;) {
    const uint64_t events_before = events;
    unsigned stops = 0;
    for (int warp = 0; warp < threads / 32; ++warp) {
      const bool may_run = !own.stops[warp] || own.stops[warp] == 1 << kAtPeer;
      if (may_run) own.stops[warp] = run_warp(32 * warp, blockIdx.x % 2 * (threads - 1));
      if (!std::has_single_bit(own.stops[warp])) is_broken = true;
      stops |= own.stops[warp];
    }
    if (stops == 1 << kAtBarrier) std::fill_n(own.stops, threads / 32, 0), ++events;
    if (events == events_before || is_broken) return stops;
  }
}

// Clusters take turns at which end their blocks start from.
static void run_cluster(int index, int threads, int shared) {
  arrivals = 0, cluster_threads = cluster_blocks * threads;
  for (Block& own : std::span(cluster, cluster_blocks)) {
    memset(own.shared, 0x7f, sizeof(own.shared)), std::fill_n(own.stops, threads / 32, 0), own.has_ended = false;
  }
  for (int running = cluster_blocks; running && !is_broken;) {
    const uint64_t events_before = events;
    for (int turn = 0; turn < cluster_blocks; ++turn) {
      const int rank = turn ^ index % 2 * (cluster_blocks - 1);
      blockIdx.x = index * cluster_blocks + rank, block = &cluster[rank];
      own_shared = reinterpret_cast<char(*)[]>(block->shared);
      if (!block->has_ended && run_block(*block, threads) == 1 << kAtEnd) block->has_ended = true, --running, ++events;
    }
    if (events == events_before) is_broken = true;
  }
  const auto is_untouched = [](char byte) { return byte == 0x7f; };
  for (Block& own : std::span(cluster, cluster_blocks)) {
    if (!std::all_of(own.shared + shared, std::end(own.shared), is_untouched)) is_broken = true;
  }
}

// Whether the kernel kept the rules. `threads` and `blocks_each` are powers of two.
static bool run_grid(int blocks, int blocks_each, int threads, int shared) {
  const auto stacks = std::make_unique_for_overwrite<char[]>(blocks_each * threads * kStackBytes);
  cluster_blocks = blocks_each, is_broken = false;
  for (int i = 0; i < blocks_each * threads; ++i) {
    block = &cluster[i / threads];
    start(i % threads, &stacks[i * kStackBytes]);
  }
  for (int index = 0; index < blocks / blocks_each && !is_broken; ++index) run_cluster(index, threads, shared);
  return !is_broken;
}

// For kernels that take only integers and pointers.
template <class... Parameters>
static bool launch(void (*kernel)(Parameters...), const int64_t* arguments, int blocks, int blocks_each,
                   int threads, int shared) {
  static decltype(kernel) function;
  static const int64_t* given;
  function = kernel, given = arguments;
  run_thread = [] {
    []<size_t... i>(std::index_sequence<i...>) { function(Parameters(given[i])...); }(std::index_sequence_for<Parameters...>());
  };
  return run_grid(blocks, blocks_each, threads, shared);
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
template <class T> T __reduce_min_sync(unsigned all, T value) { return ~__reduce_max_sync(all, T(~value)); }
inline unsigned __ballot_sync(unsigned all, bool holds) { return __reduce_add_sync(all, unsigned(holds) << threadIdx.x % 32); }

inline int atomicAdd(int* to, int value) { return std::exchange(*to, *to + value); }
inline unsigned atomicOr(unsigned* to, unsigned bits) { return std::exchange(*to, *to | bits); }
template <class A, class B> auto min(A a, B b) { return std::min<std::common_type_t<A, B>>(a, b); }
template <class A, class B> auto max(A a, B b) { return std::max<std::common_type_t<A, B>>(a, b); }
inline int __popc(unsigned bits) { return std::popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int __clz(unsigned bits) { return std::countl_zero(bits); }
inline unsigned __funnelshift_l(unsigned low, unsigned high, int by) {
  return (uint64_t(high) << 32 | low) << by >> 32;
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choices) {
  unsigned word = 0;
  for (int i = 0; i < 4; ++i) word |= ((uint64_t(high) << 32 | low) >> 8 * (choices >> 4 * i & 7) & 255) << 8 * i;
  return word;
}
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
inline int __float_as_int(float value) { return std::bit_cast<int>(value); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline float __int_as_float(int bits) { return std::bit_cast<float>(bits); }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdividef(float a, float b) { return a / b; }
inline float __saturatef(float value) { return value > 0 ? std::min(value, 1.f) : 0; }
#define __log2f log2f
size_t __cvta_generic_to_shared(const void*);  // only PTX has a use for the result
