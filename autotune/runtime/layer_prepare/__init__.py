"""A step of MLALayer: both norms, RoPE of the keys, the cache write, and the plan that attention follows."""
