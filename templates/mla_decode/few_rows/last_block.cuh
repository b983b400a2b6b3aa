// Merges a job in the block that ends last. It follows the constants and Shared of few_rows.
#pragma once

// Counts this part as ended, and merges the job if it was the last.
__device__ inline void merge_if_last(Shared& shared, const Schedule& schedule, int job, const Destination& to) {
  const Call& call = schedule.call;
  const Sharing sharing = schedule.sharing(job);
  if (to.slot == kNoSlot || to.rows <= 0) return;
  sync_threads<kValueBarrier, 128>();
  if (threadIdx.x % 128 == 0) {
    int* counter = Scratch{call}.counters() + sharing.first_worker * gridDim.y + schedule.member;
    __threadfence();
    shared.parts_ended = 1 + atomicAdd(counter, 1);
    __threadfence();
  }
  sync_threads<kValueBarrier, 128>();
  if (shared.parts_ended < sharing.parts) return;
  const MergeTask task = {sharing.parts, to.sequence, to.first_row, to.rows, 0, 1, call.score_scale()};
  reinterpret_cast<Merger<4>&>(shared.staged).run(call, SlotParts{call, sharing, to.first_slot_row}, task);
}

// Scratch comes with junk in it. There is a counter for each block of `attend`.
extern "C" __global__ void clear_counters(DECODE_PARAMETERS) {
  const Call call = DECODE_CALL;
  let_next_kernel_start();
  wait_for_previous_kernel();
  for (int i = threadIdx.x; i < call.slots * cdiv(call.job_rows, kRows); i += blockDim.x)
    Scratch{call}.counters()[i] = 0;
}
