# out[m, n] = x[m, k] @ weight[n, k]^T. docs/search-spaces.md explains the keys.
format: 1
op: qkv_a_gemm

variants:
  ring:
    template: qkv_a_gemm/ring.cu.j2
    knobs:
      tile_m: [8, 16, 24, 32]
      tile_n: [8, 16, 24, 32, 48]
      tile_k: [64, 128]
      warps: [4, 8, 16]
      stages: [2, 3, 4, 6]
      split: [1, 2, 4]
      ahead: [256, 1024]
    derived:
      ring_bytes: warps * stages * (tile_n + tile_m) * tile_k * 2
      shared_bytes: ring_bytes + cdiv(cdiv(tile_n, 16) * tile_m // 8, split) * split * warps * 512 + 16
      columns_in_flight: warps * stages * tile_k * split
      blocks: &blocks split * cdiv(m, tile_m) * cdiv(n, tile_n)
    constraints:
      has_clusters: split == 1 or gpu.arch >= 90
      aligned: aligned
      fits_shared_memory: &fits_shared_memory shared_bytes <= gpu.shared_bytes_per_block
      columns_fit_32_bits: &columns_fit_32_bits k < 1073741824
    heuristics:
      few_tokens: m <= 4 * tile_m and (m <= 32 or n * k < 8000000 or gpu.arch != 90)
      tile_suits_m: &tile_suits_m cdiv(m, tile_m) * tile_m < max(m + 8, 4 * m // 3)
      one_wave: &one_wave blocks <= gpu.sms or (split == 1 and n > 48 * gpu.sms)
      fills_the_card: 4 * blocks >= (2 if n * k < 8000000 else 3) * gpu.sms or tile_n == 8
      covers_latency: columns_in_flight * n * 2 >= 3000000 or 2 * columns_in_flight >= k
      no_idle_stage: &no_idle_stage (stages - 1) * columns_in_flight < stages * k
    launches:
      - entry: multiply
        grid: &grid [split, "cdiv(m, tile_m)", "cdiv(n, tile_n)"]
        threads: 32 * warps
        shared: shared_bytes
        chained: gpu.arch >= 90

  wgmma:
    template: qkv_a_gemm/wgmma.cu.j2
    knobs:
      tile_m: [8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128]
      tile_n: [16, 24, 32, 40, 48, 64, 72, 80, 88, 96, 128]
      tile_k: [64, 128, 256]
      stages: [3, 4, 6, 8, 12]
      split: [1, 2, 4]
      overlap: [0, 1]
    derived:
      tokens_tall: cdiv(tile_m, 64) * (64 + tile_n) < cdiv(tile_n, 64) * (64 + tile_m)
      tall: tile_m if tokens_tall else tile_n
      wide: tile_n if tokens_tall else tile_m
      ring_bytes: stages * (tile_n + tile_m) * tile_k * 2
      inbox_bytes: (split > 1) * (cdiv(cdiv(tall, 16) * wide // 8, split) * split * 512 + 16)
      shared_bytes: 1024 * cdiv(ring_bytes + 16 * stages + inbox_bytes, 1024)
      columns_in_flight: stages * tile_k * split
      blocks: *blocks
      estimate: cdiv(blocks, gpu.sms) * (cdiv(tall, 64) * (64 + wide) // split + 40 * (split > 1))
      tokens: cdiv(m, cdiv(m, tile_m))
      rows: min(n, tile_n)
    constraints:
      hopper: gpu.arch == 90
      aligned: aligned
      fits_shared_memory: *fits_shared_memory
      columns_fit_32_bits: *columns_fit_32_bits
      reads_inside_the_rings: 64 * cdiv(tall, 64) - tall <= stages * tile_k // 64 * wide
    heuristics:
      few_token_tiles: m <= max(4 * tile_m, tile_m * tile_m // 8) and (m <= tile_m or m > 16)
      tile_suits_m: *tile_suits_m
      one_wave: *one_wave
      fills_the_card: 4 * blocks >= (2 if n * k < 8000000 else 3) * gpu.sms or tile_n == 16
      deep_ring: ring_bytes >= 98304 or 2 * columns_in_flight >= k
      no_idle_stage: *no_idle_stage
    tensor_maps:
      x_map: {of: x, shape: [m, k], strides: [x_stride], box: [tokens, 64], swizzle: 128}
      weight_map: {of: weight, shape: [n, k], strides: [weight_stride], box: [rows, 64], swizzle: 128}
    launches:
      - entry: multiply
        grid: *grid
        threads: 128 * cdiv(tall, 64) + 64
        shared: shared_bytes
        chained: true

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
      - <<: *multiply
        when: split > 1
        args: {out: parts, out_stride: n}
      - entry: merge
        when: split > 1
        grid: ["m * cdiv(n, merge_tile)"]
        chained: chained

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
  - &unaligned {variant: unaligned, config: {tile_m: 32, tile_n: 32, tile_k: 64, split: 1, warps: 4, stages: 2}}

invariant:
  # With no split, every tile adds K's steps of 16 in order. The limits keep a call near one wave of blocks.
  - when: gpu.arch == 90
    kernels:
      - variant: wgmma
        config: {tile_m: 16, tile_n: 16, tile_k: 256, stages: 6, split: 1, overlap: 1}
        up_to: {m: 16, n: 4224}
      - &narrow
        variant: wgmma
        config: {tile_m: 24, tile_n: 48, tile_k: 256, stages: 6, split: 1, overlap: 1}
        up_to: {m: 72, n: 2112}
      - {<<: *narrow, up_to: {m: 48, n: 3168}}
      - &wide
        variant: wgmma
        config: {tile_m: 32, tile_n: 64, tile_k: 128, stages: 8, split: 1, overlap: 1}
        up_to: {m: 128, n: 4224}
      - {<<: *wide, up_to: {m: 64}}
      - {variant: wgmma, config: {tile_m: 128, tile_n: 64, tile_k: 64, stages: 8, split: 1, overlap: 1}}
  - when: gpu.arch != 90
    kernels: [{variant: portable, config: {tile_m: 64, tile_n: 32, tile_k: 64, split: 1, warps: 4, stages: 5}}]
  - kernels: [*unaligned]
