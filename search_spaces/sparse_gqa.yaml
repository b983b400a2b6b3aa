# Each token's heads attend to the k positions that it lists. docs/search-spaces.md explains the keys here.
format: 1
op: sparse_gqa

variants:
  portable: &portable
    template: sparse_gqa/portable.py.j2
    knobs:
      tile_keys: [32, 64]
      waves: [1, 2, 4]
      warps: [4, 8]
      stages: [3, 5]
    derived: &portable_derived
      tile_heads: 16
      most_splits: 64
      vector: 16 // kv_bytes
      chained: gpu.arch >= 90
      shared_bytes: stages // 2 * 2 * tile_keys * head_dim * kv_bytes + 64 * head_dim + 8192
      jobs: max(pairs * q_len * cdiv(group, tile_heads), 1)
      steps: max(cdiv(k, tile_keys), 1)
      run_steps: cdiv(steps, max(min(waves * gpu.sms // jobs, most_splits), 1))
      splits: cdiv(steps, run_steps)
      split_rows: batch * q_len * heads if splits > 1 else 1
    constraints:
      aligned: aligned
      fits_shared_memory: shared_bytes <= gpu.shared_bytes_per_block
    heuristics:
      waves_change_the_splits: waves == 2 or jobs <= 2 * gpu.sms
      a_warp_has_8_keys: tile_keys == 8 * warps or warps == 4 and head_dim < 256
      few_on_hopper: gpu.arch != 90 or tile_keys == 32
    scratch:
      parts: {dtype: fp32, shape: [split_rows, splits, head_dim]}
      stats: {dtype: fp32, shape: [split_rows, splits, 2]}
    divisible:
      {q: 16, k_cache: 16, v_cache: 16, k_scale: 16, v_scale: 16, out: 16, parts: 16,
       q_batch_stride: 8, q_token_stride: 8, q_head_stride: 8, k_scale_stride: 4, v_scale_stride: 4,
       out_batch_stride: 8, out_token_stride: 8, out_head_stride: 8}
    launches:
      - entry: attend
        grid: [jobs * splits]
        warps: warps
        stages: stages
        chained: chained
        args: [q, k_cache, v_cache, indices, k_scale, v_scale, seq_lens, out, lse, parts, stats, softmax_scale,
               has_lengths, kv_heads, group, q_len, k, capacity, splits, run_steps,
               q_batch_stride, q_token_stride, q_head_stride, k_batch_stride, k_head_stride, k_slot_stride,
               v_batch_stride, v_head_stride, v_slot_stride, indices_batch_stride, indices_token_stride,
               k_scale_stride, v_scale_stride, out_batch_stride, out_token_stride, out_head_stride,
               lse_batch_stride, lse_token_stride, lse_head_stride]
      - entry: merge
        grid: [split_rows * head_dim // 64]
        stages: 1
        chained: chained
        args: [out, lse, parts, stats, softmax_scale, heads, q_len, splits,
               out_batch_stride, out_token_stride, out_head_stride, lse_batch_stride, lse_token_stride, lse_head_stride]

  # The same kernels with no promise of alignment, for layouts that nothing else takes.
  unaligned:
    <<: *portable
    knobs: {tile_keys: [16], waves: [2], warps: [8], stages: [1]}
    derived: {<<: *portable_derived, vector: 1}
    constraints: {}
    heuristics:
      nothing_else_fits: not aligned
    divisible: {parts: 16}

fallbacks:
  - {variant: portable, config: {tile_keys: 32, waves: 2, warps: 4, stages: 3}}
  - {variant: unaligned, config: {tile_keys: 16, waves: 2, warps: 8, stages: 1}}
