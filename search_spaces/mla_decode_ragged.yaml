# Moves ragged queries into mla_decode's groups and back. Nothing is searched: the first fallback that fits is the kernel.
format: 1
op: mla_decode_ragged

variants:
  # No promise of alignment, for layouts that `portable` does not take.
  unaligned: &unaligned
    template: mla_decode/ragged.py.j2
    knobs: {tile: [4], warps: [4]}
    derived:
      chained: gpu.arch >= 90
      tiles: cdiv(heads, tile)
    launches:
      - entry: move
        grid: [rows * tiles]
        warps: warps
        stages: 1
        chained: chained

  portable:
    <<: *unaligned
    constraints:
      aligned: aligned
    divisible: {wide: 16, wide_out: 16, wide_stride: 8, wide_head_stride: 8, wide_out_stride: 8, wide_out_head_stride: 8}

fallbacks:
  - {variant: portable, config: {tile: 4, warps: 4}}
  - {variant: unaligned, config: {tile: 4, warps: 4}}
