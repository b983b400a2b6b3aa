# Each token's heads attend to the k slots that it lists. docs/search-spaces.md explains the keys here.
# The kernels are those of mla_decode.yaml, for `tokens` sequences of one query token and k keys, on a 16-bit cache.
# Their arguments for lengths, a cache's scale and further query tokens are filled with what is never read.
format: 1
op: sparse_mla

variants:
  few_rows: &few_rows
    template: sparse_mla/few_rows.cu.j2
    knobs:
      tile_rows: [16, 32]
      tile_keys: [32, 64]
      stages: [2, 4]
      balanced: [0, 1]
      blocks: [64, 132]
      merge_blocks: [1, 2]
      early_merge: [0, 1]
      evict_first: [0, 1]
    derived: &few_rows_derived
      <<: &shared_derived
        kv_bytes: 2
        merge: 0
        cluster: 1
        row_tiles: max(cdiv(heads, tile_rows), 1)
        steps: cdiv(k, tile_keys)
        team: cluster * cdiv(row_tiles, cluster) if not balanced or row_tiles <= 4 else cluster
        job_rows: min(heads, team * tile_rows)
        groups: cdiv(row_tiles, team) if balanced else 1
        jobs: max(tokens * groups, 1)
        teams: min(blocks, gpu.sms) // team
        workers: max(teams if balanced else min(teams // jobs, steps), 1)
        # 2^62 over a divisor, so that the kernel only multiplies.
        per_head: cdiv(4611686018427387904, max(heads, 1))
        per_page: cdiv(4611686018427387904, max(page_size, 1))
        per_group: cdiv(4611686018427387904, groups)
        slots: 2 * workers if balanced else tokens * workers * (workers > 1)
      shared_bytes: stages * tile_keys * 1152 + 1024 * cdiv(tile_rows * (2212 + 148 * stages) + 40 * stages + 40, 1024)
    constraints: &constraints
      hopper: gpu.arch == 90
      aligned: aligned
      fits_shared_memory: shared_bytes <= gpu.shared_bytes_per_block
      parts_fit_the_merge: blocks <= 136
      sizes_fit_30_bits: max(max(k, cache_slots), tokens * heads) < 1000000000
      positions_fit_32_bits: not balanced or jobs * (steps + 2) * workers < 4294967296
    heuristics:
      tile_suits_heads: (tile_rows == 16) == (heads <= 16) and heads <= 32 or tokens * row_tiles * steps <= 2 * gpu.sms
      # Dealing is quicker to start, but leaves SMs idle between the numbers of tokens that divide them.
      dealt_where_few: &dealt_where_few >-
        8 * tokens * row_tiles > gpu.sms if balanced else 4 * tokens * row_tiles <= gpu.sms
      short_steps_for_one_wave: tile_keys == 64 or tokens * row_tiles * steps <= gpu.sms
      ring_fills_shared_memory: stages * tile_keys == 128
      blocks_have_work: &blocks_have_work blocks == 132 or gpu.sms // 2 < tokens * row_tiles * steps <= 4 * gpu.sms
    scratch: &scratch
      scratch: {dtype: int32, shape: [4 + slots * (4 + 258 * job_rows)]}
    launches:
      - &attend
        entry: attend
        grid: [workers, team, 1 if balanced else tokens]
        threads: 512 if holds_scales else 384
        shared: shared_bytes
        chained: true
        args: &args
          <<:
            - {table: indices, cache: kv, batch: tokens, rows: heads, lengths: 0, kv_scale: 0}
            - &to_attend {table_stride: indices_stride, causal: 0, q_batch_stride: q_token_stride, q_token_stride: 0,
                          rope_batch_stride: rope_token_stride, rope_token_stride: 0}
            - &to_merge {q_len: 1, kv_len: k, kv_factor: softmax_scale, out_batch_stride: out_token_stride,
                         out_token_stride: 0, lse_batch_stride: lse_token_stride, lse_token_stride: 0}
      - &merge_parts
        entry: merge_parts
        grid: ["max(slots if balanced else workers, 1)", merge_blocks * team if slots else 1,
               tokens if slots and not balanced else 1]
        threads: 256
        chained: true
        args: *args

  many_rows:
    template: sparse_mla/many_rows.cu.j2
    knobs:
      balanced: [0, 1]
      blocks: [64, 132]
      merge_blocks: [2, 4]
      evict_first: [0, 1]
      paired: [0, 1]
      early_groups: [0, 2, 4]
    derived:
      <<: [*shared_derived, {tile_rows: 64, tile_keys: 64}]
      cluster: 1 + paired
      shared_bytes: 227 * 1024
    constraints:
      <<: *constraints
      pairs_share_the_widening: holds_scales or not paired
    heuristics:
      tile_suits_heads: heads > 32
      pairs_have_heads: not paired or heads > 64
      widening_suits_pairs: (early_groups == 2) == (paired == 1) and (holds_scales or early_groups == 0)
      dealt_where_few: *dealt_where_few
      blocks_have_work: *blocks_have_work
    scratch: *scratch
    launches:
      - {<<: *attend, grid: [team, workers, 1 if balanced else tokens], threads: 384, cluster: cluster}
      - *merge_parts

  portable: &portable
    template: sparse_mla/portable.py.j2
    knobs:
      tile_rows: [16, 32, 64]
      tile_keys: [32, 64]
      warps: [4, 8]
      stages: [3]
    derived: &portable_derived
      kv_bytes: 2
      reuse_k: 1
      vector: 16 if holds_scales else 8
      merge_runs: 32
      merge_width: 128
      chained: gpu.arch >= 90
      shared_bytes: tile_rows * (1152 + 2 * tile_keys) + tile_keys * 1152 * (2 if tile_rows < 64 else 3) + 4096
      row_tiles: max(tokens * cdiv(heads, tile_rows), 1)
      splits: max(min(2 * gpu.sms // row_tiles, cdiv(k, 64)), 1)
      split_rows: tokens * heads if splits > 1 else 1
    constraints: &portable_constraints
      aligned: aligned
      fits_shared_memory: shared_bytes <= gpu.shared_bytes_per_block
      sums_fit_tensor_memory: tile_rows < 64 or gpu.arch <= 90
    heuristics:
      tile_suits_heads: tile_rows == 16 or heads > 16
      enough_registers: warps == 8 or tile_rows == 16
      one_on_hopper: gpu.arch != 90 or tile_rows == 16 and tile_keys == 32 and warps == 4
    scratch:
      parts: {dtype: fp32, shape: [split_rows, splits, 512]}
      stats: {dtype: fp32, shape: [split_rows, splits, 2]}
    divisible:
      {q: 16, q_rope: 16, kv: 16, out: 16, parts: 16, rope_offset: 16, q_token_stride: 8, q_head_stride: 8,
       rope_token_stride: 8, rope_head_stride: 8, out_token_stride: 8, out_head_stride: 8, "0": 16}
    launches:
      - entry: attend
        grid: [row_tiles * splits]
        warps: warps
        stages: stages
        chained: chained
        args:
          <<:
            - {kv_cache: kv, block_table: indices}
            - *to_attend
            - &merge_args {<<: *to_merge, seq_lens: indices, kv_scale: lse, scale_on_device: 0, least_run: 64}
      - entry: merge
        grid: [split_rows * 512 // merge_width]
        stages: 1
        chained: chained
        args: *merge_args

  # The same kernels with no promise of alignment, for layouts that nothing else takes.
  unaligned: &unaligned
    <<: *portable
    knobs: {tile_rows: [16], tile_keys: [16], warps: [8], stages: [1]}
    derived: {<<: *portable_derived, vector: 1}
    constraints: {}
    heuristics:
      nothing_else_fits: not aligned
    divisible: {parts: 16}

  # The rest are for batch_invariant=True, where a list's width alone decides how it is split.
  few_rows_invariant:
    <<: *few_rows
    knobs: {tile_rows: [16, 32], tile_keys: [64], stages: [2], balanced: [0], blocks: [8], merge_blocks: [2],
            early_merge: [1], evict_first: [0]}
    derived: {<<: *few_rows_derived, workers: "max(min(blocks, steps), 1)"}
    constraints:
      <<: *constraints
      small_scratch: tokens == 1 or tokens < 65536 and 4 + slots * (4 + 258 * job_rows) <= 16 * 1024 * 1024
    heuristics: &never_searched {only_for_invariance: false}

  portable_invariant:
    <<: *portable
    knobs: {tile_rows: [16], tile_keys: [32], warps: [4], stages: [3]}
    derived: &invariant_derived {<<: *portable_derived, splits: "max(min(cdiv(k, 64), 8), 1)"}
    constraints:
      <<: *portable_constraints
      small_scratch: &small_scratch tokens == 1 or split_rows * splits * 514 <= 16 * 1024 * 1024
    heuristics: *never_searched

  unaligned_invariant:
    <<: *unaligned
    derived: {<<: *invariant_derived, vector: 1}
    constraints: {small_scratch: *small_scratch}
    heuristics: *never_searched

fallbacks:
  - {variant: portable, config: {tile_rows: 16, tile_keys: 32, warps: 4, stages: 3}}
  - {variant: unaligned, config: {tile_rows: 16, tile_keys: 16, warps: 8, stages: 1}}

invariant:
  # Only the number of heads chooses between these two, and no batch changes that.
  - when: gpu.arch == 90
    kernels:
      - variant: few_rows_invariant
        config: &short {tile_rows: 16, tile_keys: 64, stages: 2, balanced: 0, blocks: 8, merge_blocks: 2,
                        early_merge: 1, evict_first: 0}
        up_to: {heads: 16}
      - {variant: few_rows_invariant, config: {<<: *short, tile_rows: 32}}
  - when: gpu.arch != 90
    kernels: [{variant: portable_invariant, config: {tile_rows: 16, tile_keys: 32, warps: 4, stages: 3}}]
  - kernels: [{variant: unaligned_invariant, config: {tile_rows: 16, tile_keys: 16, warps: 8, stages: 1}}]
