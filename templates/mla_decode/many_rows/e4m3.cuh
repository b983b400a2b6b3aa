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
  announce_widened(shared, stage);
}
