# A whole decode step of MLALayer in one launch, for few tokens. A row of layer_step chooses among these.
format: 1
op: layer_whole

variants:
  stream:
    template: layer/whole.cu.j2
    knobs:
      tile_rows: [32, 16]
      tile_m: [1, 2, 4, 8]
      tile_nope: [128, 192]
      # The timetable: see whole/stream.cuh. A search starts from each knob's first value.
      pace: [40, 32, 44, 0]
      rush: [0, 1500]
      pause: [600, 0, 1400]
      late_pace: [52, 0]
      window: [6, 3]
      key_lag: [0, 500]
      late_lag: [500, 0]
      early: [2]
    derived:
      shared_bytes: 229024 + 20 * tile_rows
      blocks: gpu.sms
      # A block's rows of each projection.
      qkv_a_rows: 8 * cdiv(n, 8 * blocks)
      q_b_rows: 8 * cdiv(heads * (tile_nope + 64), 8 * blocks)
      o_rows: 8 * cdiv(k, 8 * blocks)
      # Logarithms: of the blocks of a head, and of the warps that merge a slice.
      head_shift: (blocks >= 2 * heads) + (blocks >= 4 * heads) + (blocks >= 8 * heads)
      groups: cdiv(q_len * heads, tile_rows)
      splits: max(min(blocks, 128) // (batch * groups), 1)
      merge_shift: (splits > tile_rows) + (splits > 2 * tile_rows) + (splits > 4 * tile_rows)
      rows: tokens * heads
      heads_mail: 32 * cdiv(tokens * n, 64)
      query_mail: heads_mail + rows * (tile_nope + 64) // 2
      latent_mail: query_mail + 288 * rows
      value_mail: latent_mail + 256 * rows
      tally_mail: value_mail + rows * value // 2
      part_mail: tally_mail + 32 * cdiv(rows * splits, 16)
      mail_words: part_mail + 256 * rows * splits
    constraints:
      hopper: gpu.arch == 90
      fits_shared_memory: shared_bytes <= gpu.shared_bytes_per_block
      the_models_size: nope == tile_nope
      few_tokens: max(tokens, batch * q_len) <= tile_m and tile_m <= 8
      whole_blocks: k % 128 == 0 and rank % 128 == 0 and value % 128 == 0 and n == rank + 576
      the_norm_fits: rank <= 2048
      a_block_for_each_head_and_group: max(heads, batch * groups) <= blocks
      scales_fit: >-
        weight_bytes == 2 or (cdiv(qkv_a_rows, 128) + 1) * k <= 32768
        and (cdiv(o_rows, 128) + 1) * heads * value <= 32768
        and (cdiv(q_b_rows, 128) + 1) * (rank if rank else k) <= 32768
    heuristics:
      tile_suits_tokens: tile_m < 2 * max(tokens, batch * q_len)
      rows_fill_the_tile: tile_rows == 16 or q_len * heads > 16
    scratch:
      mail: {dtype: int32, shape: [mail_words]}
    launches:
      - entry: whole
        grid: [blocks]
        threads: 512
        shared: shared_bytes
        chained: true
        cooperative: true
        args: {table: block_table, cache: kv_cache, key: mail, key_stride: n, q: 0, lengths: 0, places: 0, zero: 0}
