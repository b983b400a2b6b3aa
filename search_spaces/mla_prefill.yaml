# Attention of packed sequences over expanded keys and values. docs/search-spaces.md explains the keys.
format: 1
op: mla_prefill

variants:
  persistent: &persistent
    template: mla_prefill/persistent.cu.j2
    knobs:
      tile_rows: [64, 128]
      tile_keys: [64, 80, 96, 128]
      stages: [2, 3]
      turns: [0, 1]
      sorts: [0, 1]
    derived: &derived
      folds: 0
      shared_bytes: 2 * tile_rows * head_dim + 2 * stages * tile_keys * (head_dim + v_head_dim) + 1024
      most_jobs: heads * ((tokens + batch * (tile_rows - 1)) // tile_rows)
      line: 128 // kv_bytes  # channels
      rope_heads: heads if rope_head_stride else 1
      # The form that splits the keys of a job. `keys` may be a loose bound, so the device has the last word.
      splits: keys - tokens >= max(768, tokens // 2)
      split_tile_keys: 128 if head_dim == 192 else 80 if kv_bytes == 2 else 64
      split_turns: 1
      split_shared_bytes: 256 * head_dim + 4 * split_tile_keys * (head_dim + v_head_dim) + 1024
      slots: 3 * gpu.sms * splits
      least_part_steps: 2
      merge_cost: 100  # hundredths of a step, for splitting at all
      slot_cost: 125  # the same, for each wave of parts
    constraints:
      hopper: gpu.arch == 90
      aligned: aligned
      fits_shared_memory: max(shared_bytes, split_shared_bytes) <= gpu.shared_bytes_per_block
      counts_fit_32_bits: &counts_fit_32_bits heads * (tokens + batch * tile_rows) < 2147480000 and keys < 2147480000
      turns_take_two_groups: tile_rows == 128 or not turns
      widens_whole_passes: kv_bytes == 2 or tile_keys % 32 == 0
      rows_do_not_repeat: >-
        q_token_stride > 0 and q_head_stride > 0 and k_token_stride > 0 and k_head_stride > 0 and
        rope_token_stride > 0 and v_token_stride > 0 and v_head_stride > 0
    heuristics:
      fills_shared_memory: &fills_shared_memory shared_bytes > 180000
      short_tiles_for_little_work: tile_rows == 128 or q_len <= 128 or pairs * q_len <= 512 * gpu.sms
      # Unsorted, a long sequence that comes last in a batch finishes alone.
      sorts_what_can_be_uneven: sorts == (batch > 1 and most_jobs > gpu.sms) or (sorts and most_jobs > 2 * gpu.sms)
    scratch:
      order: {dtype: int32, shape: [batch + 1]}
      part_outputs: {dtype: dtype, shape: [slots, 128, v_head_dim]}
      part_tallies: {dtype: fp32, shape: [slots, 128, 2]}
      split_jobs: {dtype: int32, shape: [slots // 2, 4]}
      split_count: {dtype: int32, shape: [1 * splits]}
    tensor_maps:
      q_map: {of: q, shape: [tokens, heads, head_dim], strides: [q_token_stride, q_head_stride],
              box: [64, 1, line], swizzle: 128}
      k_map: &k_map
        {of: k, shape: [keys, heads, head_dim - 64], strides: [k_token_stride, k_head_stride],
         box: [tile_keys, 1, line], swizzle: 128}
      rope_map: &rope_map
        {of: k_rope, shape: [keys, rope_heads, rope_offset + 64],
         strides: [rope_token_stride, rope_head_stride if rope_head_stride else rope_token_stride],
         box: [tile_keys, 1, line], swizzle: 128}
      # A sequence's first row, and a row from there on. So what lies before a sequence is outside, and reads as zeros.
      # Those two axes overlap. cuda.h describes only nested strides, but Hopper's drivers encode any, also 0 and heads
      # outermost. A driver that refused them would raise an error at the call.
      v_map: &v_map
        {of: v, shape: [keys, keys, heads, v_head_dim], strides: [v_token_stride, v_token_stride, v_head_stride],
         box: [1, tile_keys, 1, line], swizzle: 128}
      split_k_map: {<<: *k_map, box: [split_tile_keys, 1, line]}
      split_rope_map: {<<: *rope_map, box: [split_tile_keys, 1, line]}
      split_v_map: {<<: *v_map, box: [1, split_tile_keys, 1, line]}
    launches:
      - entry: sort_sequences
        when: sorts
        grid: ["cdiv(batch, 256)"]
        threads: 256
        chained: true
      - entry: attend
        when: not splits
        grid: ["most_jobs if folds else min(most_jobs, gpu.sms)"]
        threads: 2 * tile_rows + 128
        shared: shared_bytes
        chained: true
      - entry: attend_in_parts
        when: splits
        grid: [gpu.sms]
        threads: 384
        shared: split_shared_bytes
        chained: true
      - entry: merge_parts
        when: splits
        grid: [2 * gpu.sms]
        threads: 512
        chained: true

  folded:
    <<: *persistent
    knobs: {tile_rows: [128], tile_keys: [64, 80, 96, 128], stages: [2, 3], turns: [0, 1], sorts: [0]}
    derived: {<<: *derived, folds: 1}
    heuristics:
      fills_shared_memory: *fills_shared_memory
      # Whatever the timed lengths are, a row also serves sequences that all have q_len tokens.
      one_wave: max(most_jobs, pairs * cdiv(q_len, tile_rows)) <= gpu.sms and q_len > 128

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
      head_bytes: max(q_len, cdiv(keys, batch)) * (head_dim + v_head_dim) * kv_bytes
      section_heads: max(1, min(heads, 24 * 1024 * 1024 // head_bytes))  # whose keys and values share L2
      step_bytes: tile_keys * (head_dim + v_head_dim)
      # At most. Hopper keeps every stage in shared memory, and e4m3 has a widened copy beside its stages.
      shared_bytes: >-
        2 * tile_rows * (head_dim + tile_keys) + kv_bytes * step_bytes * (stages - (gpu.arch != 90))
        + 2 * step_bytes * (kv_bytes == 1)
    constraints:
      aligned: aligned
      fits_shared_memory: shared_bytes <= gpu.shared_bytes_per_block
      counts_fit_32_bits: *counts_fit_32_bits
    heuristics:
      fits_registers: v_head_dim + 2 * tile_keys <= 384
      # A row also serves calls with a long context, which only the CUDA kernels split.
      cuda_does_not_run: gpu.arch != 90
    divisible: {q: 16, k: 16, k_rope: 16, v: 16, out: 16, rope_offset: 64,
                q_token_stride: 8, q_head_stride: 8, k_token_stride: 8, k_head_stride: 8, rope_token_stride: 8,
                rope_head_stride: 8, v_token_stride: 8, v_head_stride: 8, out_token_stride: 8, out_head_stride: 8}
    launches: &portable_launches
      - entry: attend
        grid: [tiles * heads]
        warps: warps
        stages: stages
        chained: chained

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
