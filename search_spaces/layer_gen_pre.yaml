# A step of MLALayer from q_b_proj's output to attention's query, with the cache write. A row of layer_step chooses
# among these, and a call with no row runs the first fallback that fits.
format: 1
op: layer_gen_pre

variants:
  panel:
    template: layer/gen_pre.cu.j2
    knobs:
      tile_m: [16, 32, 64, 128]
      warps: [4, 8]
      tile_nope: [128, 192]
    derived:
      shared_bytes: tile_m * (2 * (tile_nope + 64) + 72)
      resident: (16 if tile_nope == 128 else 12) // warps
      planners: cdiv(rows, warps)
      blocks: 16 // warps * heads * cdiv(rows, tile_m)
    constraints:
      hopper: gpu.arch == 90
      the_models_size: nope == tile_nope
      sizes_fit_30_bits: rows * heads < 1000000000
    heuristics:
      about_one_wave: >-
        (tile_m == 16 or tile_m < 2 * rows and 2 * blocks > gpu.sms)
        and (tile_m >= min(rows, 128) or blocks <= resident * gpu.sms)
    launches:
      - entry: gen_pre
        grid: [planners + blocks]
        threads: 32 * warps
        shared: shared_bytes
        chained: true
        args: {table: block_table, cache: kv_cache}

fallbacks:
  - {variant: panel, config: {tile_m: 32, warps: 4, tile_nope: 128}, when: gpu.arch == 90, up_to: {head_rows: 1024}}
  - {variant: panel, config: {tile_m: 32, warps: 4, tile_nope: 192}, when: gpu.arch == 90, up_to: {head_rows: 1024}}
  - {variant: panel, config: {tile_m: 64, warps: 8, tile_nope: 128}, when: gpu.arch == 90, up_to: {head_rows: 4096}}
  - {variant: panel, config: {tile_m: 64, warps: 8, tile_nope: 192}, when: gpu.arch == 90, up_to: {head_rows: 4096}}
  - {variant: panel, config: {tile_m: 128, warps: 4, tile_nope: 128}, when: gpu.arch == 90}
  - {variant: panel, config: {tile_m: 128, warps: 4, tile_nope: 192}, when: gpu.arch == 90}
