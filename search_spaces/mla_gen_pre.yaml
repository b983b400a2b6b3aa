# out[tokens, heads, n] = x[tokens, heads, k] @ weight[heads, k, n], which mla_gen_post is too.
# docs/search-spaces.md explains the keys.
format: 1
op: mla_gen_pre

variants:
  burst:
    template: absorb/burst.cu.j2
    knobs:
      tile_k: [64, 128, 192, 256, 512]
      tile_m: [8, 16, 32, 48, 64]
      passes: [1, 4]
      tile_n: [16, 32, 64, 128, 256]
      warp_n: [16, 32, 64]
      split: [1, 2, 4, 8]
      ahead: [0, 2]
    derived:
      block_m: passes * tile_m
      warps: tile_n // warp_n * split
      weight_registers: warp_n * tile_k // split // 64
      sum_registers: warp_n * tile_m // 32
      shared_bytes: block_m * tile_k * 2 + (split > 1) * split * tile_m * tile_n * 4
      blocks: heads * cdiv(tokens, block_m) * (n // tile_n)
      bytes_per_sm: cdiv(blocks, gpu.sms) * (tile_n + min(block_m, tokens)) * tile_k * 2
    constraints:
      aligned: aligned
      whole_warps: warp_n <= tile_n and warps <= 8 and tile_k % (32 * split) == 0
      one_pass_with_a_split: passes == 1 or split == 1
      fits_registers: weight_registers <= 128 and sum_registers <= 64
      fits_shared_memory: shared_bytes <= gpu.shared_bytes_per_block
      whole_tiles: k == tile_k and n % tile_n == 0
      strides_fit_32_bits: &strides_fit_32_bits >-
        max(max(max(x_token_stride, x_head_stride), max(weight_head_stride, weight_stride)),
        max(out_token_stride, out_head_stride)) < 1073741824
    heuristics:
      every_scheduler_works: warps >= 4
      prefetch_can_overlap: ahead == 0 or gpu.arch >= 90
      small_shares: split == 1 or 2 * split * tile_m <= tile_k and (k_major or tile_k > 128 or warps == 4)
      short_passes: passes == 1 or tile_m == 16
      few_loads: weight_registers <= 64 or block_m >= 32 and (split > 1 or warp_n == 64 or tile_k == 192)
      warp_suits_tile: >-
        warp_n == min(tile_n, 16 if block_m <= 16 else 32) if k_major
        else warp_n == min(tile_n, 64 if split >= 4 else 32) or passes > 1 and warp_n == 64
      few_rows: &few_rows heads * tokens <= 16384
      tile_suits_tokens: cdiv(tokens, block_m) * block_m <= max(tokens + 7, 4 * tokens // 3)
      square_enough: block_m <= (1 if tile_n == 16 else 2) * tile_n and (block_m >= tokens or tile_n <= 8 * block_m)
      fills_the_card: >-
        5 * blocks >= (2 if heads * tokens <= 512 else 3) * gpu.sms
        or block_m == 8 and tile_n <= (64 if tile_k % 128 else 32)
      one_wave_or_little_read_twice: >-
        blocks <= gpu.sms or block_m >= min(tokens, 32) and blocks <= 2 * gpu.sms
        or block_m >= min(tokens, 48) and tile_n >= min(2 * block_m, n // 2) and blocks <= 8 * gpu.sms
    launches:
      - entry: multiply
        grid: [n // tile_n, "cdiv(tokens, block_m)", heads]
        threads: 32 * warps
        shared: shared_bytes
        chained: gpu.arch >= 90
        args: {all_tokens: tokens, x_token_stride: 2 * x_token_stride, x_head_stride: 2 * x_head_stride,
               weight_head_stride: 2 * weight_head_stride, weight_stride: 2 * weight_stride,
               out_token_stride: 2 * out_token_stride, out_head_stride: 2 * out_head_stride}

  portable:
    template: absorb/portable.py.j2
    knobs:
      tile_m: [16, 64]
      tile_n: [64, 128]
      tile_k: [64]
      warps: [4]
      stages: [4]
    derived: &portable_derived
      chained: gpu.arch >= 90
      programs: heads * cdiv(tokens, tile_m) * cdiv(n, tile_n)
    constraints:
      aligned: aligned
      fits_shared_memory: stages * (tile_m + tile_n) * tile_k * 2 <= gpu.shared_bytes_per_block
    heuristics:
      few_rows: *few_rows
      tile_suits_tokens: (tile_m == 16) == (tokens <= 16)
      burst_may_lose: heads * tokens >= 4096 or n % 16 or k % 64 or (k > 256 and k != 512)
    divisible: {x: 16, weight: 16, out: 16, k: 8, n: 8, x_token_stride: 8, x_head_stride: 8, weight_head_stride: 8,
                weight_stride: 8, out_token_stride: 8, out_head_stride: 8}
    launches: &portable_launches
      - entry: multiply
        grid: [programs]
        warps: warps
        stages: stages
        chained: chained

  # The same kernel with no promise of alignment, for layouts that nothing else takes.
  unaligned:
    template: absorb/portable.py.j2
    knobs: {tile_m: [32], tile_n: [32], tile_k: [64], warps: [4], stages: [2]}
    derived: *portable_derived
    heuristics:
      nothing_else_fits: not aligned
    launches: *portable_launches

  cublas:
    vendor: true
    constraints:
      aligned: aligned
      strides_fit_32_bits: *strides_fit_32_bits

fallbacks:
  - {variant: cublas}
  - &unaligned {variant: unaligned, config: {tile_m: 32, tile_n: 32, tile_k: 64, warps: 4, stages: 2}}

# The first two suit the weights as views of kv_b_proj, with 128 channels a head on the way in and 512 on the way out.
invariant:
  - when: not k_major
    kernels:
      - {variant: burst, config: {tile_k: 128, tile_m: 32, passes: 1, tile_n: 64, warp_n: 32, split: 2, ahead: 0}}
  # Both have the same split, and at least four fragments a warp, which gives each sum one chain of products.
  - when: k_major
    kernels:
      - variant: burst
        config: {tile_k: 512, tile_m: 32, passes: 1, tile_n: 16, warp_n: 16, split: 4, ahead: 0}
        up_to: {tokens: 64}
      - {variant: burst, config: {tile_k: 512, tile_m: 64, passes: 1, tile_n: 32, warp_n: 32, split: 4, ahead: 0}}
  - kernels: [{variant: portable, config: {tile_m: 64, tile_n: 64, tile_k: 64, warps: 4, stages: 4}}]
  - kernels: [*unaligned]
