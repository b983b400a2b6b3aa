// Lists a block's scores that reach the cut, strikes out the rivals that lose, and stores the rest.
// It follows the template's constants.
#pragma once
#include "topk_indices/access.cuh"
#include "topk_indices/census.cuh"
#include "topk_indices/grades.cuh"

constexpr int kWarps = kThreads / 32;

// The entries of a block's list, and the rivals among them.
struct Listed {
  int entries, rivals;
};

// Lies in shared memory. The entries are `positions`, in ascending order. The whole block calls each method.
struct alignas(16) Shortlist {
  __device__ void prepare() {
    static_assert(kStruckWords % 4 == 0 && kThreads >= kStruckWords / 4, "a thread clears four words");
    if (threadIdx.x < kStruckWords / 4) reinterpret_cast<uint4*>(struck)[threadIdx.x] = {};
    if (threadIdx.x > 0) return;
    struck_before = 0;
    if constexpr (kCluster > 1) delivered.init(1);
  }

  // `own` starts at `first_position`. Its first piece is in `grades`, and grade_again(piece) puts a later one there.
  template <class GradeAgain>
  __device__ Listed fill(int* positions, Stretch own, int first_position, Grades grades, Cut cut,
                         GradeAgain grade_again) {
    const bool ranks = cut.needs_ranking();
    const int quota = max(cut.listed_rivals() - cut.rivals_before, 0);
    if (ranks && threadIdx.x < 4 * kJudges) keys[cut.rivals + threadIdx.x] = 0;
    int sure_so_far = 0, rivals_so_far = 0;
#pragma unroll 1
    for (int piece = 0, step = 0, turn = 0;; turn ^= 1) {
      const int in_piece = step + kRun * threadIdx.x, place = piece + in_piece;
      u32 sure = 0, rivals = 0;
      if (in_piece < grades.room && place < own.end) {
        const Run run(grades, in_piece);
        const u32 real = own.run_mask(place);
        sure = run.above(cut.grade) & real;
        rivals = (run.above(max(cut.grade - 1, 0)) | (cut.grade == 0 ? ~0u : 0)) & real & ~sure;
      }
      const auto [before, all] = scan(__popc(sure) | __popc(rivals) << 16, turn);
      int rival = rivals_so_far + (before >> 16);
      const int entry = sure_so_far + (before & 0xffff) + min(rival, quota);
      u32 marks = sure;
#pragma unroll 1
      for (; rivals && rival < quota; rivals &= rivals - 1, ++rival) {
        const u32 bit = rivals & -rivals;
        if (ranks) rival_entries[rival] = entry + __popc(marks & (bit - 1));
        marks |= bit;
      }
      append(positions + entry, marks, first_position - own.first + place);
      sure_so_far += all & 0xffff, rivals_so_far += all >> 16;

      step += kRun * kThreads;
      if (piece + min(step, grades.room) >= own.end) break;
      if (step >= grades.room) [[unlikely]] {
        piece += grades.room, step = 0;
        grade_again(own.afresh().piece(piece, grades.room));
        __syncthreads();
      }
    }
    __syncthreads();
    return {sure_so_far + min(rivals_so_far, quota), min(rivals_so_far, quota)};
  }

  // Every block gets the keys of all the rivals, in column order, and ranks them.
  __device__ void rank(const int* positions, const float* scores, Listed listed, Cut cut, Team team) {
    share_keys(positions, scores, listed, cut, team);
#pragma unroll 1
    for (int first = warp_index() * (32 / kJudges); first < cut.rivals; first += kThreads / kJudges) {
      const int rival = first + lane_index() / kJudges, judge = lane_index() % kJudges;
      const u32 key = keys[rival];
      // An equal key is ahead if it comes earlier: in this rival's own vector, or in a vector before that.
      const int own_vector = rival & ~3;
      int ahead = own_vector + judge < rival && keys[own_vector + judge] == key;
#pragma unroll 1
      for (int i = 4 * judge; i < cut.rivals; i += 4 * kJudges) {
        const uint4 others = *reinterpret_cast<const uint4*>(keys + i);
        const u32 least = key + (i >= own_vector);
        ahead += (others.x >= least) + (others.y >= least) + (others.z >= least) + (others.w >= least);
      }
#pragma unroll
      for (int bit = 1; bit < kJudges; bit *= 2) ahead += __shfl_xor_sync(kAllLanes, ahead, bit);
      if (judge == 0 && ahead >= cut.wanted) strike(rival - cut.rivals_before, listed);
    }
    __syncthreads();
  }

