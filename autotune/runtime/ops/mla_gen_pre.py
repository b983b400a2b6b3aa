from ..formats import MLA
from ._absorb import N_MAJOR, declare

DOC = "q_nope[T, H, nope] @ w_uk[H, nope, 512] for each head, summed in float32. Gives [T, H, 512]."
OP = declare("mla_gen_pre", DOC, "q_nope", "w_uk", k=128, n=MLA.latent, layout=N_MAJOR)
