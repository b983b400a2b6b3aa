"""A fused step of MLALayer in decode: both norms, q_b_proj, RoPE, the cache write and mla_gen_pre."""
