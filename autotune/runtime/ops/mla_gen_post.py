from ..formats import MLA
from ._absorb import K_MAJOR, declare

DOC = "attn[T, H, 512] @ w_uv[H, 512, v] for each head, summed in float32. Gives [T, H, v]."
OP = declare("mla_gen_post", DOC, "attn", "w_uv", k=MLA.latent, n=128, layout=K_MAJOR)
