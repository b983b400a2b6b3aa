// The computing warps of layer/whole: their end of the ring, and a projection. The weights are the 16-row mma operand.
// Of each row of a piece, lane 4 * g + q of warp w has the 16 bytes from 128 * w + 16 * q on, and those 64 further.
#pragma once

struct Worker {
  Shared& shared;
  const Call& call;
  const int warp;
  Position at;

  __device__ void sync() const { sync_threads<1, 32 * kWarps>(); }

  // The addresses of the next `count` pieces, once they have landed. The first stands in for any beyond those.
  template <int kMost>
  __device__ void take(u32 (&pieces)[kMost], int count) const {
    bool have_landed;
    do {
      have_landed = true;
#pragma unroll
      for (int i = 0; i < kMost; ++i) {
        const Position own = ahead(i < count ? i : 0);
        pieces[i] = shared_address(shared.slots[own.stage]);
        have_landed &= shared.filled[own.stage].has_ended(own.parity);
      }
    } while (!__all_sync(kAllLanes, have_landed));
  }

  // `used` depends on each load from those pieces. An arrival can overtake loads that are queued behind polls.
  // Every thread arrives, here and after a copy, as racecheck does not accept one lane for its warp.
  template <int kMost>
  __device__ void release(const u32 (&)[kMost], int count, u32 used) {
#pragma unroll
    for (int i = 0; i < kMost; ++i) {
      if (i < count) shared.freed[ahead(i).stage + (used & call.zero)].arrive();
    }
    at = ahead(count);
  }

 private:
  __device__ Position ahead(int count) const {
    const bool wraps = at.stage + count >= kSlots;
    return {at.stage + count - wraps * kSlots, at.parity ^ wraps};
  }
};

// From the computing warps: the scales of all blocks that a share touches.
__device__ inline void copy_scales(float (&to)[kMostScales], const float* global, const Share& share) {
  const int blocks = share.row_bytes / kBlock, entry = share.first / kBlock * blocks + threadIdx.x;
  Scales{global, 0, 1}.copy(to + threadIdx.x, 0, entry, entry < cdiv(share.end, kBlock) * blocks);
}

// A projection's input.
struct Source {
  const Element* global;
  i64 stride;
  bool is_mail;

  static __device__ Source of(const u32* words, int stride) {
    return {reinterpret_cast<const Element*>(words), stride, true};
  }
};

// A warp's columns of the tokens, in a round of kRound channels. A lane has kTokens vectors of one token's step.
template <int kBytes>
struct Round {
  static constexpr int kSteps = kRound * kBytes / kStepBytes, kStepVectors = 32 / kSteps;
  static constexpr int kStepLanes = kStepVectors / kTokens;
  using Norm = uint4[kTokens][2];
  const Element* row;  // those past the last token repeat it
  int left;            // of the row's channels, from this lane's on
  Inbox<uint4, kTokens> inbox;

  static __device__ int token() { return lane_index() / (32 / kTokens); }
  static __device__ int step() { return lane_index() / kStepLanes % kSteps; }
  static __device__ int channel(int warp, int i) {
    return (step() * kStepBytes + 128 * warp) / kBytes + 8 * (i * kStepLanes + lane_index() % kStepLanes);
  }

  __device__ Round(const Worker& w, const Source& source, int width)
      : row(source.global + min(token(), w.call.tokens - 1) * source.stride + channel(w.warp, 0)),
        left(width - channel(w.warp, 0)) {
    inbox.ask(wanted());
  }

  __device__ auto wanted() const {
    return [this](int i) { return Wanted{row + 8 * i * kStepLanes, left > 0}; };
  }

  static __device__ void load_norm(const Worker& w, Norm& weights) {
#pragma unroll
    for (int i = 0; i < 2 * kTokens; ++i) {
      const int first = channel(w.warp, i / 2) + i % 2 * 4;
      weights[i / 2][i % 2] = load_vector(w.call.q_norm + first, first < w.call.rank);
    }
  }

