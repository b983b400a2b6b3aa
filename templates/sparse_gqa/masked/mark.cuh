// Turns a token's list into masks, or leaves it to be gathered. It follows call.cuh.
#pragma once

constexpr int kMarkThreads = 256, kMostSpan = 32768;

// In each mask, the 16 keys whose scores one thread has are neighbours.
__device__ inline u32 bit_of(u32 key) { return key & ~63 | key / 2 % 4 * 16 | key / 8 % 8 * 2 | key % 2; }

// Masks pay while span * group <= keys * worth.
__device__ inline void mark_list(const Call& call) {
  constexpr int kAtOnce = 9;
  __shared__ alignas(8) u32 bits[kMostSpan / 32];
  __shared__ u32 block_span, block_keys;
  const auto [sequence, token] = divide(blockIdx.x, call.q_len, call.per_token);
  for (int i = threadIdx.x; i < 2 * call.words; i += kMarkThreads) bits[i] = 0;
  if (threadIdx.x == 0) block_span = block_keys = 0;
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();

  const int* list = call.list(sequence, token);
  const u32 visible = call.visible(call.stated_length(sequence), token);
  u32 span = 0, keys = 0;
  bool is_unfit = false;
  for (int first = threadIdx.x; first < call.k; first += kAtOnce * kMarkThreads) {
    u32 entries[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      entries[i] = load_word(list + first + i * kMarkThreads, first + i * kMarkThreads < call.k, -1);
    }
#pragma unroll
    for (u32 entry : entries) {
      if (entry >= visible) continue;
      const u32 bit = bit_of(entry), own = 1u << bit % 32;
      span = max(span, entry + 1), ++keys;
      is_unfit |= entry >= 64 * call.words || atomicOr(&bits[bit / 32], own) & own;
    }
  }
  span = __reduce_max_sync(kAllLanes, span), keys = __reduce_add_sync(kAllLanes, keys);
  if (lane_index() == 0) atomicMax(&block_span, span), atomicAdd(&block_keys, keys);
  is_unfit = __syncthreads_or(is_unfit);

  const bool is_left = is_unfit || block_keys == 0 || u64(block_span) * call.group > u64(block_keys) * call.worth;
  for (int i = threadIdx.x; i < call.words; i += kMarkThreads) {
    call.masks[blockIdx.x * call.words + i] = is_left ? 0 : reinterpret_cast<const u64*>(bits)[i];
  }
  if (threadIdx.x == 0) call.spans[blockIdx.x] = is_left ? 0 : block_span, call.left[blockIdx.x] = is_left;
}
