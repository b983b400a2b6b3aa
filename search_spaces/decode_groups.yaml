# Cuts ragged queries into groups for mla_decode. Nothing is searched.
format: 1
op: decode_groups

variants:
  portable:
    template: mla_decode/groups.py.j2
    knobs: {tile: [1024], warps: [2]}
    derived:
      chained: gpu.arch >= 90
      shares: min(max(cdiv(table_width, 4 * tile), 1), 8)
    launches:
      - entry: plan
        grid: [groups * shares]
        warps: warps
        stages: 1
        chained: chained

fallbacks:
  - {variant: portable, config: {tile: 1024, warps: 2}}
