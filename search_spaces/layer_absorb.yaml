# The absorb products of MLALayer's mixed calls. Nothing is searched: the first fallback that fits is the kernel.
format: 1
op: layer_absorb

variants:
  portable:
    template: layer/absorb.py.j2
    knobs: {back: [0, 1], tile_m: [32, 64], tile_n: [32, 128], tile_k: [64, 128], warps: [4], stages: [3, 5]}
    derived:
      chained: gpu.arch >= 90
      row_tiles: cdiv(rows, tile_m)
      parts: (width if back else 512) // tile_n
    divisible: {x: 16, weight: 16, out: 16, width: 16, x_stride: 8, x_head_stride: 8, weight_stride: 8,
                weight_head_stride: 8, out_stride: 8, out_head_stride: 8}
    constraints:
      aligned: aligned
      goes_that_way: back == is_back
      whole_tiles: width % (tile_n if back else tile_k) == 0
      # Small tiles spread a head's weight over more SMs, and ask for all of it at once.
      small_tiles_for_little_work: tile_m == 64 or row_tiles * heads <= gpu.sms
    launches:
      - entry: multiply
        grid: [heads * row_tiles * parts]
        warps: warps
        stages: stages
        chained: chained

fallbacks:
  - {variant: portable, config: {back: 0, tile_m: 64, tile_n: 128, tile_k: 64, warps: 4, stages: 3}}
  - {variant: portable, config: {back: 1, tile_m: 32, tile_n: 32, tile_k: 128, warps: 4, stages: 5}}
  - {variant: portable, config: {back: 1, tile_m: 64, tile_n: 128, tile_k: 64, warps: 4, stages: 3}}
