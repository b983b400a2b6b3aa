// Keys that lie end to end, with a range for each token. It follows the constants of stream.cu.j2.
#pragma once

#define KEY_PARAMETERS \
  const int *starts, const int *ends, const char *k, const float *k_scale, int kv_len, u32 key_stride
#define KEYS(sequence, first_token, tokens) \
  Keys(k, k_scale, key_stride, starts + first_token, ends + first_token, tokens, kv_len)

// All that any token of a job sees. Past `end` the last key stands in.
struct Keys {
  const char* k;
  const float* k_scale;
  u32 key_stride;
  int begin, end = 0;

  struct Places {};

  __device__ Keys(const char* k, const float* k_scale, u32 key_stride, const int* starts, const int* ends, int tokens,
                  int kv_len)
      : k(k), k_scale(k_scale), key_stride(key_stride), begin(kv_len) {
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      const int from = max(starts[min(t, tokens - 1)], 0), to = min(ends[min(t, tokens - 1)], kv_len);
      if (from < to) begin = min(begin, from), end = max(end, to);
    }
    begin &= -16;  // so that a warp's stores fill whole sectors
  }

  // Through L1, as the blocks on an SM read the same keys.
  static __device__ void load(uint4& v, const char* codes, bool inside) { reload_vector<false>(v, codes, inside); }

  __device__ void leave(float*, i64, int, int, int) const {}
  __device__ Places look_up(int) const { return {}; }
  __device__ u32 key(int first, int half) const { return min(first + upper_key() + 8 * half, end - 1); }
  __device__ const char* codes(Places, int first, int half) const { return k + u64(key(first, half)) * key_stride; }
  __device__ const float* scale(Places, int first, int half) const { return k_scale + key(first, half); }
};
