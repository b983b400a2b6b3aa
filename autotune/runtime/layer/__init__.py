"""MLALayer: a whole attention layer out of the package's operations. Nothing in this file needs torch."""

MIXED_GLUE = ("layer_absorb", "layer_expand", "decode_groups")  # layer_prepare brings them
GLUE = ("layer_prepare", "layer_rows", *MIXED_GLUE)  # a package does not export these
OPERATIONS = (
    "qkv_a_gemm", "fp8_block_gemm", "mla_gen_pre", "mla_decode", "mla_gen_post",
    "gather_mla", "mla_prefill", "merge_states", *GLUE,
)  # fmt: skip

# What it needs besides for a sparse model.
SPARSE_GLUE = ("layer_index",)
SPARSE_OPERATIONS = ("append_indexer_k", "paged_indexer_logits", "topk_indices", "sparse_mla", *SPARSE_GLUE)

# With these too, it fuses its steps and follows its own table.
TABLE = "layer_step"
FUSED = ("layer_q_norm", "layer_gen_pre", "layer_queries", "layer_gen_post", "layer_attend", "layer_whole")
# A sparse layer fuses its decode steps where it has all of these.
SPARSE_FUSED = ("layer_q_norm", "layer_index_norm", "layer_sparse_pre", "layer_gen_post")
