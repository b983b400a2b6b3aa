# The k best of each token's kv_len scores. docs/search-spaces.md explains the keys here.
format: 1
op: topk_indices

variants:
  graded:
    template: topk_indices/graded.cu.j2
    knobs:
      threads: [128, 256, 512, 1024]
      vectors: [2, 4]
      run_length: [16, 32]
      blocks: [1, 2, 4, 8, 16]
      alone: [4096, 8192]
      held: [32768, 65536, 131072]
      early: [0, 1]
      once: [0, 1]
    derived:
      resident: (1536 if vectors == 2 and blocks == 1 else 1024) // threads
      sharers: tokens * blocks
      longest_part: max(cdiv(kv_len, blocks), min(kv_len, alone))
      # The 32 more are for a row that starts inside a vector. A cluster of 16 is traced anew for each size of room.
      room: (held if blocks > 8 else 32 * cdiv(min(longest_part, held), 32)) + 32
      most_rivals: 512
      fixed_bytes: 5760 + 1024 * blocks
      used_bytes: fixed_bytes + room + 4 * (k + most_rivals)
      # Blocks that start while the kernel before still runs crowd onto the first SMs to fall free. Unused shared
      # memory keeps them to two an SM. Large clusters then need SMs to spare, as each must fit one part of the chip.
      shared_bytes: max(used_bytes, 81920 if gpu.arch == 90 and sharers * (1 if blocks <= 2 else 2) <= gpu.sms else 0)
      # 2 MB in all, which memory delivers in the time that the lengths take to arrive.
      early_scores: min(min(kv_len, 16384 * min(blocks, 8)), 524288 // max(tokens, 1)) * early
    constraints:
      picks_fit_shared_memory: k <= 4096
      fits_shared_memory: shared_bytes <= gpu.shared_bytes_per_block
      sizes_fit_30_bits: max(kv_len, sharers) < 1000000000
    heuristics:
      sharing_fills_idle_sms: >-
        blocks == 1 or kv_len >= 2048 * blocks and kv_len > alone and sharers <= (4 if kv_len > 131072 else 2) * gpu.sms
      long_rows_use_idle_sms: kv_len <= 16384 * blocks or blocks >= 8 or 4 * sharers > gpu.sms
      only_large_clusters_share_short_rows: alone == 8192 or blocks >= 4 and sharers <= gpu.sms
      threads_suit_the_part: >-
        threads == 512 or threads == 1024 and blocks <= 4 or threads == 256 and (sharers > gpu.sms or blocks >= 4)
        or threads == 128 and kv_len <= 16384 and tokens > 4 * gpu.sms
      room_is_used: >-
        held == 32768 or held < 2 * longest_part and (held * blocks <= 131072 or held == 65536 and blocks == 4)
      room_costs_no_threads: >-
        held == 32768 or 2 * min(resident, gpu.shared_bytes_per_block // shared_bytes) > resident
      room_is_free_on_idle_sms: sharers > gpu.sms or 2 * held * blocks > min(kv_len, 131072)
      short_runs_fill_idle_threads: >-
        run_length == 32 and (alone == 8192 or threads == 256) or run_length == 16
        and (sharers <= gpu.sms or threads > 256 and vectors == 4 and kv_len <= 16 * threads)
      small_batches_add_blocks: vectors == 4 or threads < 1024 and blocks == 1 and tokens > 2 * gpu.sms
      early_for_one_wave: >-
        early == (tokens <= 2 * gpu.sms) or not early and threads == 512 and run_length == 32 and alone == 8192
      once_for_many_waves: not once or tokens > 2 * gpu.sms and blocks == 1
    launches:
      - entry: choose
        grid: [sharers]
        cluster: blocks
        threads: threads
        shared: shared_bytes
        chained: gpu.arch >= 90
        args:
          table: block_table
          per_page: cdiv(4611686018427387904, max(page_size, 1))

  portable:
    template: topk_indices/portable.py.j2
    knobs:
      tile: [2048]
      split: [0, 1]
      warps: [8]
    derived:
      chained: gpu.arch >= 90
      splits: max(min(gpu.sms // max(tokens, 1), cdiv(kv_len, tile)), 1) if split else 1
    constraints:
      # Lets the first fallback pass many rows on to the second, and bounds the scratch.
      few_rows_to_split: not split or 2 * tokens <= gpu.sms
    scratch:
      histograms: {dtype: int32, shape: [tokens * splits * 1024 if split else 1]}
    launches:
      - &count
        entry: count_0
        when: split
        grid: [tokens * splits]
        warps: warps
        stages: 1
        chained: chained
        args: {table: block_table}
      - {<<: *count, entry: count_1}
      - {<<: *count, entry: count_2}
      - {<<: *count, entry: count_3}
      - {<<: *count, entry: choose, when: true}

fallbacks:
  - variant: graded
    when: gpu.arch == 90
    config: &few {threads: 512, vectors: 4, run_length: 32, blocks: 4, alone: 8192, held: 32768, early: 1, once: 0}
    up_to: {tokens: 32}
  - {variant: graded, when: gpu.arch == 90, config: {<<: *few, blocks: 1, held: 65536, early: 0}}
  - {variant: portable, config: {tile: 2048, split: 1, warps: 8}}
  - {variant: portable, config: {tile: 2048, split: 0, warps: 8}}
