// How many_rows widens a step of e4m3 in place. It follows that template's constants and Shared.
#pragma once

// Where the step lands: each 128 channels in the second of the two tiles that they will fill.
constexpr int kNarrowTiles = cdiv(kTiles, 2);
enum : u32 { kTileBytes = sizeof(Tile<kKeys>) };
__device__ constexpr int narrow_tile(int i) { return i < kNarrowTiles - 1 ? 2 * i + 1 : kTiles - 1; }

// Four lanes share a row. The next four take row ^ 5, which the swizzle puts on other banks.
__device__ inline u32 widened_row(u32 thread) { return (thread / 32 - 4) * 8 + (thread / 8 % 4 ^ thread / 4 % 2 * 5); }

__device__ inline void announce_widened(Shared& shared, int stage) {
  fence_async_proxy();
  __syncwarp();
  if (lane_index() < kParts) shared.filled[stage][lane_index()].arrive();
  __syncwarp();  // lets the compiler keep the loop's state in uniform registers
}
