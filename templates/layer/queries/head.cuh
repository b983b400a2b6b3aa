// The second half of layer/queries: from the gathered head to attention's query. It follows that template's Shared.
#pragma once

// From one warp: 16 latent channels of this head's W_UK.
__device__ inline void copy_absorber(Shared& shared, const Call& call, int head, int latent_tile, int warp) {
  const int half = lane_index() % 2;
  const Element* from = call.w_uk + head * call.w_uk_stride + 16 * latent_tile + 8 * half;
#pragma unroll
  for (int first = 0; first < kNope; first += 16) {
    const int channel = first + lane_index() / 2;
    copy_async(shared_address(&shared.absorbers[warp][half][channel]), from + channel * kLatent, true, true);
  }
}

__device__ inline void absorb(Shared& shared, const Call& call, const Place (&places)[kTokenTiles], int head,
                              int latent_tile, int warp) {
  const int lane = lane_index();
  const u32 rows = shared_address(&shared.absorbers[warp][lane / 8 % 2][lane / 16 * 8 + lane % 8]);
  float4 chains[kTokenTiles][2] = {};
#pragma unroll
  for (int step = 0; step < kNope / 16; ++step) {
    const uint4 absorber = load_matrices_transposed(rows + 16 * step * sizeof(uint4));
#pragma unroll
    for (int t = 0; t < kTokenTiles; ++t) {
      mma<kDtype>(chains[t][step % 2], absorber, shared.head[t][2 * step][lane], shared.head[t][2 * step + 1][lane]);
    }
  }
#pragma unroll
  for (int t = 0; t < kTokenTiles; ++t) {
    const uint2 words = by_token<kDtype>(chains[t][0] + chains[t][1]);
    u32* to = call.query_words(places[t].row, head) + 8 * latent_tile + lane % 4;
    if (places[t].row >= 0) to[0] = words.x, to[4] = words.y;
  }
}

// Four warps take part. Each has one matrix of the first 32 rotary channels, and the same one of the others.
__device__ inline void turn_queries(Shared& shared, const Call& call, const Place (&places)[kTokenTiles], int head,
                                    int matrix) {
  if (matrix >= kPairs / 8) return;
  const int lane = lane_index(), word = 4 * matrix + lane % 4;
  const int2 pairs = call.interleaved ? int2{word, word + kPairs / 2} : int2{2 * word, 2 * word + 1};
#pragma unroll
  for (int t = 0; t < kTokenTiles; ++t) {
    float2 low = unpack<kDtype>(shared.head[t][kNope / 8 + matrix][lane]);
    float2 high = unpack<kDtype>(shared.head[t][(kNope + kPairs) / 8 + matrix][lane]);
    const auto regroup = [&] {
      const float between = low.y;
      if (!call.interleaved) low.y = high.x, high.x = between;
    };
    regroup();
    low = call.turn(low, places[t].position, shared.frequencies[pairs.x], shared.frequencies[kPairs + pairs.x]);
    high = call.turn(high, places[t].position, shared.frequencies[pairs.y], shared.frequencies[kPairs + pairs.y]);
    regroup();
    u32* to = call.query_words(places[t].row, head) + kLatent / 2 + word;
    if (places[t].row >= 0) to[0] = pack<kDtype>(low.x, low.y), to[kPairs / 2] = pack<kDtype>(high.x, high.y);
  }
}
