// How the blocks of gather.cu.j2 join their parts of a job, and store it. It follows layout.cuh.
// Head h is merged by the block of rank h % splits, always in the order of the ranks.
#pragma once

__device__ inline int merged_heads(const Job& job) { return cdiv(job.heads - block_rank(), kSplits); }

__device__ inline void prepare_merge(Shared& shared, const Job& job) {
  if constexpr (kSplits > 1) {
    if (threadIdx.x == 0) {
      shared.received.init(1);
      shared.received.arrive_expecting(merged_heads(job) * kSplits * 16 * (kQuads + 1));
      fence_barrier_init();
    }
    arrive_at_cluster();
  }
}

template <class Vector>
__device__ inline void hand_over(Shared& shared, Vector* to, Vector value, u32 rank) {
  if constexpr (kSplits == 1) *to = value;
  else send(address_in_block(to, rank), __builtin_bit_cast(uint4, value), address_in_block(&shared.received, rank));
}

// From the whole block, with each thread's sums, and its tallies of heads lane / 4 and 8 more.
__device__ inline void send_parts(Shared& shared, const Job& job, const float4 (&o)[kWarpSlices][2],
                                  const Tally (&tallies)[2]) {
  const int warp = threadIdx.x / 32;
  for (int half = 0; half < 2; ++half) {
    const float sum = sum_of_lanes<1, 4>(tallies[half].sum);
    if (threadIdx.x % 4 == 0) shared.sums[lane_index() / 4 + 8 * half][warp] = sum;
  }
  __syncthreads();
  if constexpr (kSplits > 1) wait_for_cluster();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int head = lane_index() / 4 + 8 * half, rank = head % kSplits, part = head - rank + block_rank();
    if (head >= job.heads) continue;
    const auto own = [&](float4 f) { return half ? float2{f.z, f.w} : float2{f.x, f.y}; };
#pragma unroll
    for (int slice = 0; slice < kWarpSlices; ++slice) {
      const int quad = 4 * (warp * kWarpSlices + slice) + threadIdx.x % 4;
      hand_over(shared, shared.parts() + part * kQuads + quad, quad_of(own(o[slice][0]), own(o[slice][1])), rank);
    }
    if (warp > 0 || threadIdx.x % 4 > 0) continue;
    float sum = 0.f;
    for (float of_warp : shared.sums[head]) sum += of_warp;
    hand_over(shared, &shared.tallies[part], uint4{__float_as_uint(tallies[half].top), __float_as_uint(sum)}, rank);
  }
}

// `scales` are those of quad threadIdx.x % kQuads.
__device__ inline void merge_parts(Shared& shared, const Call& call, const Job& job, float4 scales) {
  if constexpr (kSplits > 1) shared.received.wait(0);
  else __syncthreads();
  const int quad = threadIdx.x % kQuads;
  for (int own = threadIdx.x / kQuads; own < merged_heads(job); own += kThreads / kQuads) {
    const int head = own * kSplits + block_rank();
    const uint4* tallies = shared.tallies + own * kSplits;
    Tally whole = {kMinusInfinity};
    for (int split = 0; split < kSplits; ++split) whole.top = fmaxf(whole.top, __uint_as_float(tallies[split].x));
    const float unit = shared.sizes[head].unit;
    float4 sums = {};
#pragma unroll
    for (int split = 0; split < kSplits; ++split) {
      const float weight = softmax_weight(__uint_as_float(tallies[split].x), finite_top(whole.top), unit);
      const float4 part = shared.parts()[(own * kSplits + split) * kQuads + quad];
      whole.sum += weight * __uint_as_float(tallies[split].y);
      sums = {sums.x + weight * part.x, sums.y + weight * part.y, sums.z + weight * part.z, sums.w + weight * part.w};
    }
    store_quad(call.out_row(job.row(head)), quad, sums, divide_or_zero(1.f, whole.sum), scales, true);
    if (quad == 0) call.lse_of(job.row(head)) = whole.lse(unit);
  }
}
