// The order of the jobs: sequence by sequence, then sections of heads, then tiles from the last to the first, then the
// section's heads. A section's keys and values fit in L2, so memory gives them only once. It follows layout.cuh.
#pragma once

constexpr u32 kSectionKeys = (24 << 20) / ((kKeyWidth + kValueWidth) * kInputBytes);
constexpr int kSortedTogether = 256;
constexpr int kMostSlack = 8, kCyclesOfSlack = 400;

struct Span {
  int start, length;

  // Bad offsets are clamped, so that no job leaves the tensor. Empty unless `inside`.
  static __device__ Span of(const int* cu_seqlens, int sequence, int rows, bool inside) {
    const int first = load_word(cu_seqlens + sequence, inside), last = load_word(cu_seqlens + sequence + 1, inside);
    const int start = min(max(first, 0), rows);
    return {start, min(max(last, start), rows) - start};
  }
  __device__ Span in_lane(int lane) const {
    return {__shfl_sync(kAllLanes, start, lane), __shfl_sync(kAllLanes, length, lane)};
  }
  __device__ u32 tiles() const { return cdiv(length, kTileRows); }
};

// Those with the most keys come first. It also clears the count of claimed jobs.
__device__ inline void order_by_length(const int* cu_seqlens_k, int* order, int batch, int keys) {
  __shared__ int lengths[kSortedTogether];
  const int first = blockIdx.x * kSortedTogether, count = min(batch - first, kSortedTogether), own = threadIdx.x;
  const int length = lengths[own] = Span::of(cu_seqlens_k, first + own, keys, own < count).length;
  __syncthreads();
  int rank = 0;
  for (int other = 0; other < count; ++other) rank += lengths[other] > length - (other < own);
  if (own < count) order[first + rank] = first + own;
  if (first + own == 0) order[batch] = 0;
}

// Each loading warp has one. Its lanes hold 32 sequences, and it moves on to the next 32 as the jobs' numbers rise.
class Schedule {
  int first_rank = 0;
  Span queries, keys;
  u32 jobs_end;  // the number of the first job after this lane's sequence

  __device__ void read_sequences(const Call& call, u32 first_job) {
    const int rank = first_rank + lane_index();
    const bool inside = rank < call.batch;
    const int sequence = kSorts ? load_word(call.order + rank, inside) : rank;
    queries = Span::of(call.cu_seqlens_q, sequence, call.tokens, inside);
    keys = Span::of(call.cu_seqlens_k, sequence, call.keys, inside);
    jobs_end = first_job + running_sum(queries.tiles()) * call.heads;
  }

  static __device__ u32 claim(Shared& shared, const Call& call, u32 round) {
    if (!kSorts || round == 0) return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (threadIdx.x == kMathThreads) shared.claimed[round % 2] = gridDim.x + atomicAdd(call.order + call.batch, 1);
    sync_threads<3, kLoadingThreads>();
    return shared.claimed[round % 2];
  }

  // `place` counts within the sequence.
  static __device__ Job describe_job(const Call& call, Span queries, Span keys, u32 place) {
    const u32 most_heads = max(kSectionKeys / max(keys.length, 1), 1u);
    const u32 sections = (call.heads + most_heads - 1) / most_heads;
    const u32 section_heads = (call.heads + sections - 1) / sections;
    const u32 first_head = place / (section_heads * queries.tiles()) * section_heads;
    const u32 members = min(section_heads, call.heads - first_head), rest = place - first_head * queries.tiles();
    const int tile = rest / members, later = tile * (kFolds ? 64 : kTileRows);  // the sequence's queries after its own
    const int first = queries.length - later - 64, key_end = max(keys.length - call.causal * later, 0);
    const int head = first_head + rest % members, steps = cdiv(key_end, kTileKeys);
    const int gap = 128 * (queries.tiles() - tile) - 64;
    return {head, queries.start + first, -first, keys.start, key_end, key_end - steps * kTileKeys, steps, gap,
            cdiv(keys.length, kTileKeys) - steps};
  }

 public:
  __device__ explicit Schedule(const Call& call) { read_sequences(call, 0); }

  __device__ Job next(Shared& shared, const Call& call, u32 round) {
    if (kFolds && round > 0) return {.steps = -1};
    const u32 number = claim(shared, call, round);
    u32 later_lanes;
    while (!(later_lanes = __ballot_sync(kAllLanes, number < jobs_end))) {
      if ((first_rank += 32) >= call.batch) return {.steps = -1};
      read_sequences(call, __shfl_sync(kAllLanes, jobs_end, 31));
    }
    const int lane = __ffs(later_lanes) - 1;
    const u32 first_job = __shfl_sync(kAllLanes, jobs_end - queries.tiles() * call.heads, lane);
    return describe_job(call, queries.in_lane(lane), keys.in_lane(lane), number - first_job);
  }
};

// From one thread. A warpgroup has one buffer for Q, so its load starts late.
__device__ inline void prefetch_queries(const Maps& maps, const Job& job) {
#pragma unroll 1
  for (int group = 0; group < kGroups && job.steps > 0; ++group) {
    const int token = job.of_group(group, false).first_token;
#pragma unroll
    for (int channel = 0; channel < kKeyWidth; channel += 128 / kInputBytes) {
      tma_prefetch(maps.q, token, job.head, channel);
    }
  }
}

// The first loads of all blocks together take microseconds, so those of short jobs leave the way to the long ones.
__device__ inline void give_way(const Job& job) {
  const u32 cycles = min(job.slack, kMostSlack) * kCyclesOfSlack;
  for (const u32 start = clock(); u32(clock()) - start < cycles;) {}
}
