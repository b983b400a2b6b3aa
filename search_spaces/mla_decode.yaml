# Each sequence's rows = heads * q_len queries attend to its paged keys. docs/search-spaces.md explains the keys here.
format: 1
op: mla_decode

variants:
  few_rows: &few_rows
    template: mla_decode/few_rows.cu.j2
    knobs:
      tile_rows: [16, 24, 32]
      tile_keys: [32, 64]
      stages: [2, 3, 4]
      balanced: [0, 1]
      blocks: [64, 128, 132]
      merge: [0, 2]
      merge_blocks: [1, 2]
      early_merge: [0, 1]
      evict_first: [0, 1]
    derived: &few_rows_derived
      ring_bytes: 1024 * cdiv(stages * tile_keys * (592 if kv_bytes == 1 else 1152), 1024)
      other_bytes: tile_rows * (2212 + 148 * stages) + stages * (8 + 16 * kv_bytes) + 40
      shared_bytes: ring_bytes + 1024 * cdiv(other_bytes, 1024)
      row_tiles: &row_tiles max(cdiv(rows, tile_rows), 1)
      steps: &steps cdiv(kv_len, tile_keys)
      most_blocks: &most_blocks min(blocks, gpu.sms)
      team: row_tiles if not balanced or row_tiles <= 4 else 1
      job_rows: &job_rows min(rows, team * tile_rows)
      groups: &groups cdiv(row_tiles, team) if balanced else 1
      jobs: &jobs max(batch * groups, 1)
      largest_cluster: 16 if gpu.sms >= 132 else 8
      splits: min(most_blocks // (jobs * team), min(steps, largest_cluster if merge == 2 else blocks))
      workers: &workers max(most_blocks // team if balanced else splits, 1)
      # 2^62 over a divisor, so that the kernel only multiplies.
      per_head: &per_head cdiv(4611686018427387904, max(heads, 1))
      per_page: &per_page cdiv(4611686018427387904, max(page_size, 1))
      per_group: &per_group cdiv(4611686018427387904, groups)
      slots: 0 if merge == 2 else 2 * workers if balanced else batch * workers * (workers > 1)
      cluster: workers if merge == 2 else 1
    constraints: &few_rows_constraints
      hopper: gpu.arch == 90
      aligned: aligned
      fits_shared_memory: &fits_shared_memory shared_bytes <= gpu.shared_bytes_per_block
      a_cluster_shares_one_job: not balanced or merge != 2
      parts_fit_the_merge: blocks <= 136
      sizes_fit_30_bits: &sizes_fit_30_bits max(kv_len, batch * rows) < 1000000000
      positions_fit_32_bits: &positions_fit_32_bits not balanced or jobs * (steps + 2) * workers < 4294967296
    heuristics:
      tile_suits_rows: >-
        tile_rows == max(16, 8 * cdiv(rows, 8))
        or rows > 32 and batch * row_tiles * steps <= gpu.sms and tile_rows != 24
        or batch == 1 and rows <= 48 and tile_rows == 8 * cdiv(rows, 16)
      # Dealing is quicker to start, but one long sequence among short ones would set its time.
      dealt_where_even: &dealt_where_even >-
        balanced and (batch > 1 or row_tiles > 4)
        or not balanced and (batch == 1 and row_tiles <= 20 or kv_len <= 1024 and 4 * batch * row_tiles <= gpu.sms)
      short_steps_for_one_wave: tile_keys == 64 or batch * row_tiles * steps <= gpu.sms
      ring_suits_steps: stages == (4 if tile_keys == 32 else 4 - kv_bytes)
      blocks_have_work: >-
        blocks == (132 if balanced else 128) or merge == 0 and blocks == 64 and (batch == 1 or batch * kv_len <= 8192)
        or merge == 0 and blocks == 132 and (kv_len > 8192 or batch == 1)
      merge_suits_batch: merge == 0 or kv_len <= 1024
      knobs_of_the_second_kernel: merge == 0 or merge_blocks + early_merge == 1
      evicts_what_one_block_reads: evict_first or row_tiles > 1
      widening_is_faster: kv_bytes == 2 or not balanced
    # A slot has 4 words that say whose it is. Each of its rows has 256 of output and 2 of tally.
    scratch: &scratch
      scratch: {dtype: int32, shape: [4 + slots * (4 + 258 * job_rows)]}
    launches:
      - entry: attend
        grid: [workers, team, 1 if balanced else batch]
        cluster: cluster
        threads: 384
        shared: shared_bytes
        chained: true
        args: &args {table: block_table, lengths: seq_lens, cache: kv_cache}
      - &merge_parts
        entry: merge_parts
        when: merge == 0
        grid: ["max(slots if balanced else workers, 1)", merge_blocks * team if slots else 1,
               batch if slots and not balanced else 1]
        threads: 256
        chained: true
        args: *args

  many_rows:
    template: mla_decode/many_rows.cu.j2
    knobs:
      balanced: [0, 1]
      blocks: [64, 80, 128, 132]
      multicast: [1, 2]
      merge_blocks: [2, 4]
      evict_first: [0, 1]
    derived:
      tile_rows: 64
      tile_keys: 64
      shared_bytes: 227 * 1024
      row_tiles: *row_tiles
      steps: *steps
      most_blocks: *most_blocks
      team: &team row_tiles if not balanced or row_tiles <= 7 else 1 if row_tiles % 2 else 2 if row_tiles % 4 else 4
      job_rows: *job_rows
      groups: *groups
      jobs: *jobs
      splits: &splits min(most_blocks // (jobs * team), steps)
      workers: *workers
      per_head: *per_head
      per_page: *per_page
      per_group: *per_group
      slots: &slots 2 * workers if balanced else batch * workers * (workers > 1)
      cluster: multicast if team % multicast == 0 and page_size % 64 == 0 else 1
    constraints:
      hopper: gpu.arch == 90
      aligned: aligned
      fits_shared_memory: *fits_shared_memory
      parts_fit_the_merge: blocks <= 136
      pairs_at_most: multicast <= 2
      sizes_fit_30_bits: *sizes_fit_30_bits
      positions_fit_32_bits: *positions_fit_32_bits
    heuristics:
      tile_suits_rows: rows > 32
      dealt_where_even: *dealt_where_even
      # Fewer blocks leave less to merge, and half the card can keep memory busy.
      blocks_have_work: >-
        blocks == 132 or blocks == 128 and not balanced
        or blocks < 128 and (row_tiles == 1 or batch * row_tiles * kv_len <= 32768)
      pairs_share_keys: (multicast == 2) == (row_tiles > 1) or multicast == 1 and batch == 1 and row_tiles <= 4
      evicts_what_few_blocks_read: row_tiles <= 20 if evict_first else row_tiles > 1
    scratch: *scratch
    tensor_maps:
      cache_map:
        of: kv_cache
        shape: [pages, page_size, 576]
        strides: [page_stride, slot_stride]
        box: [1, "min(page_size, 64)", 128 // kv_bytes]
        swizzle: 128
    launches:
      - entry: attend
        grid: [team, workers, 1 if balanced else batch]
        cluster: cluster
        threads: 384
        shared: shared_bytes
        chained: true
        args: {<<: *args, map: cache_map}
      - {<<: *merge_parts, when: true}

  widening:
    template: mla_decode/widening.cu.j2
    knobs:
      tile_rows: [16, 24, 32, 40, 48]
      stages: [3, 4]
      balanced: [0, 1]
      blocks: [64, 132]
      merge_blocks: [1, 2, 4]
      early_merge: [0, 1]
    derived:
      tile_keys: 64
      shared_bytes: 1024 * (36 * stages + 8 + cdiv(1192 * tile_rows + 24 * stages + 48, 1024))
      row_tiles: *row_tiles
      steps: *steps
      most_blocks: *most_blocks
      team: *team
      job_rows: *job_rows
      groups: *groups
      jobs: *jobs
      splits: *splits
      workers: *workers
      per_head: *per_head
      per_page: *per_page
      per_group: *per_group
      slots: *slots
      cluster: 1
    constraints:
      hopper: gpu.arch == 90
      an_e4m3_cache: kv_bytes == 1
      aligned: aligned
      fits_shared_memory: *fits_shared_memory
      parts_fit_the_merge: blocks <= 136
      sizes_fit_30_bits: *sizes_fit_30_bits
      positions_fit_32_bits: *positions_fit_32_bits
    heuristics:
      tile_suits_rows: >-
        tile_rows == max(16, 8 * cdiv(rows, 8))
        or batch == 1 and rows <= 64
        and (tile_rows == max(16, 8 * cdiv(rows, 16)) or tile_rows == 16 and kv_len <= 8192)
      dealt_where_even: *dealt_where_even
      ring_suits_steps: stages == 4 or tile_rows > 32 and balanced
      blocks_have_work: blocks == 132 or not balanced and batch * kv_len <= 8192 and blocks == 64
      merge_suits_tile: merge_blocks != (4 if tile_rows <= 32 else 1)
    scratch: *scratch
    launches:
      - entry: attend
        grid: [workers, team, 1 if balanced else batch]
        threads: 384
        shared: shared_bytes
        chained: true
        args: *args
      - {<<: *merge_parts, when: true}

  portable: &portable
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
    constraints: &portable_constraints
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
      - entry: merge
        grid: [split_rows * 512 // merge_width]
        stages: 1
        chained: chained

  # The same kernels with no promise of alignment, for layouts that nothing else takes.
  unaligned: &unaligned
    template: mla_decode/portable.py.j2
    knobs: {tile_rows: [16], tile_keys: [16], warps: [8], stages: [1], reuse_k: [1]}
    derived: {<<: *portable_derived, vector: 1}
    heuristics:
      nothing_else_fits: not aligned
    scratch: *portable_scratch
    divisible: {parts: 16}
    launches: *portable_launches

  # The rest are for batch_invariant=True, where a sequence's own length alone decides how it is split. A low bound
  # only leaves out workers that would have no keys. many_rows cannot serve: a warp's rows decide together to rescale.
  few_rows_invariant:
    <<: *few_rows
    knobs: {tile_rows: [16, 32], tile_keys: [64], stages: [2, 3], balanced: [0], blocks: [32], merge: [0],
            merge_blocks: [1, 2], early_merge: [1], evict_first: [1]}
    derived: {<<: *few_rows_derived, splits: "min(blocks, steps)"}
    constraints:
      <<: *few_rows_constraints
      # With blocks to spare, merge.cuh groups the parts by their number, and not by the number of rows.
      merge_ignores_rows: 16 * merge_blocks >= tile_rows and blocks <= 72
      small_scratch: batch * heads == 1 or 4 + slots * (4 + 258 * job_rows) <= 16 * 1024 * 1024
    heuristics: &never_searched {only_for_invariance: false}

  portable_invariant:
    <<: *portable
    knobs: {tile_rows: [16], tile_keys: [32], warps: [4], stages: [5], reuse_k: [1]}
    derived: &invariant_derived {<<: *portable_derived, least_run: 128, splits: "min(cdiv(kv_len, least_run), 32)"}
    constraints:
      <<: *portable_constraints
      small_scratch: &small_scratch batch * heads == 1 or split_rows * splits * 514 <= 16 * 1024 * 1024
    heuristics: *never_searched

  unaligned_invariant:
    <<: *unaligned
    derived: {<<: *invariant_derived, vector: 1}
    constraints: {small_scratch: *small_scratch}
    heuristics: *never_searched

fallbacks:
  - {variant: portable, config: {tile_rows: 64, tile_keys: 32, warps: 8, stages: 5, reuse_k: 1}}
  - {variant: portable, config: {tile_rows: 16, tile_keys: 32, warps: 4, stages: 5, reuse_k: 1}}
  - {variant: unaligned, config: {tile_rows: 16, tile_keys: 16, warps: 8, stages: 1, reuse_k: 1}}

invariant:
  # A row's products and softmax are the same in a tile of either height.
  - when: gpu.arch == 90 and kv_bytes == 2
    kernels:
      - variant: few_rows_invariant
        config: &short {tile_rows: 16, tile_keys: 64, stages: 2, balanced: 0, blocks: 32, merge: 0, merge_blocks: 1,
                        early_merge: 1, evict_first: 1}
        up_to: {rows: 16}
      - {variant: few_rows_invariant, config: &tall {<<: *short, tile_rows: 32, merge_blocks: 2}}
  - when: gpu.arch == 90 and kv_bytes == 1
    kernels:
      - {variant: few_rows_invariant, config: {<<: *short, stages: 3}, up_to: {rows: 16}}
      - {variant: few_rows_invariant, config: {<<: *tall, stages: 3}}
  - when: gpu.arch != 90
    kernels: [{variant: portable_invariant, config: {tile_rows: 16, tile_keys: 32, warps: 4, stages: 5, reuse_k: 1}}]
  - kernels: [{variant: unaligned_invariant, config: {tile_rows: 16, tile_keys: 16, warps: 8, stages: 1, reuse_k: 1}}]
