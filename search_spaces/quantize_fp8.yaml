# Rounds activations to e4m3. Nothing is searched: the first fallback that fits is the kernel.
format: 1
op: quantize_fp8

variants:
  # No promise of alignment, for layouts that `portable` does not take.
  unaligned: &unaligned
    template: quantize_fp8/portable.py.j2
    knobs: {tile: [8], warps: [4]}
    derived:
      chained: gpu.arch >= 90
    launches:
      - entry: quantize
        grid: ["cdiv(m * cdiv(k, 128), tile)"]
        warps: warps
        chained: chained

  portable:
    <<: *unaligned
    constraints:
      aligned: aligned
    divisible: {x: 16, out: 16, k: 16, x_stride: 8, out_stride: 16}

fallbacks:
  - {variant: portable, config: {tile: 8, warps: 4}}
  - {variant: unaligned, config: {tile: 8, warps: 4}}
