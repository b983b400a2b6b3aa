# The sparse MLALayer's work between the indexer's projections and its logits. Nothing is searched.
format: 1
op: layer_index

variants:
  portable:
    template: layer/index.py.j2
    knobs: {tile: [8], entries: [1024], warps: [1]}
    derived:
      chained: gpu.arch >= 90
      pieces: cdiv(table_width, entries)
      parts: 1 + cdiv(heads, tile)
    divisible: {q: 16, turns: 16, keys: 16, codes: 16}  # the layer has just allocated each
    launches:
      - entry: index
        grid: [groups * pieces + tokens * parts]
        warps: warps
        stages: 1
        chained: chained

fallbacks:
  - {variant: portable, config: {tile: 8, entries: 1024, warps: 1}}
