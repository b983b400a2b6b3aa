// Merges the parts of a job, in a fixed order: in a second kernel, or across a cluster.
//
// A warp takes a piece of one row, and has all its loads in flight at once. The more parts there are, the more warps
// share a piece, and the narrower it is. So each part's blocks can merge an equal share of its job, and a long sequence
// among short ones takes no longer than any other. Every address is worked out before the parts are ready.
#pragma once
#include "mla_decode/schedule.cuh"

constexpr int kMostParts = 136, kMergeWarps = 8;
constexpr int kRowWords = 4 * kRowVectors;

// The parts in scratch. They are read from L2, because this kernel starts while they are still being written.
struct SlotParts {
  const Call& call;
  Sharing sharing;

  // One row's tallies, and a place in it in the parts from `first` on.
  struct Column {
    const Tally* tallies;
    const u32 *words, *first_words;

    __device__ bool overlaps(const void* out, const void* lse) const {
      return out == words || out == first_words || lse == tallies;
    }
    __device__ Tally tally(int part) const {
      return __builtin_bit_cast(Tally, Words<2>::load_in_order(tallies + Sharing{}.slot(part)));
    }
    template <int kCount>
    __device__ Words<kCount> load(int i, int offset) const {
      return Words<kCount>::load_in_order((i ? words + i * kSlotStride * kRowWords : first_words) + offset);
    }
  };
  __device__ Column column(int row, int word, int first) const {
    const Scratch scratch = {call};
    const auto words = [&](int slot) { return &scratch.output(slot, row)->x + word; };
    const int start = kSlotStride * sharing.first_worker;
    return {scratch.tallies(row) + start, words(start + kSlotStride * first), words(sharing.slot(first))};
  }
};

// What to merge, and which of the blocks that do it this one is.
struct MergeTask {
  int parts, sequence, first_row, rows, block, blocks;
  float scale;
};

// Lies in shared memory, and is run by kWarps whole warps in a row.
template <int kWarps>
struct Merger {
  static constexpr int kWideLoads = 9, kBarrier = 4;
  float2 outputs[4][32 * kWarps];
  float sums[kWarps];

  template <class Parts>
  __device__ void run(const Call& call, const Parts& parts, const MergeTask& task) {
    constexpr int kNarrowLoads = kWarps < kMergeWarps ? 32 : kMostParts / kWarps, kNarrowWords = kRows > 16 ? 2 : 1;
    const bool has_idle_blocks = task.rows * kRowWords <= task.blocks * 32 * kNarrowWords;
    if (kRows == 64 && task.parts <= 4) run<2, 4, 4>(call, parts, task);
    else if (task.parts <= kWideLoads * kWarps && !has_idle_blocks) run<1, 4, kWideLoads>(call, parts, task);
    else run<1, kWarps < kMergeWarps ? 1 : kNarrowWords, kNarrowLoads>(call, parts, task);
  }

 private:
  // From each of up to kLoads parts, a lane takes kTurns times kWords pairs of channels.
  template <int kTurns, int kWords, int kLoads, class Parts>
  __device__ void run(const Call& call, const Parts& parts, const MergeTask& task) {
    constexpr int kTurnWords = 32 * kWords, kRowPieces = kRowWords / (kTurns * kTurnWords);
    constexpr int kGroup = kLoads > 4 ? 4 : 2, kMostSharers = kTurns > 1 ? 1 : kWarps;
    const int warp = warp_index() % kWarps, lane = lane_index(), pieces = task.rows * kRowPieces;
    int shift = 0;  // 2^shift warps share a piece: as many as its parts need, or more if they would be idle
    for (int sharers = 1; sharers < kMostSharers; sharers *= 2) {
      shift +=
          sharers * kLoads < task.parts || (2 * sharers * pieces <= task.blocks * kWarps && 8 * sharers <= task.parts);
    }
    const int sharer = warp & (1 << shift) - 1, each = (task.parts - 1 >> shift) + 1;
    const int first = sharer * each, own = min(task.parts - first, each);
#pragma unroll 1
    for (int start = task.block * kWarps >> shift; start < pieces; start += task.blocks * kWarps >> shift) {
      const u32 piece = min(start + (warp >> shift), pieces - 1), row = piece / kRowPieces;
      const int word = (piece % kRowPieces * 32 + lane) * kWords;
      const auto column = parts.column(row, word, first);
      u32* out = &call.out_row(task.sequence, task.first_row + row)->x + word;
      float* lse = call.lse_of(task.sequence, task.first_row + row);
      if (column.overlaps(out, lse)) __nanosleep(0);  // a use, or ptxas puts the addresses off until after the wait
      wait_for_previous_kernel();

      Words<kWords> loaded[kLoads][kTurns] = {};
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        for (int turn = 0; turn < kTurns; ++turn) {
          if (i < own) loaded[i][turn] = column.template load<kWords>(i, turn * kTurnWords);
        }
      }
      const Tally tally = lane < own ? column.tally(first + lane) : Tally{kMinusInfinity, 0.f};
      float tops[cdiv(kLoads * kWarps, 32)];
#pragma unroll
      for (int i = 0; i < cdiv(kLoads * kWarps, 32); ++i) {
        tops[i] = 32 * i + lane < (shift ? task.parts : 0) ? column.tally(32 * i + lane).top : kMinusInfinity;
      }
      Tally total = {tally.top, 0.f};
      for (float top : tops) total.top = fmaxf(total.top, top);
      total.top = max_of_warp(total.top);
      const float weights = softmax_weight(tally.top, finite_top(total.top), task.scale) * tally.sum;
      float2 merged[kTurns * kWords] = {};
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        if (i % kGroup == 0 && i >= own) break;
        const float weight = __shfl_sync(kAllLanes, weights, i);
        total.sum += weight;
#pragma unroll
        for (int w = 0; w < kTurns * kWords; ++w) {
          const float2 values = unpack<kDtype>(loaded[i][w / kWords].at[w % kWords]);
          merged[w].x += weight * values.x, merged[w].y += weight * values.y;
        }
      }

