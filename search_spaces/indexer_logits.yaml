# Each token scores its range of kv_len packed keys. docs/search-spaces.md explains the keys here.
format: 1
op: indexer_logits

variants:
  stream:
    template: indexer/stream.cu.j2
    knobs:
      tile_heads: [32, 64]
      tile_tokens: [2, 4, 8]
      overlap: [0, 1]
      waves: [1, 4]
    derived:
      paged: 0
      registers: 69 + tile_heads * (2 + 2 * overlap + tile_tokens) // 4
      resident: max(512 // registers, 1)
      jobs: &jobs max(cdiv(tokens, tile_tokens), 1)
      splits: max(min(waves * resident * gpu.sms // jobs, cdiv(kv_len, 64)), 1)
    constraints:
      hopper: gpu.arch == 90
      aligned: aligned
      heads_fit_the_tile: heads <= tile_heads
      fits_registers: registers <= 255 and tile_heads * tile_tokens <= 256
      sizes_fit_30_bits: max(max(kv_len, key_stride), jobs * splits) < 1000000000
    heuristics:
      tile_suits_heads: (tile_heads == 32) == (heads <= 32)
      tile_suits_tokens: tile_heads * tile_tokens >= 128
      more_waves_split_further: waves == 1 or waves * resident * gpu.sms // 2 < jobs * cdiv(kv_len, 64)
    launches:
      - entry: score
        grid: [jobs * splits]
        chained: true
        args: &one_sequence {q_len: tokens, q_batch_stride: 0, weights_batch_stride: 0}

  portable: &portable
    template: indexer/portable.py.j2
    knobs:
      tile_tokens: [1, 2]
      tile_heads: [32, 64]
      tile_keys: [64, 128]
      waves: [4]
      warps: [4]
    derived:
      paged: 0
      chained: gpu.arch >= 90
      jobs: *jobs
      splits: max(min(waves * gpu.sms // jobs, cdiv(kv_len, tile_keys)), 1)
    constraints:
      aligned: aligned
    heuristics:
      tile_suits_heads: (tile_heads == 32) == (heads <= 32)
      tile_suits_tokens: tile_tokens <= tokens
      one_on_hopper: gpu.arch != 90 or tile_tokens == 2 and tile_keys == 64
    divisible: {q: 16, k: 16, q_token_stride: 16, q_head_stride: 16, key_stride: 16, "0": 16}
    launches:
      - entry: score
        grid: [jobs * splits]
        warps: warps
        stages: 3
        chained: chained
        args: *one_sequence

  # The same kernel with no promise of alignment, for layouts that nothing else takes.
  unaligned:
    <<: *portable
    knobs: {tile_tokens: [1], tile_heads: [32], tile_keys: [32], waves: [4], warps: [4]}
    constraints: {}
    heuristics:
      nothing_else_fits: not aligned
    divisible: {}

fallbacks:
  - {variant: portable, config: {tile_tokens: 2, tile_heads: 64, tile_keys: 64, waves: 4, warps: 4}}
  - {variant: unaligned, config: {tile_tokens: 1, tile_heads: 32, tile_keys: 32, waves: 4, warps: 4}}
