// Which jobs are split, and into how many parts. Every loading warp works out the same from the offsets.
//
// One limit on a part's steps gives each sequence its count of parts. The first of the jobs that are over the limit
// stay whole, as many as fill whole waves. A job's parts are equal, so the tiles of a head read the same keys at about
// the same time, and share them in L2. It follows sequences.cuh.

constexpr int kNoLimit = 1 << 26;  // over the steps of any job
constexpr float kMostWaves = 16;   // with more, the last one hardly counts

// Of a sequence's jobs, the first stay whole, and each other has `parts`.
struct Cut {
  u32 whole, split, parts;

  __device__ u32 slots() const { return split * parts; }
  __device__ u32 numbers() const { return whole + slots(); }
};

// A sequence's jobs, and the steps of the longest and the shortest.
struct Work {
  u32 jobs;
  int longest, shortest;

  static __device__ Work of(const Call& call, const Sequence& sequence) {
    const int tiles = sequence.queries.tiles(), keys = tiles ? sequence.keys.length : 0;
    const int fewest_keys = max(keys - call.causal * max(tiles - 1, 0) * kTileRows, 0);
    return {tiles * call.heads, cdiv(keys, kTileKeys), cdiv(fewest_keys, kTileKeys)};
  }
  __device__ Work in_lane(int lane) const {
    return {__shfl_sync(kAllLanes, jobs, lane), __shfl_sync(kAllLanes, longest, lane),
            __shfl_sync(kAllLanes, shortest, lane)};
  }
  __device__ float mean() const { return 0.5f * (longest + shortest); }

  // A prompt with no context never can. Its jobs are of every length, so they end together as they are.
  __device__ bool can_split() const { return shortest >= 2 * kLeastPartSteps; }
  __device__ u32 jobs_over(int limit) const { return can_split() && longest > limit ? jobs : 0; }

  // `wanted_whole` more of the jobs over the limit are to stay whole. It may be negative.
  __device__ Cut cut(int limit, int wanted_whole) const {
    const u32 over = jobs_over(limit), split = over - min(over, u32(max(wanted_whole, 0)));
    return {jobs - split, split, min(u32(longest + limit - 1) / limit, u32(shortest) / kLeastPartSteps)};
  }
};

// The same in every lane.
struct Totals {
  float steps = 0;
  int longest_unsplit = 0;
  int splittable = 0, longest = 0;  // the sequences that can split, and their longest job
  float largest_mean = 0;           // of those too

  __device__ explicit Totals(const Call& call) {
#pragma unroll 1
    for (int first = 0; first < call.batch; first += 32) {
      const Work work = Work::of(call, Sequence::of_lane<false>(call, first));
      steps += work.jobs * work.mean();
      if (work.can_split()) ++splittable, longest = max(longest, work.longest);
      if (work.can_split()) largest_mean = fmaxf(largest_mean, work.mean());
      else longest_unsplit = max(longest_unsplit, work.longest);
    }
    steps = sum_of_lanes<1, 32>(steps), largest_mean = max_of_warp(largest_mean);
    splittable = __reduce_add_sync(kAllLanes, splittable), longest = __reduce_max_sync(kAllLanes, longest);
    longest_unsplit = __reduce_max_sync(kAllLanes, longest_unsplit);
  }
};

// How many steps the call would take under one limit. Its counts are floats, which cannot overflow.
struct Estimate {
  int limit, wanted_whole;
  float longest;  // of all that a block takes in one piece
  float slots = 0;
  u32 split_jobs = 0;
  float large = 0, large_steps = 0, least_large = kNoLimit;  // the pieces that are too large to fill gaps

  __device__ void add(const Work& work) {
    const Cut cut = work.cut(limit, wanted_whole);
    const float own_slots = float(cut.split) * cut.parts, fraction = cut.split ? __fdividef(1.f, cut.parts) : 1.f;
    wanted_whole = max(wanted_whole - int(work.jobs_over(limit)), 0);
    slots += own_slots, split_jobs += cut.split;
    longest = fmaxf(longest, cut.whole ? work.longest : work.longest * fraction);
    if (2 * work.longest <= limit) return;
    large += cut.whole + own_slots;
    large_steps += work.jobs * 0.5f * (work.mean() + work.longest);  // uneven jobs seldom pair off exactly
    least_large = fminf(least_large, work.shortest * fraction);
  }

