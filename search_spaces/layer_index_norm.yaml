# The norm before q_b_proj in a sparse MLALayer, beside the product with wk and weights_proj. Nothing is searched.
format: 1
op: layer_index_norm

variants:
  panel:
    template: layer/index_norm.cu.j2
    knobs: {warps: [8]}
    derived:
      # A team of blocks holds the whole matrix.
      team: part_count * part_width // 32
      teams: max(min(cdiv(tokens, 16), 2 * gpu.sms // team), 1)
      multipliers: teams * team
    constraints:
      hopper: gpu.arch == 90
      aligned: aligned
      one_step: k <= 256 * warps and k % 8 == 0
      parts_of_1024_columns: warps == 8
    launches:
      - entry: index_norm
        grid: [multipliers + tokens]
        threads: 32 * warps
        chained: true

fallbacks:
  - {variant: panel, config: {warps: 8}, when: gpu.arch == 90}
