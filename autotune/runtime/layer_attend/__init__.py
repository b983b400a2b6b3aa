"""A fused step of MLALayer in decode: attention, with the merge of its splits inside mla_gen_post."""
