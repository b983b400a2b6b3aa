// Divides the work on the device, from the real lengths. It uses Call, kBalanced, kStartCost, kSplitCost and kMerge.
//
// A job is `job_rows` query rows of one sequence, which has `groups` of them. A worker is a team of blocks, one for
// each kRows rows of a job, that read the same keys at the same time. A segment is a worker's part of one job.
//
// Dealt      Each job has `workers` of its own, which take its steps in turn. Nothing waits for the lengths.
// Balanced   All jobs lie end to end, each as long as its steps plus kStartCost, and each worker takes an equal
//            stretch. Only its first and last segments can be parts of a job, so two slots of scratch are enough.
#pragma once

enum Merge { kSecondKernel = 0, kCluster = 2 };

constexpr int kNoSlot = -1, kSlotStride = kBalanced ? 2 : 1;

// A job and the workers that share it.
struct alignas(16) Sharing {
  int job, first_worker, parts;
  int step;  // where one worker's stretch begins or ends in it

  __device__ int slot(int part) const { return kSlotStride * (first_worker + part) + (kBalanced && part == 0); }
};

// The scratch buffer, in order. A slot holds one part of a job: its normalised output and its tallies.
struct Scratch {
  const Call& call;

  __device__ uint4* output(int slot, int row) const {
    return call.scratch + u32(row * call.slots + slot) * kRowVectors;
  }
  __device__ Sharing* sharings() const { return reinterpret_cast<Sharing*>(output(0, call.job_rows)); }
  __device__ Sharing sharing(int slot) const {
    return __builtin_bit_cast(Sharing, __ldcg(reinterpret_cast<const int4*>(sharings() + slot)));
  }
  __device__ Tally* tallies(int row) const {
    return reinterpret_cast<Tally*>(sharings() + call.slots) + row * call.slots;
  }
};

// A cluster waits for all its blocks anyway. Otherwise a dealt job has no more parts than steps.
template <Source kSource = kAnyCache>
__device__ inline Sharing dealt_sharing(const Call& call, int sequence) {
  const int steps = kMerge == kCluster ? call.workers : cdiv(call.length<kSource>(sequence), kKeys);
  return {sequence, sequence * call.workers, max(min(steps, call.workers), 1)};
}

// From a whole warp. The most workers with which every stretch of equal jobs ends where a job does, or every job where
// a stretch does. If there is no such number nearby, all of them.
__device__ inline u32 workers_for_equal(u32 jobs, u32 workers) {
  const u32 fewer = workers - min(u32(lane_index()), workers - 1);
  const u32 fitting = __ballot_sync(kAllLanes, max(jobs, fewer) % min(jobs, fewer) == 0);
  return fitting ? workers + 1 - __ffs(fitting) : workers;
}

// What a balanced worker knows of its stretch: both ends. It lies in shared memory.
struct Stretch {
  Sharing first, last;

  // From one warp for each end. Positions are multiplied by the number of workers, so that the ends are whole.
  __device__ void find_end(const Call& call, u32 worker, bool is_last) {
    const int lane = lane_index(), each = cdiv(call.batch, 32);
    const int from = min(lane * each, call.batch), to = min(from + each, call.batch);
    const auto cost_at = [&](int length) { return u32(cdiv(call.usable(length), kKeys) + kStartCost); };
    const auto cost_of = [&](int sequence) { return cost_at(call.stated_length(sequence)); };
    const int first_length = call.stated_length_now(min(from, call.batch - 1));
    const u32 jobs = call.batch * call.groups, if_even = held(workers_for_equal(jobs, call.workers));
    u32 own = 0;
#pragma unroll 4
    for (int sequence = from + 1; sequence < to; ++sequence) own += cost_of(sequence);
    const u32 first_cost = cost_at(first_length);
    if (from < to) own += first_cost;
    const u32 running = running_sum(own);
    const u32 total = __reduce_add_sync(kAllLanes, own) * call.groups;
    const bool looks_even = __all_sync(kAllLanes, own * jobs == (to - from) * total);
    // Idle workers are worth it if each stretch grows by at most 4%, or by the kSplitCost steps that a split job costs.
    const u32 workers = call.workers, idle = workers - if_even;
    const bool pays = 25 * idle <= workers || idle * total <= kSplitCost * workers * if_even;
    const u32 busy = min(looks_even && pays ? if_even : workers, max(total - jobs * kStartCost, jobs));
    const u32 position = total * (worker + is_last), inside = position - is_last, unit = call.groups * busy;
    Sharing& end = is_last ? last : first;
    u32 start = (running - own) * unit;
    if (worker >= busy) {
      if (lane == 0) end = {is_last ? -1 : 0, int(worker)};
    } else if (inside - start < own * unit) {
      int sequence = from;
      u32 cost = first_cost;
      for (; inside - start >= cost * unit; cost = cost_of(++sequence)) start += cost * unit;
      const u32 span = cost * busy, group = call.groups > 1 ? (inside - start) / span : 0;
      start += group * span;
      const u32 first_worker = start / total, last_worker = (start + span - 1) / total;
      // Neighbours work this out from the same numbers, so they agree however it rounds.
      const int steps = cost - kStartCost, near = __float2int_rn(__fdividef(position - start, span) * steps);
      const int step = position - start == span ? steps : min(near, steps);
      end = {int(sequence * call.groups + group), int(first_worker), int(last_worker - first_worker + 1), step};
    }
  }