      if (shift) add_sharers(merged, total.sum, warp, sharer ? 0 : 1 << shift);
      if (sharer == 0 && start + (warp >> shift) < pieces) {
        const float inverse = divide_or_zero(1.f, total.sum);
        Words<kWords> results[kTurns];
        for (int w = 0; w < kTurns * kWords; ++w) {
          results[w / kWords].at[w % kWords] = pack<kDtype>(merged[w].x * inverse, merged[w].y * inverse);
        }
        for (int turn = 0; turn < kTurns; ++turn)
          reinterpret_cast<Words<kWords>&>(out[turn * kTurnWords]) = results[turn];
        if (word == 0) *lse = total.lse(task.scale);
      }
      if (shift) sync_threads<kBarrier, 32 * kWarps>();
    }
  }

  // Adds what the `count` warps from this one on have summed. It is 0 or a power of two.
  template <int kWords>
  __device__ void add_sharers(float2 (&merged)[kWords], float& sum, int warp, int count) {
    const int thread = 32 * warp + lane_index();
    for (int w = 0; w < kWords; ++w) outputs[w][thread] = merged[w];
    if (lane_index() == 0) sums[warp] = sum;
    sync_threads<kBarrier, 32 * kWarps>();
#pragma unroll
    for (int i = 1; i < kWarps; ++i) {
      if ((i & i - 1) == 0 && i >= count) break;
      sum += sums[warp + i];
#pragma unroll
      for (int w = 0; w < kWords; ++w)
        merged[w].x += outputs[w][thread + 32 * i].x, merged[w].y += outputs[w][thread + 32 * i].y;
    }
  }
};

// The second kernel. Its grid is (slots of one sequence if dealt, or else all; blocks for each; sequences if dealt).
// The attention kernel has waited for its inputs, published its slots and fenced before it lets this one start, so only
// the parts need the wait. One block always waits, so that this kernel never ends before that one.
__device__ inline void merge_slots(const Call& call) {
  __shared__ Merger<kMergeWarps> merger;
  const int slot = blockIdx.x;
  let_next_kernel_start();
  const float scale = call.score_scale<kL2>();
  const Sharing sharing = kBalanced ? Scratch{call}.sharing(slot) : dealt_sharing<kL2>(call, blockIdx.z);
  const int part = kBalanced ? slot / kSlotStride - sharing.first_worker : slot;
  if (sharing.parts > 1 && part < sharing.parts) {
    const int sequence = kBalanced ? call.sequence(sharing.job) : sharing.job;
    const int first_row = kBalanced ? call.first_row(sharing.job) : 0, rows = min(call.rows - first_row, call.job_rows);
    const int block = part + sharing.parts * blockIdx.y, blocks = sharing.parts * gridDim.y;
    merger.run(call, SlotParts{call, sharing}, {sharing.parts, sequence, first_row, rows, block, blocks, scale});
  }
  if (blockIdx.x + blockIdx.y + blockIdx.z == 0) wait_for_previous_kernel();
}
