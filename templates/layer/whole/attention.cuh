// A block's part of attention in layer/whole. The query rows are the 16-row mma operand.
//
// Each warp has 64 latent and 8 rotary channels, of the queries and of the output. The warps add their scores through
// shared memory, where warp w then weighs the rows w and w + 8 of each tile. A lane has two keys of one tile there.
#pragma once

constexpr bool kNarrowKeys = kCacheBytes == 1;
constexpr Dtype kMath = kNarrowKeys ? Dtype::fp16 : kDtype;
constexpr int kRowTiles = kRows / 16, kKeyGroups = kStepKeys / 8, kTileLanes = 32 / kRowTiles;

using KeyPieces = u32[kStepPieces];

__device__ inline float cache_scale(const Call& call) {
  return !kNarrowKeys ? 1.f : call.kv_scale ? *call.kv_scale * call.kv_factor : call.kv_factor;
}
// Never zero, which would turn a masked score into NaN.
__device__ inline float score_scale(const Call& call) {
  return fmaxf(call.softmax_scale * kLog2E * cache_scale(call), 0x1p-70f);
}

// Where a step's key lies, for `first` a multiple of 8 and `more` within its piece.
__device__ inline u32 key_address(const KeyPieces& pieces, int first, int more) {
  return pieces[first / kPieceKeys] + (first % kPieceKeys + more) * kKeyPitch;
}

// A lane's channels of one query row or key. The last word is rotary.
using Channels = u32[9];

// Of every eighth query row.
struct Queries {
  Channels rows[2 * kRowTiles];
  float scales[2 * kRowTiles];  // of their scores

  // Rows past the last repeat it.
  __device__ void receive(const Worker& w, int first_row, int end_row) {
    const int lane = lane_index();
    const auto row = [&](int i) { return Mail{w.call}.query(min(first_row + 8 * i + lane / 4, end_row - 1)); };
    const auto rotary_source = [&](int i) { return Wanted{row(i) + kLatent / 2 + 4 * w.warp + lane % 4}; };
    const auto latent_source = [&](int i) { return Wanted{row(i / 2) + 32 * w.warp + i % 2 * 16 + lane % 4 * 4}; };
    Inbox<u32, 2 * kRowTiles> rotary;
    Inbox<uint4, 4 * kRowTiles> latent;
    rotary.ask(rotary_source);
    latent.ask(latent_source);
    rotary.await(rotary_source);
    latent.await(latent_source);
#pragma unroll
    for (int i = 0; i < 2 * kRowTiles; ++i) {
      for (int j = 0; j < 8; ++j) rows[i][j] = (&latent.at[2 * i].x)[j];
      rows[i][8] = rotary.at[i];
      scales[i] = kMath == kDtype ? 1.f : fit_to_keys(rows[i]);
    }
  }

 private:
  // e4m3 widens only to fp16, so bf16 is first multiplied by the power of two that takes its largest value to 2^14.
  static __device__ float fit_to_keys(Channels& pairs) {
    u32 largest = 100 << 7;
    for (const u32 pair : pairs) largest = __vmaxu2(largest, pair & 0x7fff7fff);
    const float top = max_of_lanes<1, 4>(__uint_as_float(max(largest << 16, largest) & 0x7f800000));
    const float scale = fminf(top, 0x1p127f) * 0x1p-14f, factor = __uint_as_float(0x7f000000 - __float_as_uint(scale));
    for (u32& pair : pairs) pair = pack<kMath>(unpack<kDtype>(pair).x * factor, unpack<kDtype>(pair).y * factor);
    return scale;
  }
};

// Of every eighth key of a step.
struct Keys {
  Channels keys[kKeyGroups];

  __device__ Keys(const Worker& w, const KeyPieces& pieces) {
    const int lane = lane_index();
#pragma unroll
    for (int n = 0; n < kKeyGroups; ++n) {
      const u32 latent = key_address(pieces, 8 * n, lane % 8) + 64 * kCacheBytes * w.warp + lane / 8 * 16;
      const u32 rotary = key_address(pieces, 8 * n, lane / 4) + (kLatent + 8 * w.warp + lane % 4 * 2) * kCacheBytes;
      uint4 halves[2] = {load_matrices(latent)};
      u32& last = keys[n][8];
      if constexpr (kNarrowKeys) {
        asm volatile("ld.shared.u16 %0, [%1];" : "=r"(last) : "r"(rotary) : "memory");
        halves[1] = widen(halves[0].z, halves[0].w), halves[0] = widen(halves[0].x, halves[0].y), last = widen(last).x;
      } else {
        asm volatile("ld.shared.u32 %0, [%1];" : "=r"(last) : "r"(rotary) : "memory");
        halves[1] = load_matrices(latent + 64);
      }
      for (int i = 0; i < 8; ++i) keys[n][i] = (&halves[0].x)[i];
    }
  }

