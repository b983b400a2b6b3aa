// Fills the buffers from 16-bit inputs, from one warp. It follows layout.cuh.
// Queries and keys from before the sequence come as they are: the first are never stored, and the others are masked.
// Values from there come as zeros, because a weight of zero would not keep a NaN out.

__device__ inline void load_queries(Tile<64> (&tiles)[kKeyTiles], Barrier& filled, const Call&, const Maps& maps,
                                    const Job& job) {
  if (threadIdx.x != kMathThreads) return;  // the one that wrote `job`
  if (job.steps <= 0) return filled.arrive();
  filled.arrive_expecting(sizeof(tiles));
#pragma unroll
  for (int tile = 0; tile < kKeyTiles; ++tile) {
    tma_load(&tiles[tile], maps.q, job.first_token, job.head, 64 * tile, filled, l2_policy<true>());
  }
}

__device__ inline void load_keys(Tile<kTileKeys> (&tiles)[kKeyTiles], Barrier& filled, const Call& call,
                                 const Maps& maps, const Job& job, int first_key) {
  if (elect_one()) {
    const int row = job.key_start + first_key, rope_head = call.rope_head_stride ? job.head : 0;
    filled.arrive_expecting(sizeof(tiles));
#pragma unroll
    for (int tile = 0; tile < kKeyTiles - 1; ++tile) {
      tma_load(&tiles[tile], maps.k, int3{row, job.head, 64 * tile}, filled);
    }
    tma_load(&tiles[kKeyTiles - 1], maps.rope, int3{row, rope_head, call.rope_offset}, filled);
  }
  __syncwarp();
}

__device__ inline void load_values(Tile<kTileKeys> (&tiles)[kValueTiles], Barrier& filled, const Call&,
                                   const Maps& maps, const Job& job, int first_key) {
  if (elect_one()) {
    filled.arrive_expecting(sizeof(tiles));
#pragma unroll
    for (int tile = 0; tile < kValueTiles; ++tile) {
      tma_load(&tiles[tile], maps.v, int4{job.key_start, first_key, job.head, 64 * tile}, filled);
    }
  }
  __syncwarp();
}
