# Joins two parts of an attention. Nothing is searched: the first fallback that fits is the kernel.
format: 1
op: merge_states

variants:
  # No promise of alignment, for layouts that `portable` does not take.
  unaligned: &unaligned
    template: merge_states/portable.py.j2
    knobs: {tile_rows: [16], warps: [4], skips: [0]}
    derived:
      chained: gpu.arch >= 90
      rows: batch * tokens * heads
      programs: min(cdiv(rows, tile_rows), 8 * gpu.sms) if skips else cdiv(rows, tile_rows)
    constraints:
      takes_every_token: offsets == 0
    launches:
      - entry: merge
        grid: [programs]
        warps: warps
        chained: chained

  portable:
    <<: *unaligned
    knobs: {tile_rows: [16], warps: [4], skips: [0, 1]}
    constraints:
      aligned: aligned
      skips_where_asked: offsets > 0 and batch == 1 if skips else offsets == 0
    divisible: {out_a: 16, out_b: 16, out: 16, width: 8, a_batch_stride: 8, a_token_stride: 8, a_head_stride: 8,
                b_batch_stride: 8, b_token_stride: 8, b_head_stride: 8,
                out_batch_stride: 8, out_token_stride: 8, out_head_stride: 8}

fallbacks:
  - {variant: portable, config: {tile_rows: 16, warps: 4, skips: 0}}
  - {variant: unaligned, config: {tile_rows: 16, warps: 4, skips: 0}}
  - {variant: portable, config: {tile_rows: 16, warps: 4, skips: 1}}
