// Checks the promise that offsets never fall or leave their tensor. It follows layout.cuh.

// From the threads that multiply, while they have nothing to multiply yet. Gives 0. If an offset is bad it gives NaN,
// and the blocks fill the outputs with NaN, since such offsets leave some rows to no job.
__device__ inline float check_offsets(const Call& call) {
  bool is_bad = false;
  for (int sequence = threadIdx.x; sequence < call.batch; sequence += kMathThreads) {
    const auto offset = [&](const int* cu_seqlens, int i) { return load_now(cu_seqlens + sequence + i); };
    is_bad |= are_bad_offsets(offset(call.cu_seqlens_q, 0), offset(call.cu_seqlens_q, 1), call.tokens) |
              are_bad_offsets(offset(call.cu_seqlens_k, 0), offset(call.cu_seqlens_k, 1), call.keys);
  }
  if (!any_of_threads<kOffsetsBarrier, kMathThreads>(is_bad)) return 0.f;
  if (blockIdx.x + threadIdx.x == 0) *call.bad_offsets = 1;
#pragma unroll 1
  for (u32 row = blockIdx.x; row < call.tokens * call.heads; row += gridDim.x) {
    const u32 token = row / call.heads, head = row % call.heads;
    u32* words = reinterpret_cast<u32*>(call.out_row(token, head));
    if (threadIdx.x < kValueWidth / 2) words[threadIdx.x] = kNaNBits;
    if (threadIdx.x == 0) *call.lse_of(token, head) = kNaN;
  }
  return kNaN;
}
