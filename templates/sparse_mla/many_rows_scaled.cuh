// Rows of 656 bytes in many_rows. It follows landing.cuh. The rotary channels land where they belong.
#pragma once

constexpr int kScaleTile = kValueTiles - 2;  // the last that is free until the widening reaches it

// From 8 neighbouring lanes.
__device__ inline void copy_narrow(Step& step, int row, const uint4* from, bool inside) {
  const u32 lane = held(threadIdx.x) % 8, to = step[0].address(row, lane);
#pragma unroll
  for (int g = 0; g < kGroups; ++g) gather_async(to + narrow_tile(g) * kTileBytes, from + 8 * g + lane, inside);
  gather_async(to + kValueTiles * kTileBytes, from + kRopeVector + lane, inside);
  if (lane == 0) gather_async(to + kScaleTile * kTileBytes, from + kScaleVector, inside);
}

__device__ inline void widen_step(Shared& shared, int stage) {
  const u32 thread = held(threadIdx.x), row = widened_row(thread), quarter = thread % 4;
  Step& step = shared.ring[stage];
  const u32 from = step[0].address(row, quarter), to = step[0].address(row, 2 * quarter);
  const volatile float* scales = reinterpret_cast<float*>(&step[kScaleTile].at(row, 0));
  float scale;
#pragma unroll
  for (int t = 0; t < kValueTiles; ++t) {
    const uint4 codes = load_shared((from ^ t % 2 * 64) + narrow_tile(t / 2) * kTileBytes);
    if (t % 2 == 0) scale = scales[t / 2];
    __syncwarp();
    store_shared(to + t * kTileBytes, scaled(codes.x, codes.y, scale));
    store_shared((to ^ 16) + t * kTileBytes, scaled(codes.z, codes.w, scale));
  }
  for (int half = 0; kDtype == Dtype::fp16 && half < 2; ++half) {
    const u32 rope = (to ^ 16 * half) + kValueTiles * kTileBytes;
    store_shared(rope, from_bf16(load_shared(rope)));
  }
  announce_widened(shared, stage);
}
