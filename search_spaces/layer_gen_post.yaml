# A step of MLALayer from attention's output to o_proj's input. A row of layer_step chooses among these, and a call
# with no row runs the first fallback that fits.
format: 1
op: layer_gen_post

variants:
  panel:
    template: layer/gen_post.cu.j2
    knobs:
      tile_m: [16, 32, 64]
      split: [2, 4]
    derived:
      shared_bytes: tile_m * (1092 + 256 // split) + 16
      resident: min(split, 228 * 1024 // (shared_bytes + 1024))
      head_groups: value // 128
      groups: heads * head_groups
      blocks: split * groups * cdiv(tokens, tile_m)
    constraints:
      hopper: gpu.arch == 90
      whole_groups: value % 128 == 0
      sizes_fit_30_bits: blocks < 1000000000
    heuristics:
      about_one_wave: >-
        (tile_m == 16 or tile_m < 2 * tokens and 2 * blocks > gpu.sms)
        and (tile_m >= min(tokens, 64) and split == 2 or blocks <= resident * gpu.sms)
    launches:
      - entry: gen_post
        grid: [blocks]
        cluster: split if out_bytes == 1 else 1
        threads: 512 // split
        shared: shared_bytes
        chained: true

  tiles:
    template: layer/gen_post.py.j2
    knobs:
      tile_m: [64, 128]
      tile_k: [64, 128]
    derived:
      stages: 4 if tile_k == 64 else 3
      head_groups: value // 128
      groups: heads * head_groups
      programs: groups * cdiv(tokens, tile_m)
    constraints:
      hopper: gpu.arch == 90
      whole_groups: value % 128 == 0
      fits_shared_memory: stages * (tile_m + 128) * tile_k * 2 <= gpu.shared_bytes_per_block
      sizes_fit_30_bits: programs < 1000000000
    heuristics:
      many_rows: head_rows >= 64 * tile_m
    divisible: {x: 16, w_uv: 16, out: 16, x_stride: 8, w_uv_stride: 8}
    launches:
      - {entry: gen_post, grid: [programs], warps: tile_k // 16, stages: stages, chained: true}

fallbacks:
  - {variant: panel, config: {tile_m: 16, split: 4}, when: gpu.arch == 90, up_to: {head_rows: 1024}}
  - {variant: panel, config: {tile_m: 32, split: 4}, when: gpu.arch == 90, up_to: {head_rows: 4096}}
  - {variant: tiles, config: {tile_m: 64, tile_k: 64}, when: gpu.arch == 90}
