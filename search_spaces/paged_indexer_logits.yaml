# The q_len newest tokens of each sequence score its paged keys. docs/search-spaces.md explains the keys here.
format: 1
op: paged_indexer_logits

variants:
  stream: &stream
    template: indexer/stream.cu.j2
    knobs: &knobs
      tile_heads: [32, 64]
      tile_tokens: [1, 2, 4]
      overlap: [0, 1]
      waves: [1, 2, 4]
      least_steps: [1, 2]
    derived: &derived
      paged: 1
      registers: 79 + tile_heads * (2 + 2 * overlap + tile_tokens) // 4
      resident: max(512 // registers, 1)
      jobs: &jobs max(batch * cdiv(q_len, tile_tokens), 1)
      splits: max(min(waves * resident * gpu.sms // jobs, cdiv(kv_len, 64 * least_steps)), 1)
      per_page: cdiv(4611686018427387904, max(page_size, 1))  # 2^62 over a divisor, so that the kernel only multiplies
    constraints: &constraints
      hopper: gpu.arch == 90
      aligned: aligned
      heads_fit_the_tile: heads <= tile_heads
      fits_registers: registers <= 255 and tile_heads * tile_tokens <= 256
      sizes_fit_30_bits: max(kv_len, jobs * splits) < 1000000000
    heuristics: &heuristics
      tile_suits_heads: (tile_heads == 32) == (heads <= 32)
      tile_suits_tokens: tile_tokens // 2 < min(q_len, 4) <= tile_tokens
      overlap_needs_tokens: tile_tokens > 1 or not overlap
      steps_are_few: least_steps == 1 or jobs * cdiv(kv_len, 64) < 2 * waves * resident * gpu.sms
      more_waves_split_further: waves == 1 or waves * resident * gpu.sms // 2 < jobs * cdiv(kv_len, 64)
      # Under a bound below 131072 the timed lengths are even, and would hide what one long sequence costs.
      suits_uneven_lengths: batch <= 4 or kv_len <= 2048 or kv_len >= 131072
    launches:
      - &score
        entry: score
        grid: [jobs * splits]
        chained: true
        args: {table: block_table, lengths: seq_lens, cache: k_cache}

  # For pages that start on any word, as those of a size that 4 does not divide do.
  gather:
    <<: *stream
    knobs: &gather_knobs {<<: *knobs, stages: [1, 2], evict_first: [0, 1]}
    constraints:
      <<: *constraints
      aligned: q_aligned
      fits_static_shared_memory: &fits 128 * tile_heads * tile_tokens + 64 * (144 * stages + 8) <= 49152
    heuristics: {<<: *heuristics, stream_does_not_fit: not aligned}

  # The same two for uneven batches. They wait for all the lengths before they read a key.
  balanced: &balanced
    <<: *stream
    derived:
      <<: *derived
      balanced: 1
      tiles: max(cdiv(q_len, tile_tokens), 1)
      most_runs: batch * cdiv(kv_len, 64 * least_steps)
      shares: max(min(max(waves * resident * gpu.sms // tiles - batch, waves * batch // 2), most_runs), 1)
    constraints: &balanced_constraints
      <<: *constraints
      sizes_fit_30_bits: max(max(kv_len, most_runs * least_steps), tiles * (shares + batch)) < 1000000000
    heuristics: &balanced_heuristics
      <<: *heuristics
      steps_are_few: true
      suits_uneven_lengths: batch > 1
    launches: [{<<: *score, grid: [tiles * (shares + batch)]}]

  balanced_gather:
    <<: *balanced
    knobs: *gather_knobs
    constraints: {<<: *balanced_constraints, aligned: q_aligned, fits_static_shared_memory: *fits}
    heuristics: {<<: *balanced_heuristics, stream_does_not_fit: not aligned}

  portable: &portable
    template: indexer/portable.py.j2
    knobs:
      tile_tokens: [1, 2]
      tile_heads: [32, 64]
      tile_keys: [64, 128]
      waves: [4]
      warps: [4]
    derived:
      paged: 1
      chained: gpu.arch >= 90
      jobs: *jobs
      splits: max(min(waves * gpu.sms // jobs, cdiv(kv_len, tile_keys)), 1)
    constraints:
      aligned: aligned
    heuristics:
      tile_suits_heads: (tile_heads == 32) == (heads <= 32)
      tile_suits_tokens: tile_tokens <= q_len
      one_on_hopper: gpu.arch != 90 or tile_tokens == 1 and tile_keys == 64
    divisible: {q: 16, k_cache: 16, q_batch_stride: 16, q_token_stride: 16, q_head_stride: 16, page_stride: 16}
    launches:
      - entry: score
        grid: [jobs * splits]
        warps: warps
        stages: 3
        # So that four programs fit an SM. Unasked, ptxas takes 165.
        registers: 128 if gpu.arch == 90 and tile_tokens * tile_keys <= 64 else 0
        chained: chained

  # The same kernel with no promise of alignment, for layouts that nothing else takes.
  unaligned:
    <<: *portable
    knobs: {tile_tokens: [1], tile_heads: [32], tile_keys: [32], waves: [4], warps: [4]}
    constraints: {}
    heuristics:
      nothing_else_fits: not aligned
    divisible: {}

fallbacks:
  - &portable_kernel {variant: portable, config: {tile_tokens: 1, tile_heads: 64, tile_keys: 64, waves: 4, warps: 4}}
  - variant: gather
    when: gpu.arch == 90
    config: &gathering {tile_heads: 64, tile_tokens: 1, overlap: 0, waves: 2, least_steps: 1, stages: 1, evict_first: 0}
  - &unaligned_kernel {variant: unaligned, config: {tile_tokens: 1, tile_heads: 32, tile_keys: 32, waves: 4, warps: 4}}

# No sum is split, so each kernel gives a logit the same bits in any call. Only the heads choose within a series.
invariant:
  - when: gpu.arch == 90
    kernels:
      - variant: balanced
        config: {tile_heads: 64, tile_tokens: 1, overlap: 0, waves: 2, least_steps: 1}
        up_to: {heads: 64}
      - *portable_kernel
  - when: gpu.arch == 90
    kernels: [{variant: gather, config: *gathering, up_to: {heads: 64}}, *unaligned_kernel]
  - {when: gpu.arch != 90, kernels: [*portable_kernel]}
  - {when: gpu.arch != 90, kernels: [*unaligned_kernel]}
