// How a step of widening gets into the ring, and from there to both products. It follows that template's Shared.
#pragma once

using Output = float[kOwnTiles][kRows / 2];

// A key's four rotary vectors are swizzled among themselves.
__device__ inline u32 rotary_address(Step& step, u32 key, u32 vector) {
  return shared_address(step.rotary) + 64 * key + 16 * (vector ^ key / 2 % 4);
}

// This lane's bytes of the step's key `first_key` + 16 * j. `from` points at the first of them.
__device__ inline void copy_key(Step& to, int, int first_key, int j, const char* from, bool inside) {
  const u32 vector = threadIdx.x % 8, row = to.latent[0].address(first_key, vector) + j * 16 * 128;
#pragma unroll
  for (int t = 0; t < kValueTiles / 2; ++t) {
    gather_async<true>(row + t * sizeof(to.latent[0]), from + 128 * t, inside);
  }
  if (vector < 4) {
    gather_async<true>(rotary_address(to, first_key, vector) + j * sizeof(to.rotary[0]), from + 512, inside);
  }
}

// From one warp, before it waits. A worker looks up its pages only once it has the lengths, and then finds them in L2.
__device__ inline void prefetch_table(const Call& call) {
  const u32 entry = 32 * (lane_index() % 8);
#pragma unroll 1
  for (int sequence = blockIdx.x + lane_index() / 8 * gridDim.x; sequence < call.batch; sequence += 4 * gridDim.x) {
    if (u64(entry) * call.page_size < call.kv_len) prefetch_line(call.table + sequence * call.table_stride + entry);
  }
}

constexpr int kBatch = kOwnTiles;

// Runs kCount products in batches. `fetch(first, bytes)` reads two words of codes for each of a batch, `operand` widens
// them, and `multiply(i, a)` starts one. While a batch runs, the next is widened and the one after that is fetched.
template <int kCount, class Fetch, class Operand, class Multiply>
__device__ inline void widen_and_multiply(Fetch fetch, Operand operand, Multiply multiply) {
  u32 bytes[2 * kBatch];
  fetch(0, bytes);
#pragma unroll
  for (int first = 0; first < kCount; first += kBatch) {
    uint4 a[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) a[i] = operand(bytes, i);
    if (first + kBatch < kCount) fetch(first + kBatch, bytes);
#pragma unroll
    for (uint4& v : a) asm volatile("" : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w));
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kBatch; ++i) multiply(first + i, a[i]);
    wgmma_commit();
    if (first + kBatch < kCount) wgmma_wait<1>();
  }
  wgmma_wait<0>();
}

// A warp has 16 keys.
__device__ inline void score(Shared& shared, Position at, float (&s)[kRows / 2]) {
  Step& step = shared.ring[at.stage];
  const u32 thread = held(threadIdx.x), key = thread / 32 % 4 * 16 + thread % 16, half = thread / 16 % 2;
  const u32 latent = step.latent[0].address(key, half), rotary = rotary_address(step, key, half);
  const u64 queries = describe(shared.q[0], 0, 0);
  shared.filled[at.stage][0].wait(at.parity);
  widen_and_multiply<4 * kTiles>(
      [&](int first, u32* bytes) {
#pragma unroll
        for (int k = first; k < first + kBatch; k += 2) {
          const u32 row = k < 32 ? (latent ^ k % 8 * 16) + k / 8 * sizeof(step.latent[0]) : rotary ^ k % 4 * 16;
          const uint4 codes = load_matrices(row);
          u32* own = bytes + 2 * (k - first);
          own[0] = codes.x, own[1] = codes.y, own[2] = codes.z, own[3] = codes.w;
        }
      },
      [](const u32* bytes, int i) {
        const uint4 pairs = widen(bytes[2 * i], bytes[2 * i + 1]);
        return uint4{pairs.x, pairs.z, pairs.y, pairs.w};
      },
      [&](int k, uint4 a) { wgmma(s, a, advance(queries, k / 4 * sizeof(shared.q[0]) + k % 4 * 32), k > 0); });
  pin(s);
}

// The descriptor of a Strip whose second half lies `gap` bytes after its first.
__device__ inline u64 describe_halves(u32 address, u32 gap) {
  return u64(128 / 16) << 32 | gap / 16 << 16 | address / 16;
}

// A thread reads the same 8 channels of four keys at a time. Each two are its upper and lower row of one tile.
__device__ inline void add_values(Shared& shared, int stage, int scorer, Output& o) {
  Step& step = shared.ring[stage];
  const u32 thread = held(threadIdx.x);
  const u32 even = step.latent[thread / 64].address(thread % 4 * 2, thread / 8 % 8) + thread / 4 % 2 * 8;
  const u32 odd = even ^ swizzled(1, 0), earlier = shared_address(step.rotary);
  const u64 weights = describe_halves(earlier, shared_address(shared.later_weights[scorer]) - earlier);
  for (auto& tile : o) pin(tile);
  widen_and_multiply<kKeySlices * kOwnTiles>(
      [&](int first, u32* bytes) {
#pragma unroll
        for (int key = 0; key < 4; ++key) {
          const uint2 codes = load_shared_pair((key % 2 ? odd : even) + (first / kOwnTiles * 16 + key / 2 * 8) * 128);
          bytes[key] = codes.x, bytes[4 + key] = codes.y;
        }
      },
      [](const u32* bytes, int t) {
        const u32 *keys = bytes + t / 2 * 4, channels = t % 2 ? 0x7362 : 0x5140;
        return widen(permute(keys[0], keys[1], channels), permute(keys[2], keys[3], channels));
      },
      [&](int i, uint4 a) { wgmma(o[i % kOwnTiles], a, advance(weights, i / kOwnTiles * sizeof(step.rotary[0]))); });
  for (auto& tile : o) pin(tile);
}
