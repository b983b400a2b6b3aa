"""From a row of layer_step to the model that it stands for, and to the calls of its steps."""

from ...runtime.absorb.signature import POST, PRE
from ...runtime.cache.layout import LATENT, PAGE_SIZE, ROPE, WIDTH
from ...runtime.signature import Shape
from ...workloads.models import Deployment, Model


def deployment_of(shape: Shape) -> Deployment:
    """One GPU's share, as a model of its own."""
    heads = {"qk_nope_head_dim": shape["nope"], "v_head_dim": shape["value"]}
    model = Model(shape["k"], shape["heads"], LATENT, ROPE, shape["n"] - WIDTH or None, **heads)
    return Deployment(model, 1, shape["dtype"], shape["kv_dtype"] == "fp8", fp8_weights=shape["weights"] == "fp8")


def step_shapes(shape: Shape) -> dict[str, Shape]:
    """For each step of decode, the shape of its operation."""
    batch, heads, dtype, sizes = shape["batch"], shape["heads"], shape["dtype"], deployment_of(shape).projections
    product = {"dtype": dtype, "x_dtype": dtype} if shape["weights"] == "fp8" else {"dtype": dtype}
    cache, tokens = {"dtype": dtype, "kv_dtype": shape["kv_dtype"]}, {"heads": heads, "tokens": batch}
    sequences = {"batch": batch, "kv_len": shape["kv_len"], "page_size": PAGE_SIZE}
    return {
        **{step: {"m": batch, "n": sizes[step][0], "k": sizes[step][1], **product} for step in ("qkv_a", "q_b", "o")},
        "gen_pre": {**tokens, "k": shape["nope"], "n": LATENT, "layout": PRE.layout, "dtype": dtype},
        "gen_post": {**tokens, "k": LATENT, "n": shape["value"], "layout": POST.layout, "dtype": dtype},
        "decode": {"heads": heads, "q_len": 1, **sequences, **cache},
        "queries": {
            **tokens,
            "batch": batch,
            "k": sizes["q_b"][1],
            "nope": shape["nope"],
            "weights": shape["weights"],
            **cache,
        },
        "attend": {**tokens, "value": shape["value"], **sequences, **cache},
    }
