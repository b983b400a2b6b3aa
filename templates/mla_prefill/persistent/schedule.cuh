// The order of the jobs: sequence by sequence, then sections of heads, then tiles from the last to the first, then the
// section's heads, then a job's parts. A section's keys and values fit in L2, so memory gives them only once.
// It follows splits.cuh.

constexpr u32 kSectionKeys = (24 << 20) / ((kKeyWidth + kValueWidth) * kInputBytes);
constexpr u32 kFewWaves = 3, kFewSections = 6, kFewHeads = 32;
constexpr int kMostSlack = 8, kCyclesOfSlack = 400;

// Each loading warp has one. Its lanes hold 32 sequences, and it moves on to the next 32 as the jobs' numbers rise.
class Schedule {
  int first_rank = 0;
  Sequence own;
  u32 jobs_end;  // the number of the first job after this lane's sequence. Each part has a number.
  Splitter splitter;

  __device__ void number_jobs(const Call& call, u32 first_job) {
    if constexpr (kSplits) jobs_end = first_job + running_sum(splitter.take(Work::of(call, own)));
    else jobs_end = first_job + running_sum(own.queries.tiles()) * call.heads;
  }

  static __device__ u32 claim(Shared& shared, const Call& call, u32 round) {
    if (!kSorts || round == 0) return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (threadIdx.x == kMathThreads) shared.claimed[round % 2] = gridDim.x + atomicAdd(call.order + call.batch, 1);
    sync_threads<3, kLoadingThreads>();
    return shared.claimed[round % 2];
  }

  // `place` counts within the sequence.
  static __device__ Job describe_job(const Call& call, Span queries, Span keys, u32 place, bool are_whole) {
    u32 most_heads = max(kSectionKeys / max(keys.length, 1), 1u);
    // A few waves end together only in the order of their lengths. Their tiles keep in step, which spares memory too.
    const bool are_few = call.heads <= min(kFewHeads, kFewSections * most_heads) &&
                         queries.tiles() * call.heads <= kFewWaves * gridDim.x;
    if (kSplits && are_whole && are_few) most_heads = call.heads;
    const u32 sections = (call.heads + most_heads - 1) / most_heads;
    const u32 section_heads = (call.heads + sections - 1) / sections;
    const u32 first_head = place / (section_heads * queries.tiles()) * section_heads;
    const u32 members = min(section_heads, call.heads - first_head), rest = place - first_head * queries.tiles();
    const int tile = rest / members, later = tile * (kFolds ? 64 : kTileRows);  // the sequence's queries after its own
    const int first = queries.length - later - 64, key_end = max(keys.length - call.causal * later, 0);
    const int head = first_head + rest % members, steps = cdiv(key_end, kTileKeys);
    const int gap = 128 * (queries.tiles() - tile) - 64;
    return {head, queries.start + first, -first, keys.start, key_end, key_end - steps * kTileKeys, steps, gap,
            {kSplits ? -1 : cdiv(keys.length, kTileKeys) - steps}};
  }

 public:
  __device__ Schedule(const Call& call, const Parts& parts) : own(Sequence::of_lane<true>(call, 0)) {
    if constexpr (kSplits) splitter.choose(call, parts, own);
    number_jobs(call, 0);
  }

  __device__ Job next(Shared& shared, const Call& call, const Parts& parts, u32 round) {
    if (kFolds && round > 0) return {.steps = -1};
    const u32 number = claim(shared, call, round);
    u32 later_lanes;
    while (!(later_lanes = __ballot_sync(kAllLanes, number < jobs_end))) {
      if ((first_rank += 32) >= call.batch) return {.steps = -1};
      const u32 first_job = __shfl_sync(kAllLanes, jobs_end, 31);
      own = Sequence::of_lane<true>(call, first_rank);
      number_jobs(call, first_job);
    }
    const int lane = __ffs(later_lanes) - 1;
    const Sequence found = {own.queries.in_lane(lane), own.keys.in_lane(lane)};
    const auto describe = [&](u32 place, bool are_whole = true) {
      return describe_job(call, found.queries, found.keys, place, are_whole);
    };
    if constexpr (kSplits) {
      const u32 left = __shfl_sync(kAllLanes, jobs_end, lane) - number;
      return splitter.job_or_part(parts, lane, Work::of(call, found), left, describe);
    }
    return describe(number - __shfl_sync(kAllLanes, jobs_end - own.queries.tiles() * call.heads, lane));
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
