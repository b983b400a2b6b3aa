# Qwen3.8-Flash-Next. The keys are those under text_config in config.json.
model_type: qwen4_exp_text
num_attention_heads: 24
num_key_value_heads: 2
head_dim: 256
indexer_n_heads: 4
indexer_head_dim: 128
indexer_compress_ratio: 4
indexer_budget: 2048
