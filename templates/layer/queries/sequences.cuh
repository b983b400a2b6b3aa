// What layer/queries does with its few sequences, of which each lane of a warp has one. It follows layer/keys.cuh.
#pragma once

struct Place {
  int row;  // of attention, or -1 for padding
  int position;
};

// From the whole warp, each lane for a token of its own.
__device__ inline Place find(const Call& call, const Sequence& sequences, int token) {
  int number = 0;
#pragma unroll
  for (int step = 16; step; step /= 2) {
    number += __shfl_sync(kAllLanes, sequences.end, number + step - 1) <= token ? step : 0;
  }
  const int first = __shfl_sync(kAllLanes, sequences.first, number);
  const u32 to_end = u32(__shfl_sync(kAllLanes, sequences.end, number)) - token;
  const int length = __shfl_sync(kAllLanes, sequences.length(call), number);
  const bool is_owned = first <= token && token < call.tokens && to_end - 1 < call.q_len;
  return {is_owned ? int((number + 1) * call.q_len - to_end) : -1, max(int(length - to_end), 0)};
}

// From each block of the keys' cluster, whose warps take the rows in turn. A gap gets zeros: junk there could change
// the last bits of its neighbours.
__device__ inline void plan_rows(const Call& call, int row, int rank) {
  prefetch_plan(call, row);
  wait_for_previous_kernel();
  let_next_kernel_start();
  const Plan<> plan(call, row, rank == 0);
  plan.publish(call);
  uint4* vectors = reinterpret_cast<uint4*>(call.query_words(row, 0));
#pragma unroll 1
  for (int i = lane_index(); plan.is_gap && i < call.heads * kWidth / 8; i += 32) vectors[i] = {};
}

// Each warp of the grid has 8 keys. Where a sequence has more than its share, they are spread over its length.
struct KeysAhead {
  u32 page, position;

  __device__ void look_up(const Call& call, const Sequence& sequences, u32 warp, u32 warps) {
    const u32 sequence = warp % call.batch, turn = warp / call.batch, share = warps / call.batch;
    const u32 length = __shfl_sync(kAllLanes, sequences.length(call), sequence);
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
