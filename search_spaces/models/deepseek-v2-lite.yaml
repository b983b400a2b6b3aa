# DeepSeek-V2-Lite. The keys are those of config.json.
model_type: deepseek_v2
hidden_size: 2048
num_attention_heads: 16
q_lora_rank: null
kv_lora_rank: 512
qk_nope_head_dim: 128
qk_rope_head_dim: 64
v_head_dim: 128
