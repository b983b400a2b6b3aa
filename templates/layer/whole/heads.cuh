// What layer/whole does to each head on either side of attention: W_UK and RoPE before it, and the merge after it.
#pragma once

// The tokens are the first 8 rows of mma's 16, and each warp makes 8 channels of a slice.
__device__ inline void absorb(Worker& w) {
  constexpr int kPieces = kNope / kAbsorberRows, kPieceSteps = kAbsorberRows / 32;
  const Mail mail = {w.call};
  const HeadShare own(w.call);
  const int lane = lane_index(), row = lane / 4 * w.call.heads + own.head;
  const bool is_token = lane / 4 < w.call.tokens;
  Inbox<uint4, kNope / 32> head;
#pragma unroll 1
  for (int slice = own.first_slice; slice < own.first_slice + own.slices; ++slice) {
    u32 pieces[kPieces], used = 0;
    uint4 weights[kNope / 32];
    w.take(pieces, kPieces);
#pragma unroll
    for (int i = 0; i < kNope / 32; ++i) {
      const u32 rows = pieces[i / kPieceSteps] + (i % kPieceSteps * 32 + lane) * kAbsorberPitch;
      weights[i] = load_matrices_transposed(rows + 16 * w.warp), used |= weights[i].x;
    }
    w.release(pieces, kPieces, used);
    if (slice == own.first_slice) {
      head.receive([&](int i) { return Wanted{mail.heads(row) + 16 * i + lane % 4 * 4, is_token}; });
    }
    float4 chains[4] = {};
#pragma unroll
    for (int i = 0; i < kNope / 32; ++i) {
      mma<kDtype>(chains[i % 4], {head.at[i].x, 0, head.at[i].y, 0}, weights[i].x, weights[i].y);
      mma<kDtype>(chains[i % 4], {head.at[i].z, 0, head.at[i].w, 0}, weights[i].z, weights[i].w);
    }
    const float4 sums = (chains[0] + chains[1]) + (chains[2] + chains[3]);
    if (is_token) post(mail.query(row) + 32 * slice + dealt(4 * w.warp + lane % 4), pack<kDtype>(sums.x, sums.y));
  }
}

// From one warp, which has four rows at a time. The last blocks have the first, as they have the least else to do.
__device__ inline void turn_queries(Shared& shared, const Call& call, const Turner& turner) {
  const Mail mail = {call};
  const int lane = lane_index(), rows = call.tokens * call.heads;
  shared.planned.wait_without_limit(0);
  shared.cleared[0].wait_without_limit(0);
#pragma unroll 1
  for (int top = 4 * (gridDim.x - 1 - blockIdx.x); top < rows; top += 4 * gridDim.x) {
    const u32 row = min(top + lane / 8, rows - 1);
    const int position = shared.plan.tokens[row / call.heads].visible - 1;
    Inbox<uint4, 1> channels;
    channels.receive([&](int) { return Wanted{mail.heads(row) + kNope / 2 + lane % 8 * 4}; });
    shared.rotary[lane] = channels.at[0];
    __syncwarp();
    uint2* own = reinterpret_cast<uint2*>(shared.rotary + lane / 8 * 8);
    turner.turn(call, own, position, own);
    __syncwarp();
    post(mail.query(row) + kLatent / 2 + lane % 8 * 4, shared.rotary[lane]);
  }
}

// A power of two of warps share each slice of a row. Each has kRows of its parts, and a lane a vector of every fourth.
__device__ inline void merge(Worker& w) {
  const Call& call = w.call;
  const Mail mail = {call};
  const int lane = lane_index(), sharers = 1 << call.merge_shift, first = (w.warp & sharers - 1) * kRows;
  const int items = call.tokens * call.heads * kSlices, at_once = kWarps >> call.merge_shift;
  const float scale = score_scale(call);
  w.shared.cleared[1].wait_without_limit(0);
#pragma unroll 1
  for (int start = blockIdx.x * at_once; start < items; start += gridDim.x * at_once) {
    const u32 item = start + (w.warp >> call.merge_shift), row = item / kSlices, slice = item % kSlices;
    const StepPlan::Token& token = w.shared.plan.tokens[row / call.heads];
    const int count = min(token.parts - first, kRows);
    const auto tally_source = [&](int i) { return Wanted{mail.tally(row, first + lane) + i, lane < count}; };
    const auto part_source = [&](int i) {
      return Wanted{mail.part(row, slice, first + 4 * i) + 4 * lane, 4 * i + lane / 8 < count};
    };
    Inbox<u32, 2> tally;
    Inbox<uint4, kRows / 4> parts;
    tally.receive(tally_source);  // first, to spare L2 most polls for the parts
    parts.ask(part_source);
    const float own_top = lane < count ? __uint_as_float(tally.at[0]) : kMinusInfinity, top = max_of_warp(own_top);
    const float weight = softmax_weight(own_top, finite_top(top), scale) * __uint_as_float(tally.at[1]);
    const float sum = sum_of_lanes<1, 32>(weight);
    parts.await(part_source);

    float values[8] = {};
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) {
      const float by = __shfl_sync(kAllLanes, weight, 4 * i + lane / 8);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float2 pair = unpack<kDtype>((&parts.at[i].x)[j]);
        values[2 * j] += by * pair.x, values[2 * j + 1] += by * pair.y;
      }
    }
#pragma unroll
    for (int kept = 4; kept > 1; kept /= 2) {  // each lane ends with word lane / 8 of its vector
      const bool is_upper = lane & 4 * kept;
#pragma unroll
      for (int i = 0; i < kept; ++i) {
        const float passed = is_upper ? values[i] : values[kept + i];
        values[i] = (is_upper ? values[kept + i] : values[i]) + __shfl_xor_sync(kAllLanes, passed, 4 * kept);
      }
    }
    w.shared.rooms[w.warp].merged[lane] = {values[0], values[1], top, sum};
    w.sync();
    if (first == 0) {
      float4 all[kWarps], total = {0.f, 0.f, kMinusInfinity, 0.f};
#pragma unroll
      for (int i = 0; i < kWarps; ++i) all[i] = i < sharers ? w.shared.rooms[w.warp + i].merged[lane] : total;
      for (const float4 one : all) total.z = fmaxf(total.z, one.z);
#pragma unroll
      for (const float4 one : all) {
        const float by = softmax_weight(one.z, finite_top(total.z), scale);
        total.x += by * one.x, total.y += by * one.y, total.w += by * one.w;
      }
      const float inverse = divide_or_zero(1.f, total.w);
      const u32 pair = token.parts ? pack<kDtype>(total.x * inverse, total.y * inverse) : token.padding;
      post(mail.latent(row) + 32 * slice + undealt(lane % 8 * 4 + lane / 8), pair);
    }
    w.sync();
  }
}
