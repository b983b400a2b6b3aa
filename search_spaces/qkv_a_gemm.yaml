# out[m, n] = x[m, k] @ weight[n, k]^T. docs/search-spaces.md explains the keys.
format: 1
op: qkv_a_gemm

variants:
  direct:
    template: qkv_a_gemm/direct.cu.j2
    knobs:
      tile_m: [8, 16]
      tile_n: [8, 16, 32, 64]
      tile_k: [32, 64, 128]
      warps: [4, 8, 16]
      stages: [1, 2, 4]
      split: [1, 2, 4]
      hint: [1, 2, 3]
      x_hint: [0, 3]
    derived:
      shared_bytes: cdiv(cdiv(tile_n, 16) * tile_m // 8, split) * split * warps * 512 + 16
      blocks: split * cdiv(m, tile_m) * cdiv(n, tile_n)
      registers: stages * (tile_n + tile_m) * tile_k // 64
    constraints:
      aligned: aligned and k % 32 == 0
      regs: registers <= 192 and (registers + 40) * warps <= 2048
    heuristics:
      tokens: tile_m < m + 8 and m <= 2 * tile_m
      fills: 64 <= blocks <= 2 * gpu.sms
      in_flight: 3000000 <= blocks * warps * stages * tile_n * tile_k * 2 or warps * stages * tile_k * split == k
      not_deeper: warps * stages * tile_k * split <= k
    launches: &mma
      - entry: multiply
        grid: [split, "cdiv(m, tile_m)", "cdiv(n, tile_n)"]
        threads: 32 * warps
        shared: shared_bytes
        chained: gpu.arch >= 90
        args: [x, weight, out, m, n, k, x_stride, weight_stride, out_stride, static_weight]
  ring:
    template: qkv_a_gemm/ring.cu.j2
    knobs:
      tile_m: [8, 16, 32]
      tile_n: [8, 16, 32, 64]
      tile_k: [64, 128, 256]
      warps: [4, 8]
      stages: [1, 2, 3, 4, 6]
      split: [1, 2, 4]
      hint: [0, 1, 2]
      early: [0, 1]
    derived:
      shared_bytes: warps * stages * (tile_n + tile_m) * tile_k * 2 + cdiv(cdiv(tile_n, 16) * tile_m // 8, split) * split * warps * 512 + 16
      blocks: split * cdiv(m, tile_m) * cdiv(n, tile_n)
    constraints:
      aligned: aligned
      fits: shared_bytes <= gpu.shared_bytes_per_block and (stages > 1 or early)
    heuristics:
      tokens: tile_m < m + 8 and m <= 2 * tile_m
      fills: 64 <= blocks <= 2 * gpu.sms
      one_wave: blocks <= gpu.sms * (233472 // (shared_bytes + 1024))
      in_flight: 3000000 <= blocks * warps * stages * tile_n * tile_k * 2 or warps * stages * tile_k * split == k
      not_deeper: warps * stages * tile_k * split <= k
    launches: *mma
  wgmma:
    template: qkv_a_gemm/wgmma.cu.j2
    knobs:
      tile_m: [8, 16, 32, 64, 128]
      tile_n: [16, 32, 64, 72, 128]
      tile_k: [64, 128, 256]
      stages: [3, 4, 6, 8, 12]
      split: [1, 2, 4]
      prefetch: [0, 4, 12]
      hint: [0, 1]
    derived:
      inbox_bytes: (split > 1) * (cdiv(cdiv(tile_n, 16) * tile_m // 8, split) * split * 512 + 16)
      shared_bytes: 1024 * cdiv(stages * ((tile_n + tile_m) * tile_k * 2 + 16) + inbox_bytes, 1024)
      blocks: split * cdiv(m, tile_m) * cdiv(n, tile_n)
    constraints:
      aligned: aligned
      fits: shared_bytes <= gpu.shared_bytes_per_block
      overrun: 64 * cdiv(tile_n, 64) - tile_n <= stages * tile_k // 64 * tile_m
    heuristics:
      tokens: tile_m < m + 8 and m <= 4 * tile_m and (m <= 2 * tile_m or m > 32)
      fills: 64 <= blocks <= 2 * gpu.sms
      one_wave: blocks <= gpu.sms * (233472 // (shared_bytes + 1024))
      in_flight: 3000000 <= blocks // cdiv(m, tile_m) * stages * tile_n * tile_k * 2 or stages * tile_k * split >= k
      not_deeper: stages * tile_k * split <= k
    tensor_maps:
      x_map: {of: x, shape: [m, k], strides: [x_stride], box: [tile_m, 64], swizzle: 128}
      weight_map: {of: weight, shape: [n, k], strides: [weight_stride], box: [tile_n, 64], swizzle: 128}
    launches:
      - entry: multiply
        grid: [split, "cdiv(m, tile_m)", "cdiv(n, tile_n)"]
        threads: 128 * cdiv(tile_n, 64) + 64
        shared: shared_bytes
        chained: true
        args: [x_map, weight_map, weight, out, m, n, k, weight_stride, out_stride, static_weight]

  portable:
    template: qkv_a_gemm/portable.py.j2
    knobs:
      tile_m: [16, 32, 64, 128]
      tile_n: [32, 64, 128]
      tile_k: [64, 128]
      split: [1, 4, 8]
      warps: [4]
      stages: [3, 5]
    derived:
      merge_tile: 512
      chained: gpu.arch >= 90
      programs: split * cdiv(m, tile_m) * cdiv(n, tile_n)
    constraints:
      aligned: aligned
      fits_shared_memory: stages * (tile_m + tile_n) * tile_k * 2 <= gpu.shared_bytes_per_block
      small_scratch: split == 1 or split * m * n * 4 <= 64 * 1024 * 1024
    heuristics:
      tile_suits_m: tile_m < max(2 * m, 32) and (m <= 2 * tile_m or tile_m == 128)
      fills_the_card: programs >= gpu.sms // 2 or split == 8
      split_is_needed: split == 1 or programs <= 2 * gpu.sms
    scratch:
      parts: {when: split > 1, dtype: fp32, shape: [split, m, n]}
    divisible: {x: 16, weight: 16, out: 16, parts: 16, n: 8, k: 8, x_stride: 8, weight_stride: 8, out_stride: 8}
    launches:
      - &multiply
        entry: multiply
        when: split == 1
        grid: [programs]
        warps: warps
        stages: stages
        chained: chained
        args: [x, weight, out, m, n, k, x_stride, weight_stride, out_stride]
      - <<: *multiply
        when: split > 1
        args: [x, weight, parts, m, n, k, x_stride, weight_stride, n]
      - entry: merge
        when: split > 1
        grid: ["m * cdiv(n, merge_tile)"]
        chained: chained
        args: [parts, out, m, n, out_stride]

  # The same kernel with no promise of alignment, for layouts that nothing else takes.
  unaligned:
    template: qkv_a_gemm/portable.py.j2
    knobs: {tile_m: [32], tile_n: [32], tile_k: [64], split: [1], warps: [4], stages: [2]}
    derived:
      chained: gpu.arch >= 90
      programs: cdiv(m, tile_m) * cdiv(n, tile_n)
    heuristics:
      nothing_else_fits: not aligned
    launches: [*multiply]

  cublas:
    vendor: true
    constraints:
      aligned: aligned

fallbacks:
  - {variant: cublas}
  - {variant: unaligned, config: {tile_m: 32, tile_n: 32, tile_k: 64, split: 1, warps: 4, stages: 2}}
