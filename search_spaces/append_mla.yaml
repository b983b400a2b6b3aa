# Writes tokens into a paged cache. Nothing is searched: the first fallback that fits is the kernel.
format: 1
op: append_mla

variants:
  # No promise of alignment, for layouts that `portable` does not take.
  unaligned: &unaligned
    template: append_mla/portable.py.j2
    knobs: {tile: [4], warps: [4]}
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
    divisible: {latent: 16, k_rope: 16, kv_cache: 16, latent_stride: 8, rope_stride: 8, page_stride: 8, slot_stride: 8}

fallbacks:
  - {variant: portable, config: {tile: 4, warps: 4}}
  - {variant: unaligned, config: {tile: 4, warps: 4}}
