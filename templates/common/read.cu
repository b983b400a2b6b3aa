// Reads a buffer and does nothing else: the floor of a memory-bound kernel.
//
// Algorithm  Each thread loads kVectors 16-byte vectors at once. Their bits decide a store that never happens, because
//            `never` is null, so the compiler must keep the loads.
#include "common/copy.cuh"

constexpr int kThreads = 256;
constexpr int kVectors = 4;

extern "C" __global__ void __launch_bounds__(kThreads) read(const uint4* buffer, i64 vectors, u32* never) {
  u32 bits = 0;
  uint4 loaded[kVectors];
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    const i64 index = (i64(blockIdx.x) * kVectors + i) * kThreads + threadIdx.x;
    loaded[i] = load_vector(buffer + index, index < vectors);
  }
#pragma unroll
  for (const uint4& v : loaded) bits ^= v.x ^ v.y ^ v.z ^ v.w;
  if (bits == 1 && never) *never = bits;
}
