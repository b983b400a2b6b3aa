// What layer/queries does with the cache: it writes the new keys, and sends old ones to L2.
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

// From one warp. A lane has 8 latent channels of each half, and one rotary pair.
__device__ inline void cache_key(const Call& call, const Sequences& sequences, int token) {
  const int lane = lane_index(), apart = call.interleaved ? 1 : kPairs;
  const int first = kLatent + (call.interleaved ? 2 * lane : lane);
  const Element* key = call.key + token * call.key_stride;
  Words<4> halves[2];
  for (int half = 0; half < 2; ++half) halves[half].load(reinterpret_cast<const char*>(key + 256 * half + 8 * lane));
  const float2 rotary = unpack<kDtype>(key[first] | u32(key[first + apart]) << 16);
  const int coarse = call.frequencies[lane], fine = call.frequencies[kPairs + lane];
  const float scale = call.kv_scale ? *call.kv_scale * call.kv_factor : call.kv_factor;
  const float2* norm = reinterpret_cast<const float2*>(call.kv_norm) + 4 * lane;
  float2 weights[8], values[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) weights[i] = norm[i / 4 * 128 + i % 4];

  const Place place = sequences.find(token, call.tokens);
  const u32 page = call.page(place.sequence, place.position(), place.sequence >= 0 && place.length > 0);
  const bool is_void = sequences.break_a_promise(call, false);
  if (lane == 0) call.places[token] = is_void ? 0 : place.sequence;
  float squares = 0.f;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    values[i] = unpack<kDtype>(halves[i / 4].at[i % 4]);
    squares += values[i].x * values[i].x + values[i].y * values[i].y;
  }
  const float factor = rsqrtf(sum_of_lanes<1, 32>(squares) / kLatent + call.eps);
  if (page >= call.pages || is_void) return;

  char* row = call.cache_row(page, place.position());
  Words<2 * kCacheBytes> stored[2] = {};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const u32 bits = cached({values[i].x * factor * weights[i].x, values[i].y * factor * weights[i].y}, scale);
    stored[i / 4].at[i % 4 * kCacheBytes / 2] |= bits << i * 16 * kCacheBytes % 32;
  }
  for (int half = 0; half < 2; ++half) stored[half].store(row + (256 * half + 8 * lane) * kCacheBytes, true);
  const u32 turned = cached(call.turn(rotary, place.position(), coarse, fine), scale);
  store_channel(row, first, turned);
  store_channel(row, first + apart, turned >> 8 * kCacheBytes);
}

// From one warp. A length over the bound makes attention give NaN, and read nothing.
__device__ inline void store_lengths(const Call& call, const Sequences& sequences) {
  const int length = sequences.length();
  const u32 page = call.page(lane_index(), max(length - 1, 0), length > 0);
  const bool is_void = sequences.break_a_promise(call, true), is_outside = length > 0 && page >= call.pages;
  if (is_outside && !is_void) *call.bad_page = page;
  if (lane_index() < call.batch) call.lengths[lane_index()] = is_void || is_outside ? call.kv_len + 1 : length;
}

// From each of the `warps` of the keys' cluster. While it waits, it sends to L2 what the next loads depend on.
__device__ inline void cache_keys(const Call& call, int warp, int warps) {
  const u32 thread = 32 * warp + lane_index(), entry = thread / call.batch * 32;
  if (thread < 2) prefetch_line(thread ? call.seq_lens : call.cu_seqlens);
  if (thread < kLatent / 32) prefetch_line(call.kv_norm + 32 * thread);
  if (u64(entry) * call.page_size < call.kv_len) {
    prefetch_line(call.table + thread % call.batch * call.table_stride + entry);
  }
  wait_for_previous_kernel();
  let_next_kernel_start();
  const Sequences sequences(call);
  for (int token = warp; token < call.tokens; token += warps) cache_key(call, sequences, token);
  if (warp == warps - 1) store_lengths(call, sequences);
}

// Each warp of the grid has 8 keys. Where a sequence has more than its share, they are spread over its length.
struct KeysAhead {
  u32 page, position;

  __device__ void look_up(const Call& call, const Sequences& sequences, u32 warp, u32 warps) {
    const u32 sequence = warp % call.batch, turn = warp / call.batch, share = warps / call.batch;
    const u32 length = __shfl_sync(kAllLanes, sequences.length(), sequence);
    position = 8 * turn * max(length / (8 * share), 1u) + lane_index() / 4;
    page = call.page(sequence, position, position < length);
  }

  __device__ void prefetch(const Call& call) const {
    const char* row = call.cache_row(page, position) + 128 * (lane_index() % 4);
#pragma unroll
    for (int byte = 0; byte < kWidth * kCacheBytes; byte += 512) {
      if (page < call.pages && byte + 128 * (lane_index() % 4) < kWidth * kCacheBytes) prefetch_line(row + byte);
    }
  }
};
