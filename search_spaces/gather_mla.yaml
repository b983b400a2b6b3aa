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
        args: [kv_cache, block_table, cu_seqlens, starts, kv_scale, out, kv_factor, has_starts, scale_on_device,
               holds_scales, tokens, batch, page_size, pages, table_width,
               page_stride, slot_stride, table_stride, out_stride, bad_offsets, bad_position]

  portable:
    <<: *unaligned
    constraints:
      aligned: aligned
    divisible: {kv_cache: 16, out: 16, page_stride: 8, slot_stride: 8, out_stride: 8}

fallbacks:
  - {variant: portable, config: {tile: 4, warps: 4}}
  - {variant: unaligned, config: {tile: 4, warps: 4}}
