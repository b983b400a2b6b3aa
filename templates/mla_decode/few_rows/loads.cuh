// The last warpgroup of few_rows and of widening, which fills the ring. It follows the template's constants and Shared.
#pragma once

// A dealt block has looked up its first `pages` and its `length` already.
__device__ inline void fill_ring(Shared& shared, const Schedule& schedule, Pages pages, int length) {
  const Call& call = schedule.call;
  const int first_key = Pages::key(0, 0), vector = threadIdx.x % 8;
  Position at;
  int job = schedule.first_job();
  do {
    const int sequence = schedule.sequence(job);
    int step = schedule.first_step(job);
    if (kBalanced) pages.look_up(call, sequence, step), length = call.length(sequence);
    const int end = schedule.end_step(job, length);
#pragma unroll 1
    for (; step < end; at.advance<kStages>()) {
      const char* rows[kLoadedKeys];
      bool inside[kLoadedKeys];
#pragma unroll
      for (int j = 0; j < kLoadedKeys; ++j) {
        inside[j] = call.holds(pages.of_key[j], Pages::key(step, j), length);
        rows[j] = call.cache_row(inside[j] ? pages.of_key[j] : 0, Pages::key(step, j)) + 16 * vector;
      }
      step += schedule.stride();
      pages.look_up(call, sequence, step);  // ahead of the copies, which would delay it
      shared.drained[at.stage].wait(at.parity ^ 1);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
#pragma unroll
        for (int j = 0; j < kLoadedKeys; ++j) copy_key(shared.ring[at.stage], part, first_key, j, rows[j], inside[j]);
        shared.filled[at.stage][part].arrive_after_copies();
      }
    }
  } while (schedule.move_on(job));
  commit_copies();
  wait_for_copies<0>();
}
