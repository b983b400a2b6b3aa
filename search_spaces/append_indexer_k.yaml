# Writes keys into the indexer's cache. Nothing is searched: the first fallback that fits is the kernel.
format: 1
op: append_indexer_k

variants:
  # No promise of alignment, for layouts that `portable` does not take.
  unaligned: &unaligned
    template: append_indexer_k/portable.py.j2
    knobs: {tile: [8], warps: [4]}
    derived:
      chained: gpu.arch >= 90
    launches:
      - entry: append
        grid: ["cdiv(tokens, tile)"]
        warps: warps
        chained: chained

  portable:
    <<: *unaligned
    constraints:
      aligned: aligned
    divisible: {k: 16, k_cache: 16, k_stride: 8, page_stride: 16}

fallbacks:
  - {variant: portable, config: {tile: 8, warps: 4}}
  - {variant: unaligned, config: {tile: 8, warps: 4}}
