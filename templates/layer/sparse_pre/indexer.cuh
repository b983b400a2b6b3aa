// The indexer's queries and keys. 16 neighbouring lanes have one head or key, 8 channels each. It follows call.cuh.
#pragma once
#include "fp8_block_gemm/quantize.cuh"

constexpr int kIndexWidth = 128, kHeadsInTurn = 4;
constexpr float kIndexEps = 1e-6f, kInverseRootOfWidth = 0.08838834764831845f;
using Channels = float[8];

__device__ inline float round_to_dtype(float value) { return unpack<kDtype>(pack<kDtype>(value, 0.f)).x; }

// RoPE on the first 64 channels, and then any Hadamard transform.
struct Mixer {
  float2 turns[8];  // what a channel, and its partner, are multiplied by

  __device__ Mixer(const Call& call, int position) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int channel = lane_index() % 16 * 8 + i, pair = (call.index_interleaved ? channel / 2 : channel) % kPairs;
      const bool is_second = channel & (call.index_interleaved ? 1 : kPairs);
      const float2 turn = call.turn({1.f, 0.f}, position, call.frequencies[pair], call.frequencies[kPairs + pair]);
      turns[i] = channel < kRope ? float2{turn.x, is_second ? turn.y : -turn.y} : float2{1.f, 0.f};
    }
  }

  __device__ void mix(const Call& call, Channels& x) const {
    Channels partners;
#pragma unroll
    for (int i = 0; i < 8; ++i) partners[i] = call.index_interleaved ? x[i ^ 1] : __shfl_xor_sync(kAllLanes, x[i], 4);
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] = x[i] * turns[i].x + partners[i] * turns[i].y;
    if (!call.hadamard) return;
#pragma unroll
    for (int apart = 1; apart < kIndexWidth; apart *= 2) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        partners[i] = apart < 8 ? x[i ^ apart % 8] : __shfl_xor_sync(kAllLanes, x[i], apart / 8);
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) x[i] = fmaf((lane_index() * 8 + i) & apart ? -1.f : 1.f, x[i], partners[i]);
    }
    for (float& value : x) value *= kInverseRootOfWidth;
  }
};

// From a whole warp. Gives the scale.
__device__ inline float quantize_channels(const Call& call, const Channels& x, u32 (&codes)[2]) {
  float amax = least_amax();
  for (float value : x) amax = fmaxf(amax, fabsf(value));
  const BlockScale by = BlockScale::of(max_of_lanes<1, 16>(amax), call.ue8m0);
  for (int i = 0; i < 2; ++i) codes[i] = by.codes({x[4 * i], x[4 * i + 1]}, {x[4 * i + 2], x[4 * i + 3]});
  return by.scale;
}

// Four channels of a token's product with wk and weights_proj, from the parts that index_norm.cu.j2 has left.
__device__ inline float4 whole_sums(const Call& call, int token, int channel, bool inside) {
  constexpr int kAtOnce = 8;
  const float* parts = call.parts + i64(token) * call.part_count * call.part_width + channel;
  float4 total = {};
#pragma unroll 1
  for (int first = 0; first < call.part_count; first += kAtOnce) {
    uint4 loaded[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      loaded[i] = load_vector(parts + (first + i) * call.part_width, inside && first + i < call.part_count);
    }
    for (const uint4 part : loaded) total = total + __builtin_bit_cast(float4, part);
  }
  return {round_to_dtype(total.x), round_to_dtype(total.y), round_to_dtype(total.z), round_to_dtype(total.w)};
}

// From a whole block, before its wait. Each head's weight takes in its scale. A row with no token gets zeros.
__device__ inline void make_index_queries(const Call& call, int row, int token, int position, int block) {
  const int first_head = (block * 2 * kWarps + threadIdx.x / 16) * kHeadsInTurn, channel = lane_index() % 16 * 8;
  const Element* from = call.index_q + token * call.index_q_stride + first_head * kIndexWidth + channel;
  const Mixer mixer(call, position);
  wait_for_previous_kernel();
  uint4 heads[kHeadsInTurn];
#pragma unroll
  for (int i = 0; i < kHeadsInTurn; ++i) {
    heads[i] = load_vector(from + i * kIndexWidth, token >= 0 && first_head + i < call.index_heads);
  }
  const float4 sums = whole_sums(call, token, kIndexWidth + first_head, token >= 0 && first_head < call.index_heads);
  const float weights[] = {sums.x, sums.y, sums.z, sums.w};
  const float weight_factor = __frsqrt_rn(call.index_heads * kIndexWidth);
#pragma unroll
  for (int i = 0; i < kHeadsInTurn; ++i) {
    const float2 a = unpack<kDtype>(heads[i].x), b = unpack<kDtype>(heads[i].y);
    const float2 c = unpack<kDtype>(heads[i].z), d = unpack<kDtype>(heads[i].w);
    Channels x = {a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y};
    mixer.mix(call, x);
    u32 codes[2];
    const float scale = quantize_channels(call, x, codes);
    const i64 head = i64(row) * call.index_heads + first_head + i;
    const bool inside = first_head + i < call.index_heads;
    store_pair(call.codes + head * kIndexWidth + channel, codes[0], codes[1], inside);
    if (inside && channel == 0) call.weights[head] = weights[i] * weight_factor * scale;
  }
}

// From a whole warp, before its wait. Its halves each add up half of a lane's channels, and then do the same work.
__device__ inline void cache_index_key(const Call& call, int token, u32 page, int position) {
  const int channel = lane_index() % 16 * 8;
  Channels gains, biases, x;
  for (int i = 0; i < 8; ++i) {
    gains[i] = call.index_norm[channel + i], biases[i] = call.index_norm[kIndexWidth + channel + i];
  }
  const Mixer mixer(call, position);
  char* start = call.index_cache + page * call.index_page_stride;
  const u32 slot = position % call.page_size;
  wait_for_previous_kernel();
  const float4 sums = whole_sums(call, token, channel + lane_index() / 16 * 4, true);
  const float own[] = {sums.x, sums.y, sums.z, sums.w};
  const float mean = sum_of_lanes<1, 32>(sums.x + sums.y + sums.z + sums.w) / kIndexWidth;
  float squares = 0.f;
  for (float value : own) squares += (value - mean) * (value - mean);
  const float factor = rsqrtf(sum_of_lanes<1, 32>(squares) / kIndexWidth + kIndexEps);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    x[i] = (__shfl_sync(kAllLanes, own[i % 4], lane_index() % 16 + i / 4 * 16) - mean) * factor * gains[i] + biases[i];
  }
  mixer.mix(call, x);
  for (float& value : x) value = round_to_dtype(value);
  u32 codes[2];
  const float scale = quantize_channels(call, x, codes);
  const u32 word = lane_index() < 16 ? codes[0] : codes[1];
  reinterpret_cast<u32*>(start + u64(slot) * kIndexWidth + channel)[lane_index() / 16] = word;
  if (lane_index() == 0) reinterpret_cast<float*>(start + u64(call.page_size) * kIndexWidth)[slot] = scale;
}
