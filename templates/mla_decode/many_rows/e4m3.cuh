// Rows of 576 e4m3 codes in many_rows. It follows landing.cuh.
#pragma once

// From 8 neighbouring lanes.
__device__ inline void copy_narrow(Step& step, int row, const uint4* from, bool inside) {
  const u32 lane = held(threadIdx.x) % 8, to = step[0].address(row, lane);
#pragma unroll
  for (int i = 0; i < kNarrowTiles; ++i) {
    const int vector = 8 * i + lane;
    if (vector < 4 * kTiles) gather_async(to + narrow_tile(i) * kTileBytes, from + vector, inside);
  }
}

// Of a warp's eight rows. Four lanes share one, and the next four take row ^ 5, which the swizzle puts on other banks.
__device__ inline u32 widened_row(u32 thread) { return (thread / 32 - 4) * 8 + (thread / 8 % 4 ^ thread / 4 % 2 * 5); }

__device__ inline void widen_step(Shared& shared, int stage) {
  const u32 thread = held(threadIdx.x), row = widened_row(thread), quarter = thread % 4;
  const u32 from = shared.ring[stage][0].address(row, quarter), to = shared.ring[stage][0].address(row, 2 * quarter);
  uint4 bytes = load_shared(from + kTileBytes);
#pragma unroll
  for (int t = 0; t < kTiles; ++t) {
    const uint4 own = bytes;
    if (t + 1 < kTiles) bytes = load_shared((from ^ (t + 1) % 2 * 64) + narrow_tile((t + 1) / 2) * kTileBytes);
    __syncwarp();
    store_shared(to + t * kTileBytes, widen(own.x, own.y));
    store_shared((to ^ 16) + t * kTileBytes, widen(own.z, own.w));
  }
  fence_async_proxy();
  announce_filled(shared, stage);
}

// Widens a step while the product of an earlier one runs.
struct Widener {
  u32 narrow = 0, landings = 0;  // a bit for each stage: whether it still holds e4m3, and the parity of `landed`

  __device__ void beside_product(Shared& shared) {
    if (kFp8 && narrow) widen_first(shared);
  }
  __device__ void at_seam(Shared& shared) {
    while (kFp8 && narrow) widen_first(shared);
  }
  __device__ void after_refill(Shared&, Position at, bool is_step) { narrow |= is_step << at.stage; }

 private:
  __device__ void widen_first(Shared& shared) {
    const int stage = __ffs(narrow) - 1;
    shared.landed[stage].wait(landings >> stage & 1);
    narrow ^= 1 << stage, landings ^= 1 << stage;
    widen_step(shared, stage);
  }
};
