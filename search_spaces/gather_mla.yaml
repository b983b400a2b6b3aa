# Reads sequences out of a paged cache. Nothing is searched: the first fallback that fits is the kernel.
format: 1
op: gather_mla

variants:
  # No promise of alignment, for layouts that `portable` does not take.
  unaligned: &unaligned
    template: gather_mla/portable.py.j2
    knobs: {tile: [4], warps: [4]}
    derived:
      chained: gpu.arch >= 90
    launches:
      - entry: gather
        grid: ["cdiv(tokens, tile)"]
        warps: warps
        chained: chained

  portable:
    <<: *unaligned
    constraints:
      aligned: aligned
    divisible: {kv_cache: 16, out: 16, page_stride: 8, slot_stride: 8, out_stride: 8}

fallbacks:
  - {variant: portable, config: {tile: 4, warps: 4}}
  - {variant: unaligned, config: {tile: 4, warps: 4}}
