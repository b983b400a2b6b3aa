// How the value warps of many_rows fill its ring from a list. It follows scaled.cuh.
#pragma once

// What goes into the ring next. Every value warp keeps a copy.
struct Loader {
  int job, token, step, end;  // with no step left, the seam before job + 1 is next
  int entry, first_lane;      // the lanes hold the warp's entries of four steps, and the next step's begin at that lane
  int slots[2];               // of this thread's two keys of the next step. Padding is negative.

  __device__ bool has_more(const Schedule& schedule) const { return step < end || job <= schedule.last_job(); }

  // Not in the turn before, because ptxas would wait for the load at the head of the loop.
  __device__ void begin_turn(const Schedule& schedule) {
    if (first_lane == 32 && step < end) look_up(schedule);
  }

  // Does what needs no free stage, while the warp would only wait.
  __device__ void prepare(Shared& shared, const Call& call, int stage) {
    if (step >= end) return;
    const bool is_held = call.holds(entry, step * kKeys + first_key() + fresh_lane() % kWarpKeys, call.kv_len);
    const u32 marks = __ballot_sync(kAllLanes, is_held) >> first_lane;
    for (int set = 0; set < 2; ++set) {
      slots[set] = __shfl_sync(kAllLanes, is_held ? entry : -1, first_lane + key_in_warp(set));
    }
    if (fresh_lane() == 0) reinterpret_cast<char*>(&shared.held_keys[stage])[first_key() / 8] = marks;
    __syncwarp();
  }

  // Gives whether it was a step.
  __device__ bool load(Shared& shared, const Schedule& schedule, const TensorMap&, Position at, bool) {
    const Call& call = schedule.call;
    const bool is_step = step < end;
    if (is_step) {
      gather_step(shared, call, at.stage);
      step += schedule.stride(), first_lane += kWarpKeys;
    } else {
      free_stage(shared, at.stage);
      if (++job <= schedule.last_job()) {
        token = schedule.sequence(job), step = schedule.first_step(job), end = schedule.end_step(job, call.kv_len);
        look_up(schedule);
        prefetch_line(call.entry_of(token, step * kKeys + 32 * (held(threadIdx.x) - 128)));  // for later look-ups
        copy_queries(shared.ring[at.stage], schedule, job, token);
      }
      if (kPaired) shared.drained[at.stage].wait(at.parity ^ 1);  // keeps the two blocks within a turn of each other
    }
    if (!kScaledRows || !is_step) {
      for (Barrier& part : shared.filled[at.stage]) part.hold_for_copies();
      announce_filled(shared, at.stage);
    }
    return is_step;
  }

 private:
  __device__ void look_up(const Schedule& schedule) {
    const int own_step = step + fresh_lane() / kWarpKeys * schedule.stride();
    entry = schedule.call.page(token, own_step * kKeys + first_key() + fresh_lane() % kWarpKeys);
    first_lane = 0;
  }

  // From all the value warps, once they have used it.
  static __device__ void free_stage(Shared& shared, int stage) {
    sync_threads<kValueBarrier, 32 * kValueWarps>();
    if (kPaired && held(threadIdx.x) == 128) shared.drained[stage].arrive_in_block(partner());
    __syncwarp();
  }

  __device__ void gather_step(Shared& shared, const Call& call, int stage) const {
    free_stage(shared, stage);
#pragma unroll
    for (int set = 0; set < 2; ++set) {
      const int row = first_key() + key_in_warp(set);
      const uint4* from = reinterpret_cast<const uint4*>(call.cache_row(max(slots[set], 0), 0));
      if constexpr (kScaledRows) copy_scaled(shared.ring[stage], row, set, from, slots[set] >= 0);
      else copy_row<kEvictFirst>(shared.ring[stage], row, from, from + kRowVectors, slots[set] >= 0);
    }
    __syncwarp();  // lets the compiler keep the loop's state in uniform registers
  }
};
