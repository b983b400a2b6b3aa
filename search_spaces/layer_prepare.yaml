# MLALayer's norms, its keys' RoPE, its cache write and its plan. Nothing is searched.
format: 1
op: layer_prepare

variants:
  portable:
    template: layer/prepare.py.j2
    knobs: {tile: [1024, 2048], warps: [1, 4], mixes: [0, 1]}
    derived:
      chained: gpu.arch >= 90
      planners: passes + batch if mixes else passes if passes > 0 else batch
    divisible: {qkv: 16, q_norm: 16, kv_norm: 16, heads: 16, q_rank: 8, heads_width: 8, qkv_stride: 8}
    constraints:
      aligned: aligned
      suits_the_schedule: mixes == is_mixed
      # One warp does a program's scalar work once, and four end sooner. They sum in different orders, so the absorbed
      # form, which may be batch-invariant, always has four.
      suits_the_tokens: (warps == 1) == (passes > 0 and tokens > 1024)
    launches:
      - entry: prepare
        grid: [planners + tokens * (2 if q_rank > 0 else 1)]
        warps: warps
        stages: 1
        chained: chained

fallbacks:
  - {variant: portable, config: {tile: 2048, warps: 4, mixes: 0}}
  - {variant: portable, config: {tile: 2048, warps: 4, mixes: 1}}
  - {variant: portable, config: {tile: 1024, warps: 1, mixes: 0}}
  - {variant: portable, config: {tile: 1024, warps: 1, mixes: 1}}
