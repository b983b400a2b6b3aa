# Quantises tokens into a pair of INT8 caches. Nothing is searched: the first fallback that fits is the kernel.
format: 1
op: append_kv_int8

variants:
  # No promise of alignment, for layouts that `portable` does not take.
  unaligned: &unaligned
    template: append_kv_int8/portable.py.j2
    knobs: {tile: [4], width: [256]}
    derived:
      chained: gpu.arch >= 90
      rows: batch * q_len * kv_heads
    launches:
      - entry: append
        grid: ["cdiv(rows, tile) * cdiv(head_dim, width)"]
        chained: chained

  portable:
    <<: *unaligned
    constraints:
      aligned: aligned
    divisible:
      {k: 16, v: 16, k_cache: 16, v_cache: 16, k_scale: 16, v_scale: 16, head_dim: 16,
       k_batch_stride: 8, k_token_stride: 8, k_head_stride: 8, v_batch_stride: 8, v_token_stride: 8, v_head_stride: 8,
       k_cache_batch_stride: 16, k_cache_head_stride: 16, k_cache_slot_stride: 16, k_scale_stride: 4,
       v_cache_batch_stride: 16, v_cache_head_stride: 16, v_cache_slot_stride: 16, v_scale_stride: 4}

fallbacks:
  - {variant: portable, config: {tile: 4, width: 256}}
  - {variant: unaligned, config: {tile: 4, width: 256}}
