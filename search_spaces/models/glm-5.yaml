# GLM-5. The keys are those of config.json.
model_type: glm_moe_dsa
hidden_size: 6144
num_attention_heads: 64
q_lora_rank: 2048
kv_lora_rank: 512
qk_nope_head_dim: 192
qk_rope_head_dim: 64
v_head_dim: 256
index_n_heads: 32
index_head_dim: 128
index_topk: 2048
