// A job of gather.cu.j2, and its shared memory. It follows queries.cuh.
#pragma once

constexpr int kThreads = 32 * kWarps, kKeys = 16 * kWarps, kHeads = 16;
constexpr int kWarpSlices = kSlices / kWarps, kQuads = kWidth / 4;
constexpr int kQuerySets = kCodes ? kDigits : 1, kDepths = kRowVectors / 2;  // one mma takes 32 bytes of a key
constexpr int kParts = cdiv(kHeads, kSplits) * kSplits;
static_assert(kWarpSlices >= 1 && kWarps % 4 == 0, "a warp sums 16 channels at least");

__device__ inline int block_rank() { return blockIdx.x % kSplits; }

// Neighbouring jobs share a cache, and so its lines in L2.
struct Job {
  Row first;
  int heads;

  __device__ Job(const Call& call, u32 index) {
    const auto [rest, tile] = divide(index, call.head_tiles, call.per_tile);
    const auto [pair, token] = divide(rest, call.q_len, call.per_token);
    first = {call.pair(pair), token, kHeads * tile};
    heads = min(call.group - first.member, kHeads);
  }
  __device__ Row row(int head) const { return {first.pair, first.token, first.member + head}; }
};

// A step's keys or values as the cache has them, swizzled so that ldmatrix finds 8 rows on different banks.
struct alignas(1024) CacheRows {
  uint4 vectors[kKeys][kRowVectors];

  static __device__ u32 offset(u32 key, u32 vector) {
    const u32 swizzle = kRowVectors < 8 ? key / 2 % 4 : key % 8;
    return 16 * (kRowVectors * key + (vector % 8 ^ swizzle)) + vector / 8 * 128;
  }
  __device__ u32 address(u32 key, u32 vector) const { return shared_address(this) + offset(key, vector); }
  __device__ const signed char* bytes(u32 key, u32 vector) const {
    return reinterpret_cast<const signed char*>(this) + offset(key, vector);
  }
};

struct Stage {
  CacheRows keys, values;
};

struct Shared {
  Stage ring[kStages];
  uint4 weights[kWarps][32];  // as fragments
  alignas(16) float tops[kHeads][kWarps], sums[kHeads][kWarps];
  Size sizes[kHeads];
  uint4 tallies[kParts];  // as `parts`: the top and the sum
  Barrier received;
  float4 inbox[kSplits > 1 ? kParts * kQuads : 1];

  // In the stage that is filled last.
  __device__ auto* queries() { return reinterpret_cast<Queries<kHeads, kThreads>::Tiles*>(&ring[kStages - 1]); }
  // For each head that this block merges, every split's quads. A block with no peers has its ring to spare by then.
  __device__ float4* parts() { return kSplits > 1 ? inbox : reinterpret_cast<float4*>(ring); }
};
