"""A step of MLALayer: RoPE of the queries, and moves between packed rows and [batch, q_len]."""
