# MLALayer's norms, its keys' RoPE, its cache write and its plan. Nothing is searched.
format: 1
op: layer_prepare

variants:
  portable:
    template: layer/prepare.py.j2
    knobs: {tile: [2048], warps: [4]}
    derived:
      chained: gpu.arch >= 90
      planners: passes if passes > 0 else batch
    divisible: {qkv: 16, q_norm: 16, kv_norm: 16, heads: 16, q_rank: 8, heads_width: 8, qkv_stride: 8}
    constraints:
      aligned: aligned
    launches:
      - entry: prepare
        grid: [planners + tokens * (2 if q_rank > 0 else 1)]
        warps: warps
        stages: 1
        chained: chained
        args: [qkv, q_norm, kv_norm, frequencies, kv_cache, block_table, cu_seqlens, seq_lens, kv_scale,
               turns, spans, heads, sources, lengths, places, eps, rope_factor, kv_factor,
               tokens, batch, q_rank, interleaved, scale_on_device, holds_scales, kv_len, q_len, total, chunk,
               passes, planners, heads_width, page_size, pages, qkv_stride, page_stride, slot_stride, table_stride,
               bad_offsets, too_many_tokens, too_long, total_too_long, bad_page]

fallbacks:
  - {variant: portable, config: {tile: 2048, warps: 4}}
