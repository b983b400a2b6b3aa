# Attention of packed sequences over expanded keys and values. docs/search-spaces.md explains the keys.
format: 1
op: mla_prefill

variants:
  portable:
    template: mla_prefill/portable.py.j2
    knobs:
      tile_rows: [64, 128]
      tile_keys: [32, 64, 128]
      stages: [2, 3]
    derived: &portable_derived
      chained: gpu.arch >= 90
      warps: max(4, tile_rows * v_head_dim // 2048) if tile_rows <= 64 else 8
      tiles: tokens // tile_rows + batch
      # As many heads as have their longest sequence's keys and values in 24 MiB of L2.
      section_heads: max(1, min(heads, 25165824 // (max(q_len, cdiv(keys, batch)) * (head_dim + v_head_dim) * kv_bytes)))
      buffers: stages if gpu.arch >= 90 else stages - 1
      shared_bytes: 2 * tile_rows * (head_dim + tile_keys) + 2 * (buffers + 2 - kv_bytes) * tile_keys * (head_dim + v_head_dim)
    constraints:
      aligned: aligned
      fits_shared_memory: shared_bytes <= gpu.shared_bytes_per_block
      counts_fit_32_bits: &counts_fit_32_bits heads * (tokens + batch * tile_rows) < 2147483648 and keys < 2147480000
    heuristics:
      fits_registers: v_head_dim + 2 * tile_keys <= 384
    divisible: {q: 16, k: 16, k_rope: 16, v: 16, out: 16, rope_offset: 64,
                q_token_stride: 8, q_head_stride: 8, k_token_stride: 8, k_head_stride: 8, rope_token_stride: 8,
                rope_head_stride: 8, v_token_stride: 8, v_head_stride: 8, out_token_stride: 8, out_head_stride: 8}
    launches: &portable_launches
      - entry: attend
        grid: [tiles * heads]
        warps: warps
        stages: stages
        chained: chained
        args: [q, k, k_rope, v, cu_seqlens_q, cu_seqlens_k, q_scale, k_scale, v_scale, out, lse,
               softmax_scale, v_factor, has_q_scale, has_k_scale, has_v_scale, causal,
               heads, batch, tokens, keys, tiles, section_heads, rope_offset,
               q_token_stride, q_head_stride, k_token_stride, k_head_stride, rope_token_stride, rope_head_stride,
               v_token_stride, v_head_stride, out_token_stride, out_head_stride, lse_token_stride, lse_head_stride]

  # The same kernel with no promise of alignment, for layouts that nothing else takes.
  unaligned:
    template: mla_prefill/portable.py.j2
    knobs: {tile_rows: [16], tile_keys: [16], stages: [1]}
    derived: *portable_derived
    heuristics:
      nothing_else_fits: not aligned
    launches: *portable_launches

fallbacks:
  - {variant: portable, config: {tile_rows: 64, tile_keys: 32, stages: 2}}
  - {variant: unaligned, config: {tile_rows: 16, tile_keys: 16, stages: 1}}
