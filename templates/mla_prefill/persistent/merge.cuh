// Merges the parts of the split jobs, in a fixed order. A thread takes 8 channels of a row, with up to kPartsAtOnce
// loads in flight. Neighbouring rows go to different blocks, so a few jobs of many parts use every SM.
// It follows call.cuh and the constants of the form that splits.

constexpr int kMergeThreads = 512, kRowLanes = kValueWidth / 8, kWarpRows = 32 / kRowLanes, kPartsAtOnce = 8;
static_assert(kMostParts == 16 && kRowLanes % kMostParts == 0, "each 16 lanes hold the tallies of a row");

// From a whole warp.
__device__ inline void merge_row(const Call& call, const Parts& parts, const SplitJob& job, int row, float scale) {
  const int count = row >= job.first_row ? job.slots % 256 : 0, first = job.slots / 256 * kTileRows + row;
  const int own_part = lane_index() % kMostParts, channel = lane_index() % kRowLanes * 8;
  const Element* outputs = parts.part_outputs + first * kValueWidth + channel;
  const Tally* own = parts.part_tallies + first + own_part * kTileRows;
  Tally total;
  float own_weight;
  float2 merged[4] = {};
#pragma unroll
  for (int start = 0; start < kMostParts; start += kPartsAtOnce) {
    if (start > 0 && start >= job.slots % 256) break;
    Words<4> loaded[kPartsAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kPartsAtOnce; ++i) {
      if (start + i < count) loaded[i] = Words<4>::load_in_order(outputs + (start + i) * kTileRows * kValueWidth);
    }
    if (start == 0) {
      Tally tally = {kMinusInfinity, 0.f};
      if (own_part < count) tally = __builtin_bit_cast(Tally, Words<2>::load_in_order(own));
      total.top = max_of_lanes<1, kMostParts>(tally.top);
      own_weight = softmax_weight(tally.top, finite_top(total.top), scale) * tally.sum;
      total.sum = sum_of_lanes<1, kMostParts>(own_weight);
      own_weight = divide_or_zero(own_weight, total.sum);
    }
#pragma unroll
    for (int i = 0; i < kPartsAtOnce; ++i) {
      if (i > 0 && i % 2 == 0 && start + i >= job.slots % 256) break;
      const float weight = __shfl_sync(kAllLanes, own_weight, start + i, kMostParts);
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const float2 values = unpack<kDtype>(loaded[i].at[pair]);
        merged[pair].x += weight * values.x, merged[pair].y += weight * values.y;
      }
    }
  }

  Words<4> result;
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) result.at[pair] = pack<kDtype>(merged[pair].x, merged[pair].y);
  const int token = job.first_token + row;
  result.store(call.out_row(token, job.head) + channel, count);
  if (count && channel == 0) *call.lse_of(token, job.head) = total.lse(scale);
}

// The attention kernel has waited for its inputs, listed the split jobs and fenced before it lets this one start, so
// only the parts need the wait. One block always waits, so that this kernel never ends before that one.
__device__ inline void merge_jobs(const Call& call, const Parts& parts) {
  let_next_kernel_start();
  const auto job_of = [&](u32 row) {
    const u32 index = min(row / kTileRows, u32(parts.slots) / 2 - 1);
    return __builtin_bit_cast(SplitJob, Words<4>::load_in_order(parts.split_jobs + index));
  };
  const u32 rows = Words<1>::load_in_order(parts.split_count).at[0] * kTileRows;
  const u32 stride = gridDim.x * (kMergeThreads / kRowLanes);
  u32 row = (warp_index() * gridDim.x + blockIdx.x) * kWarpRows;
  SplitJob job = job_of(row);  // junk if there is no such row
  const float scale = score_scale(call);
  if (row < rows || blockIdx.x == 0) wait_for_previous_kernel();
#pragma unroll 1
  for (; row < rows; row += stride) {
    const SplitJob next = job_of(row + stride);
    merge_row(call, parts, job, row % kTileRows + lane_index() / kRowLanes, scale);
    job = next;
  }
}
