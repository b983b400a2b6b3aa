# GLM-4.7-Flash. The keys are those of config.json.
model_type: glm4_moe_lite
hidden_size: 2048
num_attention_heads: 20
q_lora_rank: 768
kv_lora_rank: 512
qk_nope_head_dim: 192
qk_rope_head_dim: 64
v_head_dim: 256
