// Brings a row of Q into shared memory, and prepares it there for an e4m3 cache.
//
// Hopper widens e4m3 only to fp16, so the products run in fp16. A bf16 row is first multiplied by the power of two that
// takes its largest value to 2^14. All that is within 2^-31 of that value then converts exactly.
#pragma once

constexpr u32 kLeastExponent = 100;  // a row of tiny values keeps a factor whose inverse cannot underflow a scale

// From 8 neighbouring lanes. Gives what the row's scores must be multiplied by. With kInterleave, the even pairs of
// each 16 channels come before the odd ones, as they do in K when ldmatrix has read it as bytes.
template <bool kInterleave>
__device__ inline float prepare_query(Tile<kRows> (&q)[kTiles], int row) {
  if constexpr (kDtype == Dtype::fp16 && !kInterleave) return 1.f;
  constexpr int kTurns = cdiv(kTiles, 2);
  const int first_tile = threadIdx.x / 4 % 2, vector = threadIdx.x % 4 * 2;
  alignas(16) u32 pairs[kTurns][8];
  u32 largest = kLeastExponent << 7;
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    uint4* halves = reinterpret_cast<uint4*>(pairs[turn]);
    for (int half = 0; half < 2; ++half)
      halves[half] = q[min(2 * turn + first_tile, kTiles - 1)].at(row, vector + half);
#pragma unroll
    for (u32 pair : pairs[turn]) largest = __vmaxu2(largest, pair & 0x7fff7fff);
  }
  const float top = max_of_lanes<1, 8>(__uint_as_float(max(largest << 16, largest) & 0x7f800000));
  // A row that is not finite gets a factor that is, or it would spoil the -inf of a row that sees no key.
  const float inverse = kDtype == Dtype::bf16 ? fminf(top, 0x1p127f) * 0x1p-14f : 1.f;
  const float factor = __uint_as_float(0x7f000000 - __float_as_uint(inverse));
  __syncwarp();
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const auto half_pair = [&](int half, int i) {
      const u32 pair = pairs[turn][kInterleave ? 2 * i + half : 4 * half + i];
      const float2 values = unpack<Dtype::bf16>(pair);
      return kDtype == Dtype::bf16 ? pack<Dtype::fp16>(values.x * factor, values.y * factor) : pair;
    };
    if (const int tile = 2 * turn + first_tile; tile < kTiles) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        q[tile].at(row, vector + h) = {half_pair(h, 0), half_pair(h, 1), half_pair(h, 2), half_pair(h, 3)};
      }
    }
  }
  return inverse;
}

// From 8 neighbouring lanes: a row of Q or of a 16-bit cache. It becomes zeros, and nothing is read, unless `inside`.
template <bool kLeavesFirst = false, int kTileRows>
__device__ inline void copy_row(Tile<kTileRows> (&to)[kTiles], int row, const uint4* latent, const uint4* rope,
                                bool inside) {
  const int vector = held(threadIdx.x) % 8;
#pragma unroll
  for (int t = 0; t < kTiles; ++t) {
    const uint4* from = (t < kValueTiles ? latent + 8 * t : rope) + vector;
    gather_async<kLeavesFirst>(to[0].address(row, vector) + t * sizeof(to[0]), from, inside);
  }
}