  __device__ float steps(float share) const {
    const float per_block = __fdividef(1.f, gridDim.x), waves = large * per_block;
    const float idle = ceilf(waves - 0.5f * per_block) - waves;  // of the blocks, in the last wave
    const float attending = fmaxf(fmaxf(longest, share), large_steps * per_block + idle * least_large);
    return attending + (slots > 0 ? kMergeSteps + kSlotSteps * slots * per_block : 0.f);
  }
};

// Its lanes follow those of the Schedule.
class Splitter {
  int limit = kNoLimit;
  int over_end = 0;   // the jobs over the limit up to the end of this lane's sequence, less all that stay whole
  u32 slots_end = 0;  // the slots up to there

  __device__ Cut cut_of(const Work& work, int end) const { return work.cut(limit, work.jobs_over(limit) - end); }

 public:
  // Lane i tries i + 1 parts for the longest job, so lane 0 splits nothing. `first_32` is the Schedule's.
  __device__ void choose(const Call& call, const Parts& parts, const Sequence& first_32) {
    const Totals totals(call);
    const float share = __fdividef(totals.steps, gridDim.x);
    int split_jobs = 0;
    if (totals.splittable && share < kMostWaves * totals.largest_mean) {
      const int whole = int(__fdividef(share, totals.largest_mean) + 1e-3f) * gridDim.x;
      const int tried = cdiv(totals.longest, min(lane_index() + 1, kMostParts));
      Estimate estimate = {tried, whole, float(totals.longest_unsplit)};
#pragma unroll 1
      for (int first = 0, left = totals.splittable; left > 0 && first < call.batch; first += 32) {
        const Work work = Work::of(call, first ? Sequence::of_lane<true>(call, first) : first_32);
#pragma unroll 1
        for (u32 lanes = __ballot_sync(kAllLanes, work.can_split()); lanes; lanes &= lanes - 1, --left) {
          estimate.add(work.in_lane(__ffs(lanes) - 1));
        }
      }
      const u32 cost = estimate.slots <= parts.slots ? __float_as_uint(estimate.steps(share)) : ~0u;
      const int best = __reduce_min_sync(kAllLanes, cost & ~31u | lane_index()) % 32;
      limit = __shfl_sync(kAllLanes, estimate.limit, best), over_end = -whole;
      split_jobs = __shfl_sync(kAllLanes, estimate.split_jobs, best);
    }
    if (blockIdx.x == 0 && threadIdx.x == kMathThreads) *parts.split_count = split_jobs;
    __syncwarp();
  }

  // Moves on to the next 32 sequences, and gives how many numbers this lane's takes.
  __device__ u32 take(const Work& work) {
    over_end = __shfl_sync(kAllLanes, over_end, 31) + running_sum(work.jobs_over(limit));
    const Cut cut = cut_of(work, over_end);
    slots_end = __shfl_sync(kAllLanes, slots_end, 31) + running_sum(cut.slots());
    return cut.numbers();
  }

  // For that lane's sequence, whose numbers end `left` after this one. `describe` takes a place among its jobs,
  // and whether they are all whole.
  template <class Describe>
  __device__ Job job_or_part(const Parts& parts, int lane, const Work& work, u32 left, Describe describe) const {
    const int over = __shfl_sync(kAllLanes, over_end, lane), slot = __shfl_sync(kAllLanes, slots_end, lane) - left;
    const Cut cut = cut_of(work, over);
    const bool is_part = left <= cut.slots();
    const u32 count = is_part ? cut.parts : 1, rest = cut.slots() - left, split = rest / count, part = rest % count;
    Job job = describe(cut.whole + split, cut.split == 0);  // for a whole job, `split` has wrapped below 0
    if (!is_part) return job;
    if (part == 0 && threadIdx.x == kMathThreads) {
      const Job early = job.of_group(0, false);
      const int index = over - cut.split + split;
      parts.split_jobs[index] = {job.head, early.first_token, early.first_row, int(256 * slot + count)};
    }
    __syncwarp();
    const int first_step = job.steps * part / count, end_step = job.steps * (part + 1) / count;
    job.origin += first_step * kTileKeys, job.steps = end_step - first_step;
    job.part_row = (slot + 1) * kTileRows - 64;
    return job;
  }
};
