# The sparse MLALayer's work between the indexer's projections and its logits. Nothing is searched.
format: 1
op: layer_index

variants:
  portable: &portable
    template: layer/index.py.j2
    knobs: {tile: [8], entries: [1024], warps: [1]}
    derived: &derived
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

  # For many groups with small pages, where a planner for each piece of the table would be waves of idle programs.
  wide:
    <<: *portable
    knobs: {tile: [8], entries: [1024], least_pieces: [16], warps: [1]}
    derived:
      <<: *derived
      pieces: max(16 * gpu.sms // max(groups, 1), least_pieces)
    constraints:
      saves_planners: pieces * entries < table_width

fallbacks:
  - {variant: wide, config: {tile: 8, entries: 1024, least_pieces: 16, warps: 1}}
  - {variant: portable, config: {tile: 8, entries: 1024, warps: 1}}
