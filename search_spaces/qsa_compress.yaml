# Pools raw keys into block keys. Nothing is searched: the first fallback that fits is the kernel.
format: 1
op: qsa_compress

variants:
  portable:
    template: qsa/compress.py.j2
    knobs: {tile_width: [256], warps: [4]}
    derived:
      chained: gpu.arch >= 90
      jobs: cdiv(tokens, ratio) + batch - 1
      # For each request: programs that prefetch, and its part of the 8 MiB that arrive while pooling runs.
      warmers: gpu.sms // max(batch, 1) if chained else 0
      most_warmed: 4194304 // max(batch * head_dim, 1)
    constraints:
      head_fits_the_tile: head_dim <= tile_width
    launches:
      - entry: compress
        grid: [jobs + batch * warmers]
        warps: warps
        stages: 1
        chained: chained

fallbacks:
  - {variant: portable, config: {tile_width: 256, warps: 4}}
