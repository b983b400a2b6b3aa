# An operation that tilefit lacks. docs/own-operation.md explains it, and docs/search-spaces.md the keys.
#
#   tilefit tune --shape hidden=7168 --space examples/own_operation/space.yaml
#   tilefit emit --out package --space examples/own_operation/space.yaml
#   tilefit check --space examples/own_operation/space.yaml
op: add_rms_norm
declaration: add_rms_norm.py

variants:
  # No promise of alignment, for layouts that `vectors` does not take.
  unaligned: &unaligned
    template: add_rms_norm.py.j2
    knobs: {rows: [1], block: [1024], passes: [2], warps: [4]}
    derived:
      chained: gpu.arch >= 90
      per_thread: rows * block // (32 * warps)
    heuristics:
      only_where_needed: not aligned
    launches:
      - entry: add_rms_norm  # each of its parameters gets the tensor or number of the same name
        grid: ["cdiv(tokens, rows)"]
        warps: warps
        chained: chained

  vectors:
    <<: *unaligned
    knobs:
      rows: [1, 2, 4]
      block: [512, 1024, 2048, 4096, 8192, 16384]
      passes: [1, 2]
      warps: [2, 4, 8, 16, 32]
    constraints:
      aligned: aligned
      row_fits: passes == 2 or hidden <= block
    heuristics:
      whole_vectors: 8 <= per_thread <= 64
      little_padding: block < 2 * hidden or block == 512
      one_pass_if_it_fits: passes == 1 or block < hidden
    divisible: {x: 16, residual: 16, weight: 16, out: 16, total: 16, hidden: 8,
                x_stride: 8, residual_stride: 8, out_stride: 8, total_stride: 8}

fallbacks:
  - {variant: vectors, config: {rows: 1, block: 2048, passes: 2, warps: 8}}
  - {variant: unaligned, config: {rows: 1, block: 1024, passes: 2, warps: 4}}
