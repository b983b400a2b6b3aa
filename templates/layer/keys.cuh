// A warp for each of attention's rows checks the caller's promises, caches the row's key, and says where its token is.
// It follows layer/call.cuh.
#pragma once

// Two channels as the cache holds them, in 32 or 16 bits.
__device__ inline u32 cached(float2 values, float scale) {
  const u32 pair = pack<kDtype>(values.x, values.y);
  if constexpr (kCacheBytes == 2) return pair;
  const float2 rounded = unpack<kDtype>(pair);
  unsigned short codes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;"
      : "=h"(codes) : "f"(__fdiv_rn(rounded.x, scale)), "f"(__fdiv_rn(rounded.y, scale)));
  return codes;
}

__device__ inline void store_channel(char* row, int channel, u32 bits) {
  if constexpr (kCacheBytes == 2) reinterpret_cast<Element*>(row)[channel] = bits;
  else row[channel] = bits;
}

struct Nowhere {
  template <class Halves>
  __device__ void operator()(const Halves&, u32) const {}
};

// One token's key, in a warp. A lane has 8 latent channels of each half, and one rotary pair.
struct Key {
  Words<4> halves[2];
  Element rotary[2];
  float2 weights[8];
  int coarse, fine;
  float scale;

  static __device__ int rotary_channel(const Call& call, int second) {
    return kLatent + (call.interleaved ? 2 * lane_index() + second : lane_index() + kPairs * second);
  }

  __device__ Key(const Call& call, int token) {
    const int lane = lane_index();
    const Element* key = call.key + token * call.key_stride;
    for (int half = 0; half < 2; ++half) {
      halves[half].load(reinterpret_cast<const char*>(key + 256 * half + 8 * lane));
      rotary[half] = key[rotary_channel(call, half)];
    }
    coarse = call.frequencies[lane], fine = call.frequencies[kPairs + lane];
    scale = call.kv_scale ? *call.kv_scale * call.kv_factor : call.kv_factor;
    const float2* norm = reinterpret_cast<const float2*>(call.kv_norm) + 4 * lane;
#pragma unroll
    for (int i = 0; i < 8; ++i) weights[i] = norm[i / 4 * 128 + i % 4];
  }

  // Gives the inverse of their RMS.
  __device__ float unpack_latent(const Call& call, float2 (&values)[8]) const {
    float squares = 0.f;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      values[i] = unpack<kDtype>(halves[i / 4].at[i % 4]);
      squares += values[i].x * values[i].x + values[i].y * values[i].y;
    }
    return rsqrtf(sum_of_lanes<1, 32>(squares) / kLatent + call.eps);
  }

  __device__ float2 normed(float2 pair, float factor, int i) const {
    return {pair.x * factor * weights[i].x, pair.y * factor * weights[i].y};
  }

  __device__ float2 turned_pair(const Call& call, int position) const {
    return call.turn(unpack<kDtype>(rotary[0] | u32(rotary[1]) << 16), position, coarse, fine);
  }

  // `also(halves, pair)` gets what this lane has stored.
  template <class Also = Nowhere>
  __device__ void store(const Call& call, u32 page, int position, Also also = {}) const {
    float2 values[8];
    const float factor = unpack_latent(call, values);
    char* row = call.cache_row(page, position);
    Words<2 * kCacheBytes> stored[2] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const u32 bits = cached(normed(values[i], factor, i), scale);
      stored[i / 4].at[i % 4 * kCacheBytes / 2] |= bits << i * 16 * kCacheBytes % 32;
    }
    const u32 turned = cached(turned_pair(call, position), scale);
    for (int half = 0; half < 2; ++half) {
      stored[half].store(row + (256 * half + 8 * lane_index()) * kCacheBytes, true);
      store_channel(row, rotary_channel(call, half), turned >> 8 * kCacheBytes * half);
    }
    also(stored, turned);
  }
};