  // Tells the merge kernel what a worker's two slots hold. That kernel reads it from L2 without the dependency
  // wait, so it may be let start only after this fence.
  __device__ void publish(const Call& call, int worker) const {
    Sharing* sharings = Scratch{call}.sharings() + kSlotStride * worker;
    sharings[0] = first.first_worker != worker ? first : Sharing{};
    sharings[1] = last.first_worker == worker ? last : Sharing{};
    __threadfence();
  }
};

// A block's view of the work.
struct Schedule {
  const Call& call;
  const Stretch& stretch;
  int worker, member;

  // From the whole block, once its stretch is known. Gives whether it has any job. Thread 0 fences, so the next kernel
  // may be let start only by a thread that has waited for that one since. A dealt schedule has no slots to publish, but
  // one fence still passes on the inputs that this kernel has waited for. The last worker has the most time for it.
  __device__ bool begin() const {
    constexpr bool kPassesOnInputs = !kBalanced && !kSparse && kMerge == kSecondKernel;
    if (kBalanced && threadIdx.x + member == 0) stretch.publish(call, worker);
    if (kPassesOnInputs && threadIdx.x + member + blockIdx.z == 0 && worker == call.workers - 1) __threadfence();
    return !kBalanced || first_job() <= last_job();
  }

  __device__ int first_job() const { return kBalanced ? stretch.first.job : blockIdx.z; }
  __device__ int last_job() const { return kBalanced ? stretch.last.job : blockIdx.z; }
  __device__ bool move_on(int& job) const { return kBalanced && ++job <= last_job(); }
  __device__ int sequence(int job) const { return kBalanced ? call.sequence(job) : job; }
  __device__ int first_row(int job) const { return (kBalanced ? call.first_row(job) : 0) + member * kRows; }

  __device__ int first_step(int job) const { return !kBalanced ? worker : job == first_job() ? stretch.first.step : 0; }
  __device__ int stride() const { return kBalanced ? 1 : call.workers; }
  __device__ int end_step(int job, int length) const {
    return kBalanced && job == last_job() ? stretch.last.step : cdiv(length, kKeys);
  }

  __device__ Sharing sharing(int job) const {
    if constexpr (!kBalanced) return dealt_sharing(call, job);
    return job == first_job() ? stretch.first : job == last_job() ? stretch.last : Sharing{job, worker, 1};
  }
};

// Where a block's rows of one segment go: into the result if the job is whole, and otherwise into a slot.
struct Destination {
  const Call& call;
  int sequence, first_row, first_slot_row, slot, rows;

  __device__ Destination(const Schedule& schedule, int job)
      : call(schedule.call), sequence(schedule.sequence(job)), first_row(schedule.first_row(job)),
        first_slot_row(schedule.member * kRows) {
    const Sharing sharing = schedule.sharing(job);
    const int part = schedule.worker - (kBalanced ? sharing.first_worker : 0);
    slot = sharing.parts > 1 ? sharing.slot(part) : kNoSlot;
    rows = part < sharing.parts ? min(call.rows - first_row, kRows) : 0;
  }

  // Of every `stride`-th row from `row` on.
  template <int kCount>
  __device__ void find_outputs(uint4* (&outputs)[kCount], int row, int stride) const {
    if (slot == kNoSlot) {
      for (int i = 0; i < kCount; ++i) outputs[i] = call.out_row(sequence, first_row + row + i * stride);
    } else {
      for (int i = 0; i < kCount; ++i) outputs[i] = Scratch{call}.output(slot, first_slot_row + row + i * stride);
    }
  }
  __device__ void store(int row, Tally tally, float scale) const {
    if (row >= rows) return;
    if (slot == kNoSlot) *call.lse_of(sequence, first_row + row) = tally.lse(scale);
    else Scratch{call}.tallies(first_slot_row + row)[slot] = tally;
  }
};
