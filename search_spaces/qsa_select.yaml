# The last step of qsa_select, from blocks to tokens. Its others are qsa_scores and topk_indices, which are tuned.
format: 1
op: qsa_select

variants:
  portable:
    template: qsa/expand.py.j2
    knobs: {tile: [512], warps: [4]}
    derived:
      chained: gpu.arch >= 90
      parts: cdiv(budget + ratio - 1, tile)
    launches:
      - entry: expand
        grid: [tokens * parts]
        warps: warps
        chained: chained

fallbacks:
  - {variant: portable, config: {tile: 512, warps: 4}}
