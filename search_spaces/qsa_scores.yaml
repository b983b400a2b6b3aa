# Packed tokens score the blocks of their requests. docs/search-spaces.md explains the keys here.
format: 1
op: qsa_scores

variants:
  decode:
    template: qsa/decode_scores.cu.j2
    knobs:
      warps: [4, 8]
      tiles: [1, 2, 4]
    derived:
      steps: cdiv(kv_len // ratio, 16 * warps * tiles)
      # Requests are uneven, so a long bound is split a few ways however many rows there are.
      splits: max(min(max(gpu.sms // rows, min(steps // 16, 8)), steps), 1)
    constraints:
      aligned: aligned
      heads_fit_the_tile: heads <= 4 and head_dim == 128
    heuristics:
      tokens_share_no_keys: q_len == 1
      fits_registers: warps * tiles <= 16
    launches:
      - entry: score
        grid: [rows, splits]
        threads: 32 * (warps + 4)
        chained: gpu.arch >= 90

  portable: &portable
    template: qsa/scores.py.j2
    knobs:
      tile_heads: [4, 16]
      tile_width: [128, 256]
      columns: [8, 16, 32, 64]
      tile_keys: [64, 128]
      waves: [2, 4, 8]
    derived: &derived
      any_heads: 0
      chained: gpu.arch >= 90
      warps: 8 if columns >= 64 and tile_keys == 128 else 4
      tiles: cdiv(rows, max(columns // tile_heads, 1))
      steps: cdiv(kv_len // ratio, tile_keys)
      # Requests are uneven, so a long bound is split a few ways however many jobs there are.
      splits: max(min(max(waves * gpu.sms // max(max(tiles, batch), 1), min(steps // 32, 8)), steps), 1)
      programs: (tiles + batch - 1) * splits
      # The key tiles in flight, both parts of q, and the scores on their way out.
      shared_bytes: >-
        2 * tile_width * ((3 if gpu.arch >= 90 else 2) * tile_keys + 2 * columns) + 2 * tile_keys * columns
    constraints:
      aligned: aligned
      whole_tokens: columns >= tile_heads
      heads_fit_the_tile: heads <= tile_heads and head_dim <= tile_width
      fits_shared_memory: shared_bytes <= gpu.shared_bytes_per_block
    heuristics:
      tile_suits_heads: (tile_heads == 4) == (heads <= 4) and (tile_width == 128) == (head_dim <= 128)
      tile_suits_tokens: >-
        (columns * tile_width >= 4096 if q_len * tile_heads * tile_width > 4096
         else columns // 2 < max(q_len * tile_heads, 8) <= columns)
        or batch * q_len <= 32 and columns <= q_len * tile_heads
      tiles_fit_registers: max(tile_keys, 2 * columns) * tile_width <= 16384
      more_waves_split_further: waves == 2 or waves * gpu.sms // 2 < max(tiles, batch) * steps
    divisible: {q: 16, block_keys: 16, norm_weight: 16, cos: 16, sin: 16, head_dim: 8, pairs: 8,
                q_token_stride: 8, q_head_stride: 8, keys_batch_stride: 8, keys_stride: 8,
                cos_batch_stride: 4, cos_stride: 4, sin_batch_stride: 4, sin_stride: 4}
    launches:
      - entry: score
        grid: [programs]
        warps: warps
        stages: 1 if any_heads else 3
        chained: chained

  # The same kernel with no promise of alignment and any number of heads, for calls that nothing else takes.
  unaligned:
    <<: *portable
    knobs: {tile_heads: [8], tile_width: [256], columns: [8], tile_keys: [16], waves: [4]}
    derived: {<<: *derived, any_heads: 1, warps: 8}
    constraints:
      head_fits_the_tile: head_dim <= tile_width
    heuristics:
      nothing_else_fits: not aligned or heads > 16
    divisible: {}

fallbacks:
  - {variant: portable, config: {tile_heads: 4, tile_width: 128, columns: 8, tile_keys: 64, waves: 4}}
  - {variant: portable, config: {tile_heads: 16, tile_width: 256, columns: 16, tile_keys: 64, waves: 4}}
  - {variant: unaligned, config: {tile_heads: 8, tile_width: 256, columns: 8, tile_keys: 16, waves: 4}}
