# MLALayer's keys and values, where only the device knows how many there are. Nothing is searched.
format: 1
op: layer_expand

variants:
  portable: &portable
    template: layer/expand.py.j2
    knobs: {tile_m: [128], tile_n: [128, 256], tile_k: [64], warps: [8], stages: [3]}
    derived:
      chained: gpu.arch >= 90
      programs: min(gpu.sms, cdiv(rows, tile_m) * cdiv(n, tile_n))
    divisible: &divisible
      {kv_cache: 16, weight: 16, out: 16, rope: 16, n: 16, page_stride: 8, slot_stride: 8, weight_stride: 8}
    constraints:
      aligned: aligned
      whole_vectors: n % 16 == 0 and n >= tile_n
    launches:
      - entry: expand
        grid: [programs]
        warps: warps
        stages: stages
        chained: chained

  # An aligned row of e4m3 starts on a multiple of 16 elements.
  e4m3:
    <<: *portable
    divisible: {<<: *divisible, page_stride: 16, slot_stride: 16}

fallbacks:
  - {variant: portable, config: &wide {tile_m: 128, tile_n: 256, tile_k: 64, warps: 8, stages: 3},
     when: kv_bytes == 2 and gpu.arch == 90}
  - {variant: portable, config: &narrow {<<: *wide, tile_n: 128}, when: kv_bytes == 2 and gpu.arch != 90}
  - {variant: e4m3, config: *wide, when: kv_bytes == 1 and gpu.arch == 90}
  - {variant: e4m3, config: *narrow, when: kv_bytes == 1 and gpu.arch != 90}
