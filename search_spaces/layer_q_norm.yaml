# The norm before MLALayer's q_b_proj, where layer_gen_pre does the rest of layer_prepare's work. Nothing is searched.
format: 1
op: layer_q_norm

variants:
  row:
    template: layer/q_norm.cu.j2
    knobs: {warps: [8]}
    constraints:
      hopper: gpu.arch == 90
      aligned: aligned
      one_step: k <= 256 * warps and k % 8 == 0
    launches:
      - entry: q_norm
        grid: [tokens]
        threads: 32 * warps
        chained: true

fallbacks:
  - {variant: row, config: {warps: 8}, when: gpu.arch == 90}
