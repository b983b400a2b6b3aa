# MLALayer's RoPE of the queries, and its moves between packed rows and [batch, q_len]. Nothing is searched.
format: 1
op: layer_rows

variants:
  portable:
    template: layer/rows.py.j2
    knobs: {tile: [16], warps: [4]}
    derived:
      chained: gpu.arch >= 90
      tiles: cdiv(heads, tile)
    divisible: {x: 16, turns: 16, out: 16, width: 8, x_stride: 8, out_stride: 8}
    constraints:
      aligned: aligned
    launches:
      - entry: move
        grid: [tokens * tiles]
        warps: warps
        stages: 1
        chained: chained

fallbacks:
  - {variant: portable, config: {tile: 16, warps: 4}}
