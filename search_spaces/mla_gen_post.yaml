# The same product as mla_gen_pre, at other sizes.
format: 1
op: mla_gen_post
like: mla_gen_pre
