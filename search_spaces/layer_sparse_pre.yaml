# A step of a sparse MLALayer from its query products to the indexer's logits, with both cache writes. A call runs the
# first fallback that fits.
format: 1
op: layer_sparse_pre

variants:
  panel:
    template: layer/sparse_pre.cu.j2
    knobs:
      tile_m: [32, 64]
      warps: [4, 8]
      tile_nope: [128, 192]
    derived:
      shared_bytes: tile_m * (2 * (tile_nope + 64) + 72)
      resident: (16 if tile_nope == 128 else 12) // warps
      planners: cdiv(rows, warps)
      absorbers: 16 // warps * heads * cdiv(rows, tile_m)
      row_blocks: max(cdiv(index_heads, 8 * warps), 1)
    constraints:
      hopper: gpu.arch == 90
      aligned: aligned
      the_models_size: nope == tile_nope
      sizes_fit_30_bits: rows * (heads + index_heads) < 1000000000 and topk < 1000000000
    launches:
      - entry: sparse_pre
        grid: [planners + absorbers + rows * row_blocks]
        threads: 32 * warps
        shared: shared_bytes
        chained: true
        args: {table: block_table, cache: kv_cache}

fallbacks:
  - {variant: panel, config: {tile_m: 32, warps: 4, tile_nope: 128}, when: gpu.arch == 90, up_to: {head_rows: 1024}}
  - {variant: panel, config: {tile_m: 32, warps: 4, tile_nope: 192}, when: gpu.arch == 90, up_to: {head_rows: 1024}}
  - {variant: panel, config: {tile_m: 64, warps: 8, tile_nope: 128}, when: gpu.arch == 90}
  - {variant: panel, config: {tile_m: 64, warps: 8, tile_nope: 192}, when: gpu.arch == 90}
