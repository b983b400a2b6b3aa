"""out[M, N] = x[M, K] @ weight[N, K]^T."""
