# A decode step of MLALayer from attention's query to o_proj's input, with the merge of the splits fused into
# mla_gen_post. A row of layer_step chooses among these. The first kernel and its names are mla_decode's few_rows.
format: 1
op: layer_attend

variants:
  few_rows:
    template: layer/attend.cu.j2
    knobs:
      tile_rows: [16, 24, 32]
      stages: [2, 3]
      balanced: [0, 1]
      blocks: [64, 96, 132]
      early_merge: [0, 1]
      tile_m: [1, 8, 32]
      tile_value: [128, 256]
    derived:
      tile_keys: 64
      merge: 0
      evict_first: 1
      ring_bytes: 1024 * cdiv(stages * tile_keys * (592 if kv_bytes == 1 else 1152), 1024)
      other_bytes: tile_rows * (2212 + 148 * stages) + stages * (8 + 16 * kv_bytes) + 40
      shared_bytes: ring_bytes + 1024 * cdiv(other_bytes, 1024)
      projection_bytes: 27408 + cdiv(tile_m, 8) * (1536 + 32 * tile_value)
      most_blocks: min(blocks, gpu.sms)
      workers: most_blocks if balanced else max(min(most_blocks // batch, cdiv(kv_len, tile_keys)), 1)
      slots: 2 * workers if balanced else batch * workers * (workers > 1)
      per_head: cdiv(4611686018427387904, heads)
      per_page: cdiv(4611686018427387904, page_size)
    constraints:
      hopper: gpu.arch == 90
      fits_shared_memory: shared_bytes <= gpu.shared_bytes_per_block
      parts_fit_the_merge: blocks <= 136
      the_models_sizes: heads <= tile_rows and value == tile_value
      one_tile: batch <= tile_m
      positions_fit_32_bits: kv_len <= 16777216
    heuristics:
      tile_suits_heads: tile_rows == max(16, 8 * cdiv(heads, 8))
      tile_suits_batch: tile_m == (1 if batch == 1 else 8 if batch <= 8 else 32)
      ring_suits_cache: stages == 4 - kv_bytes
      dealt_where_even: not balanced if batch == 1 or kv_len <= 1024 else balanced
      # Fewer blocks leave less to merge, and let the next kernels start on the other SMs.
      blocks_have_work: blocks == 132 or batch == 1 or blocks == 64 and batch * kv_len <= 8192
    scratch:
      scratch: {dtype: int32, shape: [4 + slots * (4 + 258 * heads)]}
      whole: {dtype: dtype, shape: [batch, heads, 512]}
      lse: {dtype: fp32, shape: [batch, heads]}
    launches:
      - entry: attend
        grid: [workers, 1, 1 if balanced else batch]
        threads: 384
        shared: shared_bytes
        chained: true
        args: &args
          {table: block_table, lengths: seq_lens, cache: kv_cache, rope_offset: 0, cluster: 1,
           q_len: 1, causal: 0, q_token_stride: 0, rope_token_stride: 0,
           rows: heads, job_rows: heads, groups: 1, per_group: 4611686018427387904,
           out: whole, out_batch_stride: 512 * heads, out_token_stride: 0, out_head_stride: 512,
           lse_batch_stride: heads, lse_token_stride: 0, lse_head_stride: 1}
      - entry: project
        grid: [8, heads]
        threads: 256
        shared: projection_bytes
        chained: true
        args: {<<: *args, result: out}