  // From all computing warps, in a first round that has whole rows.
  __device__ void norm(const Worker& w, const Norm& weights) {
    u32* pairs = &inbox.at[0].x;
    float2 sums[2] = {};
#pragma unroll
    for (int i = 0; i < 4 * kTokens; ++i) {
      const float2 pair = unpack<kDtype>(pairs[i]);
      sums[i % 2] = {fmaf(pair.x, pair.x, sums[i % 2].x), fmaf(pair.y, pair.y, sums[i % 2].y)};
    }
    float4(&squares)[2] = w.shared.squares[token()];
    const float own = sum_of_lanes<1, 32 / kTokens>((sums[0].x + sums[0].y) + (sums[1].x + sums[1].y));
    if (lane_index() % (32 / kTokens) == 0) (&squares[0].x)[w.warp] = own;
    const float inverse_rank = __fdividef(1.f, w.call.rank);
    w.sync();
    const float4 all = squares[0] + squares[1];
    const float factor = rsqrtf(((all.x + all.y) + (all.z + all.w)) * inverse_rank + w.call.eps);
#pragma unroll
    for (int i = 0; i < 4 * kTokens; ++i) {
      const float2 pair = unpack<kDtype>(pairs[i]), by = reinterpret_cast<const float2*>(weights)[i];
      pairs[i] = pack<kDtype>(pair.x * factor * by.x, pair.y * factor * by.y);
    }
  }

  // Leaves the round in the warp's own room, with e4m3 values as fp16, and asks for the next.
  __device__ void lay_out(const Worker& w) {
    __syncwarp();
    if constexpr (kBytes == 1) {
      u32 codes[2 * kTokens];
      const auto& fours = reinterpret_cast<uint2(&)[2 * kTokens]>(inbox.at);
      const float scale = quantize_block<kDtype>(fours, codes, w.call.ue8m0);
      if (lane_index() % kStepLanes == 0) w.shared.token_scales[w.warp][step()][token()] = scale;
#pragma unroll
      for (int i = 0; i < kTokens; ++i) inbox.at[i] = widen(codes[2 * i], codes[2 * i + 1]);
    }
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      laid_out(w, token(), step() * kStepVectors + i * kStepLanes + lane_index() % kStepLanes) = inbox.at[i];
    }
    __syncwarp();
    row += kRound, left -= kRound;
    inbox.ask(wanted());
  }

  // The columns that this lane has of the weights in one of the round's steps, as runs of four.
  static __device__ void take(const Worker& w, int step, uint2 (&fours)[8 / kBytes]) {
#pragma unroll
    for (int i = 0; i < 4 / kBytes; ++i) {
      const int own = kBytes == 1 ? i / 2 * 8 + lane_index() % 4 * 2 + i % 2 : 4 * i + lane_index() % 4;
      const uint4 vector = laid_out(w, lane_index() / 4 % kTokens, step * kStepVectors + own);
      fours[2 * i] = {vector.x, vector.y}, fours[2 * i + 1] = {vector.z, vector.w};
    }
  }

 private:
  // Two tokens that are read together lie on different banks.
  static __device__ uint4& laid_out(const Worker& w, int token, int vector) {
    return w.shared.rooms[w.warp].tokens[token][vector ^ token % 2 * (kBytes == 1 ? 1 : 4)];
  }
};

// A lane's part of one piece of weights.
struct Fragment {
  uint4 upper[2], lower[2];

  // Gives bits that depend on each load.
  __device__ u32 load(u32 row) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      upper[half] = load_shared(row + 64 * half), lower[half] = load_shared(row + 64 * half + 8 * kWeightPitch);
    }
    return upper[0].x | upper[1].x | lower[0].x | lower[1].x;
  }

  // The first operand of one mma.
  template <int kBytes>
  __device__ uint4 operand(int i) const {
    const u32 *a = &upper[0].x + kBytes * i, *b = &lower[0].x + kBytes * i;
    if constexpr (kBytes == 2) return {a[0], b[0], a[1], b[1]};
    const uint4 pairs = widen(*a, *b);
    return {pairs.x, pairs.z, pairs.y, pairs.w};
  }
};

