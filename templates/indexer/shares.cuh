// Deals the grid out to the sequences by their real lengths. It follows paged.cuh.
//
// All the steps, over `shares`, make a run. A sequence gets a place in the grid for each run that it begins, and at
// least one, from which a length over the bound is poisoned. So `shares + batch` places are always enough.
#pragma once

// A place that no sequence needs has no splits.
struct Share {
  u32 sequence, split, splits;
};

// From a whole warp. A lane has neighbouring sequences.
__device__ inline Share find_share(const int* lengths, int batch, int kv_len, u32 shares, u32 place) {
  const int each = cdiv(batch, 32), from = min(lane_index() * each, batch), to = min(from + each, batch);
  const auto steps = [&](int sequence) { return u32(length_within(lengths[sequence], kv_len) + kKeys - 1) / kKeys; };
  u32 own_steps = 0, own_places = 0;
#pragma unroll 4
  for (int sequence = from; sequence < to; ++sequence) own_steps += steps(sequence);
  const u32 run = max((__reduce_add_sync(kAllLanes, own_steps) + shares - 1) / shares, kLeastSteps);
  const auto places = [&](int sequence) { return max((steps(sequence) + run - 1) / run, 1u); };
#pragma unroll 2
  for (int sequence = from; sequence < to; ++sequence) own_places += places(sequence);
  Share own = {u32(from), place - (running_sum(own_places) - own_places), 0};
  const bool has_it = own.split < own_places;
  while (has_it && own.split >= (own.splits = places(own.sequence))) own.split -= own.splits, ++own.sequence;
  const auto of_owner = [&](u32 value) { return __reduce_add_sync(kAllLanes, has_it ? value : 0); };
  return {of_owner(own.sequence), of_owner(own.split), of_owner(own.splits)};
}