  // Leaves the scores over this warp's channels in its room.
  __device__ void score(const Worker& w, const Queries& queries) const {
    const int lane = lane_index();
    float4 s[8] = {};
#pragma unroll
    for (int i = 0; i < 10; i += 2) {
#pragma unroll
      for (int n = 0; n < 8; ++n) {
        const u32 *a = queries.rows[n / kKeyGroups * 2], *b = queries.rows[n / kKeyGroups * 2 + 1];
        const u32* key = keys[n % kKeyGroups];
        if (i < 8) mma<kMath>(s[n], {a[i], b[i], a[i + 1], b[i + 1]}, key[i], key[i + 1]);
        else mma<kMath>(s[n], {a[i], b[i]}, key[i], 0);
      }
    }
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      const float upper = queries.scales[n / kKeyGroups * 2], lower = queries.scales[n / kKeyGroups * 2 + 1];
      w.shared.rooms[w.warp].scores[lane / 4][4 * (n ^ lane / 4 % 2) + lane % 4] = {s[n].x * upper, s[n].y * upper,
                                                                                    s[n].z * lower, s[n].w * lower};
    }
  }
};

// Of the two rows that a lane helps to weigh.
struct Softmax {
  float tops[2] = {kMinusInfinity, kMinusInfinity};
  int ends[2];  // of the keys that they see

  static __device__ int row(const Worker& w, int h) { return lane_index() / kTileLanes * 16 + 8 * h + w.warp; }

  __device__ void weigh(const Worker& w, int first_key, float scale) {
    const int place = lane_index() ^ w.warp % 2 * 4, pair = lane_index() % kTileLanes;
    float4 both = w.shared.rooms[0].scores[w.warp][place];
#pragma unroll
    for (int from = 1; from < kWarps; ++from) both = both + w.shared.rooms[from].scores[w.warp][place];
    float s[] = {both.x, both.y, both.z, both.w}, raised[2];
#pragma unroll
    for (int i = 0; i < 4; ++i) s[i] = first_key + 2 * pair + i % 2 < ends[i / 2] ? s[i] : kMinusInfinity;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float own = fmaxf(tops[h], fmaxf(s[2 * h], s[2 * h + 1]));
      raised[h] = kRowTiles == 1 ? max_of_warp(own) : max_of_lanes<1, kTileLanes>(own);
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const auto weight = [&](float score) { return softmax_weight(score, finite_top(raised[h]), scale); };
      w.shared.weights[row(w, h)][pair] = pack<kMath>(weight(s[2 * h]), weight(s[2 * h + 1]));
      if (const float rescale = weight(tops[h]); pair == 0) w.shared.rescales[row(w, h)] = rescale;
      tops[h] = raised[h];
    }
  }
};

// A warp's channels of a step's values, as mma's second operands: for each 16 keys, two words for each 8 channels.
struct Values {
  u32 words[kStepKeys / 16][16];

  __device__ Values(const Worker& w, const KeyPieces& pieces) {
    const int lane = lane_index();
#pragma unroll
    for (int t = 0; t < kStepKeys / 16; ++t) {
      const u32 row = key_address(pieces, 16 * t, lane % 16) + 64 * kCacheBytes * w.warp + lane / 16 * 16;
#pragma unroll
      for (int i = 0; i < 2 * kCacheBytes; ++i) {
        const uint4 v = load_matrices_transposed(row + 32 * i);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          if constexpr (kNarrowKeys) {  // a word has two channels of two keys
            const uint2 pairs = widen(permute((&v.x)[j], 0, 0x3120));
            u32* even = words[t] + 8 * i + j / 2 * 4 + j % 2;
            even[0] = pairs.x, even[2] = pairs.y;
          } else {
            words[t][4 * i + j] = (&v.x)[j];
          }
        }
      }
    }
  }
};

// Of one tile of rows: a warp's channels, and then the sum of the weights.
struct OutputTile {
  float4 sums[9] = {};

