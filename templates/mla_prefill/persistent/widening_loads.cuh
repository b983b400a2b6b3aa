// Fills the buffers from e4m3 inputs, as fp16, from one warpgroup. It follows layout.cuh.
// Rows from before the sequence become zeros.

constexpr int kRowsAtOnce = kLoadingThreads / 4;  // four threads share 64 channels of a row
constexpr int kMostInFlight = 8;                  // vectors of one thread

// `channels(row, tile)` gives the address of that row's codes for that tile.
template <int kRows, int kTiles, class Channels>
__device__ inline void widen_rows(Tile<kRows> (&tiles)[kTiles], int first_row, Channels channels) {
  constexpr int kPasses = kRows / kRowsAtOnce, kTogether = kPasses % 2 || 2 * kTiles > kMostInFlight ? 1 : 2;
  const int own_row = threadIdx.x % kLoadingThreads / 4, quarter = threadIdx.x % 4;
#pragma unroll 1
  for (int row = own_row; row < kRows; row += kTogether * kRowsAtOnce) {
    uint4 codes[kTogether * kTiles];
#pragma unroll
    for (int i = 0; i < kTogether * kTiles; ++i) {
      const int own = row + i / kTiles * kRowsAtOnce;
      codes[i] = load_vector(channels(own, i % kTiles) + 16 * quarter, own >= first_row);
    }
#pragma unroll
    for (int i = 0; i < kTogether * kTiles; ++i) {
      const u32 to = tiles[i % kTiles].address(row + i / kTiles * kRowsAtOnce, 2 * quarter);
      store_shared(to, widen(codes[i].x, codes[i].y));
      store_shared(to ^ 16, widen(codes[i].z, codes[i].w));
    }
  }
  fence_async_proxy();
}

__device__ inline void load_queries(Tile<64> (&tiles)[kKeyTiles], Barrier& filled, const Call& call, const Maps&,
                                    const Job& job) {
  if (job.steps > 0) {
    widen_rows(tiles, job.first_row, [&](int row, int tile) {
      return call.q + (job.first_token + row) * call.q_token_stride + job.head * call.q_head_stride + 64 * tile;
    });
  }
  filled.arrive();
}

__device__ inline void load_keys(Tile<kTileKeys> (&tiles)[kKeyTiles], Barrier& filled, const Call& call, const Maps&,
                                 const Job& job, int first_key) {
  widen_rows(tiles, -first_key, [&](int row, int tile) {
    const int key = job.key_start + first_key + row;
    if (tile < kKeyTiles - 1) return call.k + key * call.k_token_stride + job.head * call.k_head_stride + 64 * tile;
    return call.k_rope + key * call.rope_token_stride + job.head * call.rope_head_stride + call.rope_offset;
  });
  filled.arrive();
}

__device__ inline void load_values(Tile<kTileKeys> (&tiles)[kValueTiles], Barrier& filled, const Call& call,
                                   const Maps&, const Job& job, int first_key) {
  widen_rows(tiles, -first_key, [&](int row, int tile) {
    return call.v + (job.key_start + first_key + row) * call.v_token_stride + job.head * call.v_head_stride + 64 * tile;
  });
  filled.arrive();
}
