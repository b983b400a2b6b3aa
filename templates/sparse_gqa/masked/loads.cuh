// The shared memory of `multiply`, and the warpgroup that fills it. It follows queries.cuh.
#pragma once
#include "common/wgmma.cuh"

constexpr int kTileRows = 128, kStepKeys = 64, kRingLoaders = 64;

// Of keys, or of values. Step i lies in stage i % 2.
struct Ring {
  Barrier filled[2], drained[2];
};

struct TileShared {
  Tile<kTileRows> q[kTiles];
  Tile<kStepKeys> steps[2][2][kTiles];  // for each ring and stage
  Size sizes[kTileRows];
  Ring rings[2];
  u32 span;
};

// Where a loading thread's parts of the keys or the values lie. Its lanes take 64 channels of a key at a time.
struct Source {
  static constexpr int kLanes = 4 * kCacheBytes, kAtOnce = kRingLoaders / kLanes, kTurns = kStepKeys / kAtOnce;

  const char* cache;
  u32 stride, span;

  static __device__ u32 vector() { return threadIdx.x % kLanes; }
  static __device__ u32 first_key() { return threadIdx.x % kRingLoaders / kLanes; }

  // Calls visit(turn, tile, from, inside) for each 16 bytes.
  template <class Visit>
  __device__ void for_each_vector(u32 step, Visit visit) const {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const u32 position = step * kStepKeys + first_key() + turn * kAtOnce;
      const char* row = cache + 16 * vector() + u64(position < span ? position : 0) * stride;
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) visit(turn, tile, row + 64 * kCacheBytes * tile, position < span);
    }
  }
};

// From kRingLoaders threads. Positions from the span on become zeros.
__device__ inline void fill_ring(Tile<kStepKeys> (&stages)[2][kTiles], Ring& ring, Source source) {
  const auto offset = [](int turn, int tile) { return u32(128 * (Source::kAtOnce * turn + kStepKeys * tile)); };
#pragma unroll 1
  for (u32 step = 0; step * kStepKeys < source.span; ++step) {
    const u32 to = stages[step % 2][0].address(Source::first_key(), Source::vector() * 2 / kCacheBytes);
    if constexpr (kCodes) {
      uint4 codes[Source::kTurns][kTiles];
      source.for_each_vector(step, [&](int turn, int tile, const char* from, bool inside) {
        codes[turn][tile] = load_vector(from, inside);
      });
      ring.drained[step % 2].wait(step / 2 % 2 ^ 1);
      source.for_each_vector(step, [&](int turn, int tile, const char*, bool) {
        const auto [a, b, c, d] = codes[turn][tile];
        store_shared(to + offset(turn, tile), {even_codes(a), even_codes(b), even_codes(c), even_codes(d)});
        store_shared((to ^ 16) + offset(turn, tile), {odd_codes(a), odd_codes(b), odd_codes(c), odd_codes(d)});
      });
    } else {
      ring.drained[step % 2].wait(step / 2 % 2 ^ 1);
      source.for_each_vector(step, [&](int turn, int tile, const char* from, bool inside) {
        gather_async(to + offset(turn, tile), from, inside);
      });
      commit_copies();
      wait_for_copies<0>();
    }
    fence_async_proxy();
    ring.filled[step % 2].arrive();
  }
}