// A wrong offset or bound voids the whole call. One block reports it.
__device__ inline bool voids_the_call(const Call& call, const Sequence& sequence, bool reports) {
  const auto [first, end, stated_length] = sequence;
  const bool falls = are_bad_offsets(first, end, call.tokens);
  const bool has_many = !falls && end - first > call.q_len, is_long = end > first && stated_length > call.kv_len;
  if (reports && falls) *call.bad_offsets = 1;
  if (reports && has_many) *call.too_many_tokens = end - first;
  if (reports && is_long) *call.too_long = stated_length;
  return falls || has_many || is_long;
}

// From the whole block.
__device__ inline bool breaks_a_promise(const Call& call, bool reports) {
  bool is_broken = false;
#pragma unroll 1
  for (int number = threadIdx.x; number < call.batch; number += 32 * kWarps) {
    is_broken |= voids_the_call(call, Sequence(call, number), reports);
  }
  return __syncthreads_or(is_broken);
}

// From one warp. Whether the cache lacks the page of any of the last `count` positions, which breaks that sequence.
__device__ inline bool lacks_a_page(const Call& call, int sequence, int length, int count) {
  bool lacks = false;
#pragma unroll 1
  for (int position = max(length - count, 0) + lane_index(); position < length; position += 32) {
    const u32 page = call.page(sequence, position, true);
    if (page >= call.pages) *call.bad_page = page, lacks = true;
  }
  return __any_sync(kAllLanes, lacks);
}

// What one warp finds out about its row. Rows past the last have no token.
template <class CachedKey = Key>
struct Plan {
  int number, token, length, first_token, end_token;
  u32 page;  // of its key, where that `is_cached`
  Row row;
  bool is_void, is_broken;
  bool is_gap;  // it has no token, though its sequence has some

  // From the whole block, of which one has row 0. It caches the key too.
  __device__ Plan(const Call& call, int number, bool has_row_0) : number(number), row(call, number) {
    const Sequence own(call, row.sequence);
    first_token = load_word(call.cu_seqlens, number == 0);
    end_token = load_word(call.cu_seqlens + call.batch, number == 0);
    is_void = breaks_a_promise(call, has_row_0);
    token = is_void ? -1 : own.token(call, row.to_end), length = is_void ? 0 : own.length(call);
    is_gap = token < 0 && own.end > own.first, is_broken = is_void;
    if (token < 0) return;
    const bool is_placed = row.to_end <= length;
    const CachedKey key(call, token);
    page = call.page(row.sequence, position(), is_placed);
    is_broken = lacks_a_page(call, row.sequence, length, own.end - own.first);
    if (is_placed && !is_broken) key.store(call, page, position());
  }

  __device__ int position() const { return length - row.to_end; }
  __device__ bool is_cached() const { return token >= 0 && position() >= 0 && !is_broken; }

  // A length over the bound makes attention give NaN, and read nothing. In a void call every token gets the first row.
  __device__ void publish(const Call& call) const {
    if (number >= call.rows()) return;
    if (lane_index() == 0 && token >= 0) call.places[token] = number;
    if (lane_index() == 0 && row.to_end == 1) call.lengths[row.sequence] = is_broken ? call.kv_len + 1 : length;
#pragma unroll 1
    for (int other = lane_index(); number == 0 && other < call.tokens; other += 32) {
      if (is_void || other < first_token || other >= end_token) call.places[other] = is_void ? 0 : -1;
    }
  }
};

// From one warp, before it waits: sends to L2 what a Plan and attention load first. The length may still be an old
// one, which only makes this of less use.
__device__ inline void prefetch_plan(const Call& call, int number) {
  if (number >= call.rows()) return;
  const Row row(call, number);
  const u32 lane = lane_index();
  if (lane == 0) prefetch_line(call.cu_seqlens + row.sequence + 1);
  if (lane < kLatent / 32) prefetch_line(call.kv_norm + 32 * lane);
  if (row.to_end > 1) return;
  const u32 length = length_within(__ldcg(call.seq_lens + row.sequence), call.kv_len);
#pragma unroll 1
  for (u32 entry = 32 * lane; u64(entry) * call.page_size < length; entry += 32 * 32) {
    prefetch_line(call.table + row.sequence * call.table_stride + entry);
  }
}
