// Which keys of a step a value warp of many_rows loads. It follows that template's constants.
#pragma once

constexpr int kWarpKeys = kKeys / kValueWarps;

// Nothing that follows from these is moved out of the loop, where it would take one of the few spare registers.
__device__ inline u32 fresh_lane() { return held(threadIdx.x) % 32; }
__device__ inline int first_key() { return (held(threadIdx.x) / 32 - 4) * kWarpKeys; }

// The rank of the other block of a pair.
__device__ inline u32 partner() { return blockIdx.x % 2 ^ 1; }

// A warp takes its keys in two sets, with eight lanes for each key. One block's first set is its partner's second.
// Half a warp has keys 4 apart, whose codes the swizzle puts on other banks.
__device__ inline int key_in_warp(int set) {
  const u32 quarter = fresh_lane() / 8;
  return 2 * (kPaired ? set ^ partner() : set) + quarter / 2 + quarter % 2 * 4;
}
