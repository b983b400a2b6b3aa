# out[m, n] = x[m, k] @ weight[n, k]^T in block-scaled e4m3. docs/search-spaces.md explains the keys.
format: 1
op: fp8_block_gemm

variants:
  ring:
    template: fp8_block_gemm/ring.cu.j2
    knobs:
      tile_m: [8, 16, 24, 32]
      tile_n: [16, 32, 48, 64]
      warps: [4, 8, 12, 14]
      stages: [2, 3, 4, 7]
      split: [1, 2, 4]  # wins for weights narrower than any preset's, such as 576 x 7168
      ahead: [512, 2048]
    derived:
      x_pitch: &x_pitch x_stride * x_bytes
      ring_bytes: warps * stages * 128 * (tile_n + tile_m * x_bytes + cdiv(tile_m + tile_n // 16, 32))
      fragments: &fragments tile_n // 16 * tile_m // 8
      shared_bytes: ring_bytes + cdiv(fragments, split) * split * warps * 512 + 128
      columns_in_flight: warps * stages * 128 * split
      blocks: &blocks split * cdiv(m, tile_m) * cdiv(n, tile_n)
    constraints:
      converts_e4m3: gpu.arch >= (89 if split == 1 else 90)
      aligned: aligned
      fits_shared_memory: &fits_shared_memory shared_bytes <= gpu.shared_bytes_per_block
      fits_registers: >-
        (tile_m < 32 or tile_n <= 32) if warps <= 8 else (tile_m <= 16 or (tile_n == 16 and warps * tile_m <= 384))
      columns_fit_32_bits: &columns_fit_32_bits k < 1073741824
    heuristics:
      few_tokens: m <= 2 * tile_m
      tile_suits_m: &tile_suits_m cdiv(m, tile_m) * tile_m < max(m + 8, 4 * m // 3)
      one_wave: blocks <= gpu.sms or (split == 1 and m <= tile_m and n > 48 * gpu.sms and tile_n >= 32)
      splits_only_narrow_weights: split == 1 or n < 16 * gpu.sms
      fills_the_card: 4 * blocks >= (2 if n * k < 8000000 else 3) * gpu.sms or (tile_n == 16 and split == 1)
      covers_latency: columns_in_flight * n >= 22000 * gpu.sms or 2 * columns_in_flight >= k
      no_idle_stage: (stages - 1) * columns_in_flight < stages * k or (stages == 2 and warps * split == 4)
    launches:
      - entry: multiply
        grid: &grid [split, "cdiv(m, tile_m)", "cdiv(n, tile_n)"]
        threads: 32 * warps
        shared: shared_bytes
        chained: gpu.arch >= 90
        args: {weight_pitch: weight_stride}

  wgmma:
    template: fp8_block_gemm/wgmma.cu.j2
    knobs:
      tile_m: [8, 16, 24, 32, 48, 64]
      tile_n: [32, 48, 64, 96, 128]
      tile_k: [128, 256, 512]
      stages: [2, 4, 6, 8, 12]
      split: [1, 2, 4]
      teams: [1, 2]
      apart: [0, 1]
    derived:
      quantizes_first: &quantizes_first x_bytes == 2 and apart == 1
      quantizes_inside: &quantizes_inside x_bytes == 2 and apart == 0
      scale_blocks: &scale_blocks cdiv(k, 128)
      boxes: tile_k // 128
      jobs: tile_m // 8 * boxes
      quantizers: quantizes_inside * cdiv(jobs, cdiv(jobs, 12))
      team_warps: 4 * cdiv(tile_n, 64)
      all_warps: teams * team_warps + 3 + quantizers
      fragments: *fragments
      ring_bytes: stages * (tile_n + tile_m * (1 + quantizes_inside)) * tile_k
      inbox_bytes: (split * teams > 1) * (cdiv(fragments, split) * split * teams * 512 + 16)
      shared_bytes: 1024 * cdiv(ring_bytes + stages * (4 * boxes * (tile_m + team_warps) + 24) + inbox_bytes, 1024)
      columns_in_flight: stages * tile_k * split
      blocks: *blocks
      tokens: cdiv(m, cdiv(m, tile_m))
      rows: min(n, tile_n)
    constraints:
      hopper: gpu.arch == 90
      aligned: aligned
      rows_in_sixteens: n % 16 == 0
      fits_shared_memory: *fits_shared_memory
      fits_registers: tile_m * (2 + 3 * boxes) // 4 + 44 <= 512 // cdiv(all_warps, 4) // 8 * 8
      columns_fit_32_bits: *columns_fit_32_bits
      scales_fit_32_bits: not quantizes_first or m * scale_blocks < 2147483648
      reads_inside_the_rings: 16 * team_warps - tile_n <= stages * boxes * tile_m
    heuristics:
      apart_suits_m: apart == 0 or (quantizes_first and m > 32)
      few_token_tiles: m <= max(4 * tile_m, tile_m * tile_m // 8) and (m <= tile_m or m > 16)
      tile_suits_m: *tile_suits_m
      one_wave: blocks <= gpu.sms or (split == 1 and m <= tile_m and tile_n >= 64 and n > 64 * gpu.sms)
      fills_the_card: 4 * blocks >= (2 if n * k < 8000000 else 3) * gpu.sms or (tile_n == 32 and split == 1)
      deep_ring: ring_bytes >= 81920 or 2 * columns_in_flight >= k
      no_idle_stage: (stages - 1) * columns_in_flight < stages * k
      hides_the_scaling: boxes * teams > 1 or tile_n > 64
    scratch: &scratch
      codes: {when: quantizes_first, dtype: fp8, shape: [m, k]}
      scales: {when: quantizes_first, dtype: fp32, shape: [m, scale_blocks]}
    tensor_maps:
      x_map: {of: x, shape: [m, k], strides: [x_stride], box: [tokens, 128 // x_bytes], swizzle: 128}
      codes_map: {of: codes, shape: [m, k], strides: [k], box: [tokens, 128], swizzle: 128}
      weight_map: {of: weight, shape: [n, k], strides: [weight_stride], box: [rows, 128], swizzle: 128}
    launches:
      - &quantize
        entry: quantize
        when: quantizes_first
        grid: ["cdiv(m * scale_blocks, 32)"]
        threads: 256
        chained: true
      - &few_tokens
        entry: multiply
        when: not quantizes_first
        grid: *grid
        threads: 32 * all_warps
        shared: shared_bytes
        chained: true
      - <<: *few_tokens
        when: quantizes_first
        args: {x_map: codes_map, x_scale: scales, x_scale_stride: scale_blocks, x_scale_step: 1}

  persistent:
    template: fp8_block_gemm/persistent.cu.j2
    knobs:
      tile_m: [64, 128, 256]
      tile_n: [32, 48, 64, 80, 96, 112, 128, 136, 144, 160, 176, 192]
      stages: [3, 4, 5, 6, 8, 12]
      pair: [0, 1, 2]
      band: [1024, 2048]
      turns: [0, 1]
    derived:
      quantizes_first: x_bytes == 2
      scale_blocks: *scale_blocks
      math_warps: min(tile_m // 16, 8)
      slabs: cdiv(tile_m, 128)
      overlap: (slabs + 2) * tile_n <= 384
      weight_sharers: 1 + (pair == 1)
      token_sharers: 1 + (pair == 2)
      sharers: weight_sharers * token_sharers
      group: >-
        128 if tile_n % 128 == 0 else 64 if tile_n % 64 == 0 else 32 if tile_n % 32 == 0 else 8 + 8 * (tile_n % 16 == 0)
      stage_bytes: (tile_m + tile_n) * 128 + 16
      scale_bytes: 64 * (tile_m + cdiv(tile_n // group, 4) // 2 * 8 + 4) + 32
      shared_bytes: 1024 * cdiv(stages * stage_bytes + 32 * math_warps * tile_n + scale_bytes, 1024)
      tiles: sharers * cdiv(m, tile_m * weight_sharers) * cdiv(n, tile_n * token_sharers)
      blocks: min(tiles, gpu.sms // sharers * sharers)
      area_of_an_sm: cdiv(tiles, blocks) * tile_m * tile_n
      # Each tile also pays for its edges, and narrow groups for their many scales.
      estimate: cdiv(tiles, blocks) * (tile_m + 48) * (tile_n + 48) * (9 if group == 8 else 8)
      token_share: tile_m // token_sharers
      weight_share: tile_n // weight_sharers
    constraints:
      hopper: gpu.arch == 90
      aligned: aligned
      halves_are_whole_swizzles: tile_n % (8 * weight_sharers) == 0
      turns_take_two_groups: math_warps == 8 or not turns
      fits_shared_memory: *fits_shared_memory
      fits_registers: (slabs + 1 + overlap) * tile_n // 2 + 2 * tile_n // group <= 200
      sizes_fit_32_bits: max(max(m, n), k) < 1073741824 and m * scale_blocks < 2147483648
    heuristics:
      many_tokens: m >= tile_m * weight_sharers // 2 + 1
      deep_ring: >-
        stages == 12 or shared_bytes + stage_bytes * (1 if stages < 6 else stages - 4) > gpu.shared_bytes_per_block
      few_idle_sms: >-
        4 * area_of_an_sm * gpu.sms <= 5 * cdiv(m, 128 if m > 64 else 64) * (128 if m > 64 else 64) * n
        or (tiles <= gpu.sms and tile_n * tile_m < 8192)
      large_tiles_where_there_are_waves: tiles <= gpu.sms or tile_m * tile_n >= min(16384, area_of_an_sm // 3)
      band_matters: band == 1024 or m > 1024
    scratch: *scratch
    tensor_maps:
      x_map: &x_map
        of: x
        shape: [1, m, k]
        strides: [m * x_stride, x_stride]
        box: [1, token_share, 128]
        swizzle: 128
      x_last_map: &x_last_map {<<: *x_map, box: [1, (m - 1) % token_share + 1, 128]}
      codes_map: {<<: *x_map, of: codes, strides: [m * k, k]}
      codes_last_map: {<<: *x_last_map, of: codes, strides: [m * k, k]}
      weight_map: &weight_map
        of: weight
        shape: [1, n, k]
        strides: [n * weight_stride, weight_stride]
        box: [1, weight_share, 128]
        swizzle: 128
      weight_last_map: {<<: *weight_map, box: [1, (n - 1) % weight_share + 1, 128]}
      out_map: {of: out, shape: [m, n], strides: [out_stride], box: [16, 64], swizzle: 128}
      rest_map: {of: out, shape: [m, n], strides: [out_stride], box: [16, "max(tile_n % 64, 8)"]}
    launches:
      - *quantize
      - &many_tokens
        entry: multiply
        when: not quantizes_first
        grid: [blocks]
        threads: 32 * (math_warps + 4)
        shared: shared_bytes
        chained: true
      - <<: *many_tokens
        when: quantizes_first
        args:
          {x_map: codes_map, x_last_map: codes_last_map, x: codes, x_stride: k, x_scale: scales,
           x_scale_stride: scale_blocks, x_scale_step: 1}

  portable:
    template: fp8_block_gemm/portable.py.j2
    knobs:
      tile_m: [16, 32, 64, 128]
      tile_n: [16, 32, 64, 128]
      apart: [0, 1]
      warps: [4, 8]
      stages: [3, 5]
    derived: &portable_derived
      quantizes_first: *quantizes_first
      quantizes_inside: *quantizes_inside
      scale_blocks: *scale_blocks
      groups_at_once: 8
      x_pitch: *x_pitch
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
    scratch: *scratch
    divisible:
      {x: 16, weight: 16, out: 16, codes: 16, n: 8, k: 16, x_stride: 8, x_pitch: 16, weight_stride: 16, out_stride: 8}
    launches:
      - entry: quantize
        when: quantizes_first
        grid: ["cdiv(m * scale_blocks, groups_at_once)"]
        chained: chained
        args: {out: codes, out_stride: k, scales_stride: scale_blocks}
      - &from_codes
        entry: multiply
        when: x_bytes == 1
        grid: [programs]
        warps: warps
        stages: stages
        chained: chained
        args: {x_stride: x_pitch}
      - <<: *from_codes
        when: quantizes_first
        args: {x: codes, x_stride: k, x_scale: scales, x_scale_stride: scale_blocks, x_scale_step: 1}
      - &from_16_bits
        <<: *from_codes
        when: quantizes_inside
        args: {}

  # The same kernel with no promise of alignment, for layouts that nothing else takes.
  unaligned:
    template: fp8_block_gemm/portable.py.j2
    knobs: {tile_m: [16], tile_n: [32], apart: [0], warps: [8], stages: [1]}
    derived: *portable_derived
    heuristics:
      nothing_else_fits: not aligned
    launches: [*from_codes, *from_16_bits]

invariant:
  # With no split and one team, both variants multiply a block of 128 columns in four steps, and add the blocks in order
  # by one fma each. The limits keep a call near one wave of blocks.
  - when: &hopper gpu.arch == 90
    kernels:
      - &fewest
        variant: wgmma
        config: {tile_m: 8, tile_n: 32, tile_k: 512, stages: 6, split: 1, teams: 1, apart: 0}
        up_to: {m: 16, n: 2112}
      - &fewest_wider {<<: *fewest, up_to: {m: 8, n: 4224}}
      - &narrow
        variant: wgmma
        config: {tile_m: 24, tile_n: 48, tile_k: 512, stages: 4, split: 1, teams: 1, apart: 1}
        up_to: {m: 72, n: 2112}
      - &narrow_wider {<<: *narrow, up_to: {m: 48, n: 3168}}
      - &wide
        variant: wgmma
        config: {tile_m: 16, tile_n: 128, tile_k: 256, stages: 4, split: 1, teams: 1, apart: 0}
        up_to: {m: 32}
      - &middling
        variant: persistent
        config: {tile_m: 64, tile_n: 64, stages: 12, pair: 0, band: 1024, turns: 0}
        up_to: {m: 256}
      - &tall {variant: persistent, config: {tile_m: 256, tile_n: 64, stages: 4, pair: 0, band: 1024, turns: 1}}
  - kernels: [&portable {variant: portable, config: {tile_m: 64, tile_n: 64, apart: 1, warps: 4, stages: 3}}]
  - kernels: [&unaligned {variant: unaligned, config: {tile_m: 16, tile_n: 32, apart: 0, warps: 8, stages: 1}}]

fallbacks:
  - {<<: *fewest, when: *hopper}
  - {<<: *fewest_wider, when: *hopper}
  - {<<: *narrow, when: *hopper}
  - {<<: *narrow_wider, when: *hopper}
  - {<<: *wide, when: *hopper, up_to: {m: 16}}
  - {<<: *wide, when: *hopper, up_to: {m: 32, n: 8192}}
  - {<<: *middling, when: *hopper}
  - {<<: *tall, when: *hopper}
  - *portable
  - *unaligned
