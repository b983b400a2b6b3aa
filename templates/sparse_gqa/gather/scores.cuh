// A warp's scores in gather.cu.j2. It follows layout.cuh.
#pragma once

// Calls multiply(n, depth, left, right) for each 32 bytes of the warp's first (n = 0) and second 8 keys.
template <class Multiply>
__device__ inline void for_each_depth(const CacheRows& keys, Multiply multiply) {
#pragma unroll
  for (int i = 0; i < kDepths; ++i) {
    const uint4 m = load_matrices(keys.address(threadIdx.x / 32 * 16 + threadIdx.x % 16, 2 * i + lane_index() / 16));
    multiply(0, i, m.x, m.z), multiply(1, i, m.y, m.w);
  }
}

// The heads' scores for the warp's 16 keys, as two fragments.
__device__ inline void score(const CacheRows& keys, const uint4 (&q)[kQuerySets][kDepths], float4 (&s)[2]) {
  if constexpr (kCodes) {
    int4 sums[2][kDigits] = {};
    for_each_depth(keys, [&](int n, int i, u32 left, u32 right) {
      for (int d = 0; d < kQuerySets - 1; ++d) mma_bytes<false>(sums[n][d], q[d][i], left, right);
      mma_bytes<true>(sums[n][kDigits - 1], q[kQuerySets - 1][i], left, right);
    });
    const auto joined = [](int low, int middle, int high) { return fmaf(high, 65536.f, 256 * middle + low); };
    for (int n = 0; n < 2; ++n) {
      const auto [a, b, c] = sums[n];
      s[n] = {joined(a.x, b.x, c.x), joined(a.y, b.y, c.y), joined(a.z, b.z, c.z), joined(a.w, b.w, c.w)};
    }
  } else {
    float4 sums[2][2] = {};  // two shorter chains of products for each fragment
    for_each_depth(keys, [&](int n, int i, u32 left, u32 right) { mma<kMath>(sums[n][i % 2], q[0][i], left, right); });
    for (int n = 0; n < 2; ++n) {
      const auto [a, b] = sums[n];
      s[n] = {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
    }
  }
}

// Scores this thread's upper or lower head again in float32, and far more slowly. Beside a huge product, digits
// would lose the small ones, which decide wherever the huge one meets codes of 0.
__device__ inline void score_slowly(const Call& call, Row row, const CacheRows& keys, int half, float4 (&s)[2]) {
  float sums[4] = {};
#pragma unroll 1
  for (int first = 0; first < kWidth; first += 2) {
    const float2 pair = unpack<kDtype>(load_now(reinterpret_cast<const int*>(call.query(row) + first)));
    const float2 scales = *reinterpret_cast<const float2*>(call.key_scales(row.pair.kv_head) + first);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 key = threadIdx.x / 32 * 16 + i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
      const signed char* codes = keys.bytes(key, first / 16) + first % 16;
      sums[i] += pair.x * scales.x * codes[0] + pair.y * scales.y * codes[1];
    }
  }
  for (int n = 0; n < 2; ++n) (half ? s[n].z : s[n].x) = sums[2 * n], (half ? s[n].w : s[n].y) = sums[2 * n + 1];
}

__device__ inline void mask_padding(u32 marks, float4 (&s)[2]) {
#pragma unroll
  for (int n = 0; n < 2; ++n) {
    const u32 own = marks >> (8 * n + threadIdx.x % 4 * 2);
    if (!(own & 1)) s[n].x = s[n].z = kMinusInfinity;
    if (!(own & 2)) s[n].y = s[n].w = kMinusInfinity;
  }
}
