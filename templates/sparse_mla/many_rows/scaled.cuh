// Rows of 656 bytes in many_rows. It follows landing.cuh and warp_keys.cuh. The rotary channels land where they belong.
//
// A warp widens the keys that it has loaded, so it waits for no other. A paired block loads and widens only the codes
// of its first set, and sends the result to its partner too.
#pragma once

constexpr int kScaleTile = kValueTiles - 2;  // the last that is free until the widening reaches it
constexpr int kWidenedSets = kPaired ? 1 : 2, kBytesFromPartnerWarp = kPaired * kWarpKeys / 2 * 16 * kRowVectors;

// From 8 neighbouring lanes.
__device__ inline void copy_scaled(Step& step, int row, int set, const uint4* from, bool inside) {
  const u32 lane = fresh_lane() % 8, to = step[0].address(row, lane);
  const auto copy = [&, own = held(from + lane)](int tile, int vector) {
    gather_exactly_async<kEvictFirst>(to + tile * kTileBytes, own + vector, inside);
  };
  copy(kValueTiles, kRopeVector);
  if (set >= kWidenedSets) return;
#pragma unroll
  for (int g = 0; g < kGroups; ++g) copy(narrow_tile(g), 8 * g);
  if (lane == 0) copy(kScaleTile, kScaleVector);
}

// Widens the step of the last refill: kEarlyGroups beside the next product, and the rest after the next refill.
struct Widener {
  Position at;
  int groups_done = kGroups;

  __device__ void beside_product(Shared& shared) {
    if (!kScaledRows || kEarlyGroups == 0 || groups_done > 0) return;
    wait_for_copies<0>();
    widen<0, kEarlyGroups>(shared);
  }
  __device__ void at_seam(Shared&) {}
  __device__ void after_refill(Shared& shared, Position refilled, bool is_step) {
    if constexpr (kScaledRows) {
      commit_copies();
      if (groups_done == 0) {
        wait_for_copies<1>();
        widen<0, kGroups>(shared);
      } else if (kEarlyGroups % kGroups && groups_done < kGroups) {
        widen<kEarlyGroups % kGroups, kGroups>(shared);
      }
      at = refilled, groups_done = is_step ? 0 : kGroups;
    }
  }

 private:
  template <int kFirst, int kEnd>
  __device__ void widen(Shared& shared) {
    Step& step = shared.ring[at.stage];
    Barrier(&filled)[kParts] = shared.filled[at.stage];
    if (kPaired && kFirst == 0) shared.drained[at.stage].wait(at.parity ^ 1);  // the partner is done with this stage
    __syncwarp();
#pragma unroll 1
    for (int set = 0; set < kWidenedSets; ++set) {
      widen_row<kFirst, kEnd>(step, first_key() + key_in_warp(set), filled[0]);
    }
    groups_done = kEnd;
    if (kEnd < kGroups) return;
    for (int set = 0; kDtype == Dtype::fp16 && set < 2; ++set) {
      const u32 rope = step[kValueTiles].address(first_key() + key_in_warp(set), fresh_lane() % 8);
      store_shared(rope, from_bf16(load_shared(rope)));
    }
    __syncwarp();
    if (const u32 part = fresh_lane(); part < kParts) filled[part].arrive_expecting(part ? 0 : kBytesFromPartnerWarp);
    __syncwarp();
  }

  // Eight lanes fill a row of a tile at a time. Half sectors would cross to the partner at half the speed.
  template <int kFirst, int kEnd>
  static __device__ void widen_row(Step& step, int row, Barrier& filled) {
    struct Group {
      uint2 codes[2];
      float scale;
    };
    const u32 lane = fresh_lane() % 8, to = step[0].address(row, lane);
    const u32 from = step[1].address(row, lane / 2) + lane % 2 * 8;
    const u32 peer_filled = kPaired ? address_in_block(&filled, partner()) : 0;
    const u32 in_peer = to + (peer_filled - shared_address(&filled));
    const volatile float* scales = reinterpret_cast<float*>(&step[kScaleTile].at(row, 0));
    const auto fetch = [&](int g) {
      const u32 offset = 2 * g * kTileBytes;
      return Group{{load_shared_pair(from + offset), load_shared_pair((from ^ 64) + offset)}, scales[g]};
    };
    Group next = fetch(kFirst);
#pragma unroll
    for (int g = kFirst; g < kEnd; ++g) {
      const Group own = next;
      if (g + 1 < kEnd) next = fetch(g + 1);
      __syncwarp();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 values = scaled(own.codes[half].x, own.codes[half].y, own.scale);
        store_shared(to + (2 * g + half) * kTileBytes, values);
        if (kPaired) send(in_peer + (2 * g + half) * kTileBytes, values, peer_filled);
      }
    }
  }
};
