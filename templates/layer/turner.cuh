// RoPE on a query's 64 rotary channels. It follows layer/call.cuh.
#pragma once

// Eight neighbouring lanes turn one row, four pairs each.
struct Turner {
  Words<4> coarse, fine;

  __device__ explicit Turner(const Call& call) {
    coarse.load(reinterpret_cast<const char*>(call.frequencies + threadIdx.x % 8 * 4));
    fine.load(reinterpret_cast<const char*>(call.frequencies + kPairs + threadIdx.x % 8 * 4));
  }

  // Between two words of first halves and second halves, and two pairs. It is its own inverse.
  static __device__ uint2 regrouped(u32 first, u32 second) {
    return {permute(first, second, kLowerHalves), permute(first, second, kUpperHalves)};
  }

  __device__ void turn(const Call& call, const uint2* from, int position, uint2* to) const {
    const int left = threadIdx.x % 8 << call.interleaved, right = left + (call.interleaved ? 1 : kPairs / 4);
    const uint2 a = from[left], b = from[right];
    const uint2 low = call.interleaved ? a : regrouped(a.x, b.x), high = call.interleaved ? b : regrouped(a.y, b.y);
    u32 pairs[] = {low.x, low.y, high.x, high.y};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 turned = call.turn(unpack<kDtype>(pairs[i]), position, coarse.at[i], fine.at[i]);
      pairs[i] = pack<kDtype>(turned.x, turned.y);
    }
    const uint2 first = regrouped(pairs[0], pairs[1]), second = regrouped(pairs[2], pairs[3]);
    to[left] = call.interleaved ? uint2{pairs[0], pairs[1]} : uint2{first.x, second.x};
    to[right] = call.interleaved ? uint2{pairs[2], pairs[3]} : uint2{first.y, second.y};
  }
};