// Adds the warps' sums. Warp t has token t, and gives `store(token, row, pair)` two rounded rows in each lane.
template <int kTiles, class Store>
__device__ inline void finish_pass(const Worker& w, const float4 (&sums)[kTiles], int first, int end, Store store) {
  const int lane = lane_index(), token = lane % 4 * 2;
  auto& own = w.shared.rooms[w.warp].sums;
  __syncwarp();
#pragma unroll
  for (int t = 0; t < kTiles; ++t) {
    const int row = 16 * t + lane / 4;
    if (token < kTokens) own[token][row] = sums[t].x, own[token][row + 8] = sums[t].z;
    if (token + 1 < kTokens) own[token + 1][row] = sums[t].y, own[token + 1][row + 8] = sums[t].w;
  }
  w.sync();
  if (w.warp < w.call.tokens && lane < 8 * kTiles && first + 2 * lane < end) {
    float2 total = {};
#pragma unroll
    for (const Room& room : w.shared.rooms) {
      const float2 pair = reinterpret_cast<const float2*>(room.sums[w.warp])[lane];
      total = {total.x + pair.x, total.y + pair.y};
    }
    store(w.warp, first + 2 * lane, pack<kDtype>(total.x, total.y));
  }
  w.sync();
}

// A step's weights wait in registers for their round. With `norm`, the input is normed if the model has q_a_proj.
template <int kBytes, int kTiles, class Store>
__device__ inline void project(Worker& w, const Share& share, const float* scales, const Source& source, Store store,
                               const typename Round<kBytes>::Norm* norm = nullptr) {
  const int lane = lane_index(), own_bytes = lane / 4 * kWeightPitch + 128 * w.warp + lane % 4 * 16;
  const int blocks = share.row_bytes / kBlock;
#pragma unroll 1
  for (int pass = share.first; pass < share.end; pass += 16 * kTiles) {
    const int tiles = min(cdiv(share.end - pass, 16), kTiles);
    Round<kBytes> round(w, source, share.row_bytes / kBytes);
    u32 row_scales[2 * kTiles];  // where those of each 8 rows start
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      row_scales[i] = held((u32(min(pass + 8 * i, share.end - 1)) / kBlock - u32(share.first) / kBlock) * blocks);
    }
    float4 sums[kTiles] = {};
#pragma unroll 1
    for (int step = 0; step * kWarps < blocks; ++step) {
      const int own = step % round.kSteps, block = step * kWarps + w.warp;
      u32 pieces[kTiles], used = 0;
      Fragment weights[kTiles];
      w.take(pieces, tiles);
#pragma unroll
      for (int t = 0; t < kTiles; ++t) used |= weights[t].load(pieces[t] + own_bytes);
      w.release(pieces, tiles, used);
      if (own == 0) {
        if (source.is_mail) round.inbox.await(round.wanted());
        if (norm && w.call.rank) round.norm(w, *norm);
        round.lay_out(w);
      }
      uint2 fours[8 / kBytes];
      round.take(w, own, fours);
      if (block < blocks) {
        constexpr int kChains = 4 / kTiles;
        float4 chains[kChains][kTiles] = {};
#pragma unroll
        for (int i = 0; i < 8 / kBytes * kTiles; ++i) {
          const uint2 x = fours[i / kTiles];
          const uint4 a = weights[i % kTiles].template operand<kBytes>(i / kTiles);
          mma<kBytes == 1 ? Dtype::fp16 : kDtype>(chains[i / kTiles % kChains][i % kTiles], a, x.x, x.y);
        }
#pragma unroll
        for (int t = 0; t < kTiles; ++t) {
          float4 part = chains[0][t];
          for (int i = 1; i < kChains; ++i) part = part + chains[i][t];
          if constexpr (kBytes == 1) {
            const float2 by = reinterpret_cast<const float2*>(w.shared.token_scales[w.warp][own])[lane % 4];
            const float upper = scales[row_scales[2 * t] + block], lower = scales[row_scales[2 * t + 1] + block];
            sums[t] = {fmaf(part.x, by.x * upper, sums[t].x), fmaf(part.y, by.y * upper, sums[t].y),
                       fmaf(part.z, by.x * lower, sums[t].z), fmaf(part.w, by.y * lower, sums[t].w)};
          } else {
            sums[t] = sums[t] + part;
          }
        }
      }
    }
    finish_pass(w, sums, pass, share.end, store);
  }
}
