# out[m, n] = x[m, k] @ weight[n, k]^T in block-scaled e4m3. docs/search-spaces.md explains the keys.
format: 1
op: fp8_block_gemm

variants:
  portable:
    template: fp8_block_gemm/portable.py.j2
    knobs:
      tile_m: [16, 32, 64, 128]
      tile_n: [16, 32, 64, 128]
      apart: [0, 1]
      warps: [4, 8]
      stages: [3, 5]
    derived: &portable_derived
      quantizes_first: x_bytes == 2 and apart == 1
      quantizes_inside: x_bytes == 2 and apart == 0
      groups_at_once: 8
      x_pitch: x_stride * x_bytes
      chained: gpu.arch >= 90
      programs: cdiv(m, tile_m) * cdiv(n, tile_n)
    constraints:
      aligned: aligned
      fits_shared_memory: (stages + 1) * ((1 + quantizes_inside) * tile_m + tile_n) * 128 <= gpu.shared_bytes_per_block
    heuristics:
      tile_suits_m: tile_m < max(2 * m, 32) and (m <= 4 * tile_m or tile_m >= 64)
      fills_the_card: programs >= gpu.sms // 2 or tile_n == 16
      few_waves: programs <= 4 * gpu.sms or tile_n == 128
      warps_suit_the_tile: (warps == 8) == (tile_m * tile_n > 8192)
      apart_suits_m: apart == 1 or (quantizes_inside and m <= 32)
    scratch:
      codes: {when: quantizes_first, dtype: fp8, shape: [m, k]}
      scales: {when: quantizes_first, dtype: fp32, shape: [m, "cdiv(k, 128)"]}
    divisible:
      {x: 16, weight: 16, out: 16, codes: 16, n: 8, k: 16, x_stride: 8, x_pitch: 16, weight_stride: 16, out_stride: 8}
    launches:
      - entry: quantize
        when: quantizes_first
        grid: ["cdiv(m * cdiv(k, 128), groups_at_once)"]
        chained: chained
        args: [x, codes, scales, ue8m0, m, k, x_stride, k, "cdiv(k, 128)"]
      - &from_codes
        entry: multiply
        when: x_bytes == 1
        grid: [programs]
        warps: warps
        stages: stages
        chained: chained
        args: [x, x_pitch, x_scale, x_scale_stride, x_scale_step,
               weight, weight_stride, weight_scale, weight_scale_stride, weight_scale_step, out, out_stride, m, n, k]
      - <<: *from_codes
        when: quantizes_first
        args: [codes, k, scales, "cdiv(k, 128)", 1,
               weight, weight_stride, weight_scale, weight_scale_stride, weight_scale_step, out, out_stride, m, n, k]
      - &from_16_bits
        <<: *from_codes
        when: quantizes_inside
        args: [x, x_stride, ue8m0,
               weight, weight_stride, weight_scale, weight_scale_stride, weight_scale_step, out, out_stride, m, n, k]

  # The same kernel with no promise of alignment, for layouts that nothing else takes.
  unaligned:
    template: fp8_block_gemm/portable.py.j2
    knobs: {tile_m: [16], tile_n: [32], apart: [0], warps: [8], stages: [1]}
    derived: *portable_derived
    heuristics:
      nothing_else_fits: not aligned
    launches: [*from_codes, *from_16_bits]

fallbacks:
  - {variant: portable, config: {tile_m: 64, tile_n: 64, apart: 1, warps: 4, stages: 3}}
  - {variant: unaligned, config: {tile_m: 16, tile_n: 32, apart: 0, warps: 8, stages: 1}}
