# A decode step of MLALayer from QKV-A's output to attention's query, fused. A row of layer_step chooses among these.
format: 1
op: layer_queries

variants:
  cluster:
    template: layer/queries.cu.j2
    knobs:
      tile_m: [8, 16, 24, 32]
      warps: [6, 12, 16]
      tile_nope: [128, 192]
      ahead: [0, 1]
    derived:
      tile_n: 32
      split: (tile_nope + 64) // tile_n
      registers: min(tile_n * weight_bytes + 64 - 12 * weight_bytes + tile_m, 128)
      token_bytes: tile_m * (260 * warps + 2 * (tile_nope + 64))
      shared_bytes: token_bytes + cdiv(32, split) * tile_nope * 32 + 512 * warps + 272
    constraints:
      hopper: gpu.arch == 90
      fits_shared_memory: shared_bytes <= gpu.shared_bytes_per_block
      the_models_sizes: k == 128 * warps and nope == tile_nope
      one_tile: max(tokens, batch * q_len) <= tile_m
    heuristics:
      tile_suits_tokens: tile_m == 8 * cdiv(tokens, 8)
    launches:
      - entry: queries
        grid: [split, 1 + heads]
        cluster: split
        threads: 32 * warps
        shared: shared_bytes
        chained: true
        args: {table: block_table, cache: kv_cache}
