# Each sequence's rows = heads * q_len queries attend to its paged keys. docs/search-spaces.md explains the keys here.
format: 1
op: mla_decode

variants:
  portable:
    template: mla_decode/portable.py.j2
    knobs:
      tile_rows: [16, 32, 64]
      tile_keys: [32, 64]
      warps: [4, 8]
      stages: [3, 5]
      reuse_k: [0, 1]
    derived: &portable_derived
      vector: 16 // kv_bytes
      merge_runs: 32
      merge_width: 128
      chained: gpu.arch >= 90
      # Triton spends half of its stages on the block table, and keeps one more tile for wgmma.
      buffers: stages // 2 + (gpu.arch == 90 and tile_rows == 64 and kv_bytes == 2)
      buffer_bytes: tile_keys * (1088 - 512 * reuse_k) * kv_bytes
      widened_bytes: (kv_bytes == 1) * tile_keys * 1152
      shared_bytes: tile_rows * (1152 + 2 * tile_keys) + buffers * buffer_bytes + widened_bytes + 4096
      row_tiles: max(batch * cdiv(rows, tile_rows), 1)
      # A batch that fills the card still splits its long sequences, so that no single one sets the time.
      resident: 2 if warps == 4 and 2 * shared_bytes <= gpu.shared_bytes_per_block else 1
      least_run: 64 * min(max(8 * row_tiles // gpu.sms, 1), 32)
      wanted_splits: min(max(resident * gpu.sms // row_tiles, 8), cdiv(kv_len, least_run))
      splits: max(min(wanted_splits, 64 * 1024 * 1024 // max(batch * rows * 514 * 4, 1)), 1)
      split_rows: batch * rows if splits > 1 else 1
    constraints:
      aligned: aligned
      fits_shared_memory: shared_bytes <= gpu.shared_bytes_per_block
      # Lets the first fallback pass few rows on to the second. After Hopper, its sums would not fit tensor memory.
      tall_tile_pays: tile_rows < 64 or (rows > 32 and gpu.arch <= 90)
    heuristics:
      tile_suits_rows: (tile_rows == 16) == (rows <= 16)
      enough_registers: warps == 8 or tile_rows == 16
      # CUDA wins on Hopper. One pair is left, which shows what reusing K gains.
      one_pair_on_hopper: >-
        gpu.arch != 90 or (tile_keys == 32 and (tile_rows == 64) == (rows > 32) and (warps == 4) == (tile_rows == 16)
        and (stages == 3) == (tile_rows == 64))
    scratch: &portable_scratch
      parts: {dtype: fp32, shape: [split_rows, splits, 512]}
      stats: {dtype: fp32, shape: [split_rows, splits, 2]}
    divisible:
      {q: 16, q_rope: 16, kv_cache: 16, out: 16, parts: 16, rope_offset: 16,
       q_batch_stride: 8, q_token_stride: 8, q_head_stride: 8, rope_batch_stride: 8, rope_token_stride: 8,
       rope_head_stride: 8, out_batch_stride: 8, out_token_stride: 8, out_head_stride: 8}
    launches: &portable_launches
      - entry: attend
        grid: [row_tiles * splits]
        warps: warps
        stages: stages
        chained: chained
        args: [q, q_rope, kv_cache, block_table, seq_lens, kv_scale, out, lse, parts, stats,
               softmax_scale, kv_factor, scale_on_device, causal,
               heads, q_len, kv_len, page_size, splits, least_run, rope_offset,
               q_batch_stride, q_token_stride, q_head_stride, rope_batch_stride, rope_token_stride, rope_head_stride,
               page_stride, slot_stride, table_stride, out_batch_stride, out_token_stride, out_head_stride,
               lse_batch_stride, lse_token_stride, lse_head_stride]
      - entry: merge
        grid: [split_rows * 512 // merge_width]
        stages: 1
        chained: chained
        args: [seq_lens, kv_scale, out, lse, parts, stats,
               softmax_scale, kv_factor, scale_on_device, heads, q_len, kv_len, splits, least_run,
               out_batch_stride, out_token_stride, out_head_stride,
               lse_batch_stride, lse_token_stride, lse_head_stride]

  # The same kernels with no promise of alignment, for layouts that nothing else takes.
  unaligned:
    template: mla_decode/portable.py.j2
    knobs: {tile_rows: [16], tile_keys: [16], warps: [8], stages: [1], reuse_k: [1]}
    derived: {<<: *portable_derived, vector: 1}
    heuristics:
      nothing_else_fits: not aligned
    scratch: *portable_scratch
    divisible: {parts: 16}
    launches: *portable_launches

fallbacks:
  - {variant: portable, config: {tile_rows: 64, tile_keys: 32, warps: 8, stages: 5, reuse_k: 1}}
  - {variant: portable, config: {tile_rows: 16, tile_keys: 32, warps: 4, stages: 5, reuse_k: 1}}
  - {variant: unaligned, config: {tile_rows: 16, tile_keys: 16, warps: 8, stages: 1, reuse_k: 1}}
