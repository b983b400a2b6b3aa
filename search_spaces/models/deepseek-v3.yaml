# DeepSeek-V3 and R1. The keys are those of config.json.
model_type: deepseek_v3
hidden_size: 7168
num_attention_heads: 128
q_lora_rank: 1536
kv_lora_rank: 512
qk_nope_head_dim: 128
qk_rope_head_dim: 64
v_head_dim: 128
quantization_config: {quant_method: fp8, fmt: e4m3, weight_block_size: [128, 128]}
