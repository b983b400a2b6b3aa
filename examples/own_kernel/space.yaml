# Adds one variant to the built-in ones of qkv_a_gemm. docs/search-spaces.md explains the keys.
#
#   tilefit tune --shape n=576,k=2048 --space examples/own_kernel/space.yaml
#   tilefit emit --out package --space examples/own_kernel/space.yaml
#   tilefit check --space examples/own_kernel/space.yaml
op: qkv_a_gemm

variants:
  dot:
    template: dot.cu.j2
    knobs:
      warps: [2, 4, 8]
      unroll: [2, 8]
    derived:
      blocks: cdiv(n, warps)
    constraints:
      aligned: aligned
    heuristics:
      few_tokens: m <= 4
    launches:
      - entry: multiply  # each of its parameters gets the tensor or number of the same name
        grid: [blocks, m]
        threads: 32 * warps
