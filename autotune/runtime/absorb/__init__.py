"""What mla_gen_pre and mla_gen_post share: out[T, H, N] = x[T, H, K] @ weight[H, K, N], one product for each head."""
