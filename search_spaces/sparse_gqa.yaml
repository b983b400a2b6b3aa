# Each token's heads attend to the k positions that it lists. docs/search-spaces.md explains the keys here.
format: 1
op: sparse_gqa

variants:
  gather:
    template: sparse_gqa/gather.cu.j2
    knobs:
      warps: [4, 8]
      stages: [2, 3]
      splits: [1, 2, 4, 7, 8, 16]  # 7, because not every part of a chip has 16 SMs
      evict_first: [0, 1]
    derived: &gather_derived
      head_tiles: max(cdiv(group, 16), 1)
      jobs: max(pairs * q_len * head_tiles, 1)
      inbox_bytes: cdiv(16, splits) * splits * (16 + 4 * head_dim * (splits > 1))
      gather_bytes: stages * warps * 32 * head_dim * kv_bytes + 1024 * cdiv(640 * warps + 160 + inbox_bytes, 1024)
      shared_bytes: gather_bytes
      resident: max(min(228 * 1024 // (gather_bytes + 1024), (16 - head_dim // 128 * 4) // warps), 1)
      # 2^62 over a divisor, so that the kernel only multiplies.
      per_tile: cdiv(4611686018427387904, head_tiles)
      per_token: cdiv(4611686018427387904, max(q_len, 1))
      per_kv_head: cdiv(4611686018427387904, max(kv_heads, 1))
    constraints: &gather_constraints
      aligned: aligned
      has_clusters: splits == 1 or gpu.arch == 90
      a_warp_has_16_channels: 16 * warps <= head_dim
      fits_shared_memory: shared_bytes <= gpu.shared_bytes_per_block
      sizes_fit_30_bits: max(max(k, jobs * splits), max(k_slot_stride, v_slot_stride)) < 1000000000
    heuristics:
      splits_fill_the_card: >-
        (splits == 1 or jobs * splits <= 2 * gpu.sms)
        and (splits == 16 or 4 * jobs * splits > gpu.sms or gpu.arch != 90)
      shared_keys_stay: not evict_first or q_len == 1 and 4 * jobs > gpu.sms
    launches:
      - &attend
        entry: attend
        grid: [jobs * splits]
        cluster: splits
        threads: 32 * warps
        shared: gather_bytes
        chained: gpu.arch >= 90
        args: &args {lengths: seq_lens}

  masked:
    template: sparse_gqa/masked.cu.j2
    knobs: {warps: [4]}  # of the gather, which the timed lists leave idle. So it gets the setting that wins prefill.
    derived:
      <<: [{shared_bytes: 'max(gather_bytes, tile_bytes)'}, *gather_derived,
           {stages: 1 + kv_bytes, splits: 1, evict_first: 0, tile_bytes: 768 * head_dim + 2048}]
      tokens: max(batch * q_len, 1)
      per_member: cdiv(4611686018427387904, max(group, 1))
      # Gathering one key costs as much as multiplying it with this many rows.
      worth: 50 * kv_bytes * head_tiles
      most_span: 32768
      words: max(cdiv(min(min(capacity, most_span), k * worth // max(group, 1)), 64), 1)
    constraints:
      <<: *gather_constraints
      hopper: gpu.arch == 90
      rows_fit_30_bits: tokens * max(heads, 4 * words) < 1000000000
    heuristics:
      tiles_fill_the_card: q_len * group >= 128 and pairs * q_len * group >= 64 * gpu.sms
    scratch:
      masks: {dtype: int32, shape: [tokens, 2 * words]}
      spans: {dtype: int32, shape: [tokens]}
      left: {dtype: int32, shape: [tokens]}
    launches:
      - entry: mark
        grid: [tokens]
        threads: 256
        chained: true
        args: *args
      - entry: multiply
        grid: ["max(pairs * cdiv(q_len * group, 128), 1)"]
        threads: 384
        shared: tile_bytes
        chained: true
        args: *args
      - {<<: *attend, grid: ["min(jobs, resident * gpu.sms)"]}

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
      - entry: merge
        grid: [split_rows * head_dim // 64]
        stages: 1
        chained: chained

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
