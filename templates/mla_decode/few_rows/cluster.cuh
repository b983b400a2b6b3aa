// Merges a job through the shared memory of a cluster. It follows the constants and Shared of few_rows.
#pragma once

// What each block of the cluster has staged.
struct ClusterParts {
  Shared& shared;

  struct Column {
    const Tally* tallies;
    const u32* words;
    int first;

    __device__ bool overlaps(const void*, const void*) const { return false; }
    __device__ Tally tally(int part) const { return *in_block(tallies, part); }
    template <int kCount>
    __device__ Words<kCount> load(int i, int) const {
      return *in_block(reinterpret_cast<const Words<kCount>*>(words), first + i);
    }
  };
  __device__ Column column(int row, int word, int first) const {
    return {&shared.tallies[row], &shared.staged[word / 32].at(row, word / 4 % 8).x + word % 4, first};
  }
};

// The scoring warpgroup meets this one at the first barrier. To exit counts as arriving.
__device__ inline void merge_cluster(Shared& shared, const Schedule& schedule, const Destination& to) {
  const Call& call = schedule.call;
  const MergeTask task = {call.workers,    to.sequence,  to.first_row,      to.rows,
                          schedule.worker, call.workers, call.score_scale()};
  sync_cluster();
  reinterpret_cast<Merger<4>&>(shared.q).run(call, ClusterParts{shared}, task);
  arrive_at_cluster();  // peers may still be reading this block's part
  wait_for_cluster();
}