  __device__ void add(const Worker& w, const Values& values, int first_row, bool is_first) {
    const int lane = lane_index();
    if (!is_first) {
      const float upper = w.shared.rescales[first_row + lane / 4], lower = w.shared.rescales[first_row + 8 + lane / 4];
      for (float4& s : sums) s = {s.x * upper, s.y * upper, s.z * lower, s.w * lower};
    }
#pragma unroll
    for (int t = 0; t < kStepKeys / 16; ++t) {
      const uint4 p = load_matrices(shared_address(&w.shared.weights[first_row + lane % 16][8 * t + lane / 16 * 4]));
      mma<kMath>(sums[8], p, pack<kMath>(1.f, 1.f), pack<kMath>(1.f, 1.f));
#pragma unroll
      for (int n = 0; n < 8; ++n) mma<kMath>(sums[n], p, values.words[t][2 * n], values.words[t][2 * n + 1]);
    }
  }

  __device__ float total(int h) const { return h ? sums[8].z : sums[8].x; }

  // One of the lane's two vectors of its upper or lower row.
  __device__ uint4 vector(int h, int second, float factor) const {
    const auto sum = [&](int n, int odd) { return (&sums[n].x)[2 * h + odd] * factor; };
    const auto word = [&](int i) {
      return kNarrowKeys ? pack<kDtype>(sum(i & 6, i % 2), sum(i | 1, i % 2)) : pack<kDtype>(sum(i, 0), sum(i, 1));
    };
    return {word(4 * second), word(4 * second + 1), word(4 * second + 2), word(4 * second + 3)};
  }
};

__device__ inline void attend(Worker& w) {
  const StepPlan& plan = w.shared.plan;
  const Mail mail = {w.call};
  w.shared.planned.wait_without_limit(0);
  const int first_key = __shfl_sync(kAllLanes, plan.first_key, 0), end_key = __shfl_sync(kAllLanes, plan.end_key, 0);
  if (first_key >= end_key) return;
  const int lane = lane_index(), first_row = plan.first_row, rows = plan.end_row - first_row;
  const float scale = score_scale(w.call), value_scale = cache_scale(w.call);
  u32* const tallies = held(mail.tally(first_row, plan.split));
  u32* const parts = held(mail.part(first_row + lane / 4, w.warp, plan.split) + lane % 4 * 4);
  const u32 splits = held(w.call.splits);
  Queries queries;
  Softmax softmax;
  OutputTile tiles[kRowTiles];
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const u32 row = first_row + min(softmax.row(w, h), rows - 1);
    softmax.ends[h] = min(plan.tokens[row / w.call.heads].visible, end_key);
  }
  w.shared.cleared[1].wait_without_limit(0);
  if (kRowTiles > 1) queries.receive(w, first_row, first_row + rows);  // otherwise the first keys wait in registers
#pragma unroll 1
  for (int first = first_key; first < end_key; first += kStepKeys) {
    const int count = min(cdiv(end_key - first, kPieceKeys), kStepPieces);
    KeyPieces pieces;
    w.take(pieces, count);
    const Keys keys(w, pieces);
    if (kRowTiles == 1 && first == first_key) queries.receive(w, first_row, first_row + rows);
    keys.score(w, queries);
    const Values values(w, pieces);
    w.sync();
    softmax.weigh(w, first, scale);
    w.sync();
#pragma unroll
    for (int t = 0; t < kRowTiles; ++t) tiles[t].add(w, values, 16 * t, first == first_key);
    u32 used = 0;
    for (const float4& fragment : tiles[0].sums) used |= __float_as_uint(fragment.x);
    w.release(pieces, count, used);
  }

  // The tallies go first, as the merge waits for them before it asks for the rest.
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const int row = softmax.row(w, h);
    post(tallies + 2 * row * splits, __float_as_uint(softmax.tops[h]), lane % kTileLanes == 0 && row < rows);
  }
#pragma unroll
  for (int top = 0; top < kRows; top += 8) {
    const u32 total = __float_as_uint(tiles[top / 16].total(top / 8 % 2));
    post(tallies + 2 * (top + w.warp) * splits + 1, total, lane == 4 * w.warp && top + w.warp < rows);
  }
#pragma unroll
  for (int top = 0; top < kRows; top += 8) {
    const OutputTile& tile = tiles[top / 16];
    const float factor = divide_or_zero(value_scale, tile.total(top / 8 % 2));
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      post(parts + top * splits * kSlices * 32 + 16 * i, tile.vector(top / 8 % 2, i, factor), top + lane / 4 < rows);
    }
  }
}
