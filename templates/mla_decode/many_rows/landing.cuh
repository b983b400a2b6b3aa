// Where the value warps of many_rows put what they load. It follows that template's constants and Shared.
#pragma once

// A step of e4m3 is widened in place. Each 128 channels land in the second of the two tiles that they will fill.
constexpr int kNarrowTiles = cdiv(kTiles, 2);
enum : u32 { kTileBytes = sizeof(Tile<kKeys>) };
__device__ constexpr int narrow_tile(int i) { return i < kNarrowTiles - 1 ? 2 * i + 1 : kTiles - 1; }

// In a copy by cp.async, eight lanes share a row, and each thread has a part in two rows.
__device__ inline int copied_row(int j) { return held(threadIdx.x) / 8 - 16 + 32 * j; }

// From a whole warp, for what it has stored.
__device__ inline void announce_filled(Shared& shared, int stage) {
  __syncwarp();
  if (lane_index() < kParts) shared.filled[stage][lane_index()].arrive();
  __syncwarp();  // lets the compiler keep the loop's state in uniform registers
}

// Starts the copy of a job's Q into a seam, from all the value warps. Rows past the end repeat the last one.
__device__ inline void copy_queries(Step& seam, const Schedule& schedule, int job, int sequence) {
  const Call& call = schedule.call;
#pragma unroll 1
  for (int j = 0; j < 2; ++j) {
    const int source = min(schedule.first_row(job) + copied_row(j), call.rows - 1);
    copy_row(seam, copied_row(j), call.latent_row(sequence, source), call.rope_row(sequence, source), true);
  }
}