  // Stores result(position) for each entry that is not struck out. A batch's results are all read before it is stored.
  template <class Result>
  __device__ void store(int* out, const int* positions, Listed listed, Cut cut, Result result) const {
    constexpr int kBatch = kThreads < 256 ? 9 : 2048 / kThreads + 1;  // the usual 2048 picks come with some losers
    const int lane = lane_index();
    const int first_out = cut.above_before + min(cut.rivals_before, cut.listed_rivals()) - struck_before;
    out = held(out);
#pragma unroll 1
    for (int word = warp_index() * kBatch; 32 * word < listed.entries; word += kWarps * kBatch) {
      const int entry = 32 * word + lane, left = held(listed.entries - entry);
      int results[kBatch], skipped = 0;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) results[i] = result(32 * i < left ? positions[entry + 32 * i] : 0);
#pragma unroll 1
      for (int earlier = lane; earlier < word; earlier += 32) skipped += __popc(struck[earlier]);
      int to = first_out + entry - __reduce_add_sync(kAllLanes, skipped);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const u32 losers = struck[word + i], up_to_own = losers << (31 - lane);
        store_word(out + (to - __popc(up_to_own)) + 32 * i, results[i], int(up_to_own) >= 0 && 32 * i < left);
        to -= __popc(losers);
      }
    }
  }

 private:
  static constexpr int kJudges = kThreads == 1024 ? 8 : 4;  // lanes that rank one rival
  static constexpr int kStruckWords = (kMostPicks + kMostRivals) / 32 + 16;  // a batch may reach past the list

  alignas(16) u32 keys[kMostRivals + 4 * kJudges];  // of the team's rivals, and then zeros, which beat none
  unsigned short rival_entries[kMostRivals];        // of this block's
  alignas(16) u32 struck[kStruckWords];             // a bit for each entry
  int struck_before;                                // in the blocks before this one
  u32 warp_sums[2][kWarps];                         // two scans take turns, so that each needs one barrier
  Barrier delivered;

  // The sum over the threads before this one, and over all.
  __device__ uint2 scan(u32 value, int turn) {
    const u32 running = running_sum(value), warp = threadIdx.x / 32;
    if (lane_index() == 31) warp_sums[turn][warp] = running;
    __syncthreads();
    const u32 sum = lane_index() < kWarps ? warp_sums[turn][lane_index()] : 0;
    return {running - value + __reduce_add_sync(kAllLanes, lane_index() < warp ? sum : 0),
            __reduce_add_sync(kAllLanes, sum)};
  }

  // From the last mark down, as the highest bit is the cheaper to find. Two at a time overlap their latencies.
  static __device__ void append(int* entries, u32 marks, int first_position) {
    int* last = entries + __popc(marks) - 1;
#pragma unroll 1
    for (; marks; last -= 2) {
      const int top = 31 - __clz(marks);
      const u32 rest = marks ^ 1u << top;
      const int next = 31 - __clz(rest);
      last[0] = first_position + top;
      if (rest) last[-1] = first_position + next;
      marks = rest & ~(1u << (next & 31));
    }
  }

  __device__ void share_keys(const int* positions, const float* scores, Listed listed, Cut cut, Team team) {
#pragma unroll 1
    for (int i = threadIdx.x; i < listed.rivals; i += kThreads) {
      const u32 key = sort_key(scores[positions[rival_entries[i]]]);
      u32* to = &keys[cut.rivals_before + i];
      if (team.is_alone) {
        *to = key;
      } else if constexpr (kCluster > 1) {
#pragma unroll
        for (int rank = 0; rank < kCluster; ++rank) {
          send(address_in_block(to, rank), key, address_in_block(&delivered, rank));
        }
      }
    }
    if (team.is_alone) {
      __syncthreads();
    } else if constexpr (kCluster > 1) {
      if (threadIdx.x == kThreads - 1) delivered.arrive_expecting(4 * cut.rivals);
      delivered.wait(0);
    }
  }

  // `rival` counts from this block's first.
  __device__ void strike(int rival, Listed listed) {
    if (kCluster > 1 && rival < 0) {
      atomicAdd(&struck_before, 1);
    } else if (rival < listed.rivals) {
      const u32 entry = rival_entries[rival];
      atomicOr(&struck[entry / 32], 1u << entry % 32);
    }
  }
};
