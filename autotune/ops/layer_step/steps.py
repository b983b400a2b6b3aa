"""From a row of layer_step to the model that it stands for, and to the calls of its steps."""

from collections.abc import Collection, Mapping
from typing import TypeVar

from ...runtime.formats import MLA, PAGE_SIZE
from ...runtime.layer import FUSED, OPERATIONS
from ...runtime.layer.signature import FUSES, STEPS
from ...runtime.ops._absorb import K_MAJOR, N_MAJOR
from ...runtime.ops.layer_q_norm import MOST_RANK
from ...runtime.ops.layer_whole import MOST_TOKENS
from ...runtime.signature import Shape
from ...workloads.models import Deployment, Model
from ..typical_lengths import LENGTHS

RUNS = (*OPERATIONS, *FUSED)  # every operation of a dense layer
SWITCH, ABSORB_UP_TO = "switch", "absorb_up_to"  # the variant and the one knob of a row that is not a decode step

Chosen = TypeVar("Chosen")


def without_replaced(steps: Mapping[str, Chosen]) -> dict[str, Chosen]:
    """In the order of STEPS."""
    replaced = {step for fused in FUSES.keys() & steps.keys() for step in FUSES[fused]}
    return {step: steps[step] for step in STEPS if step in steps.keys() - replaced}


def variant_of(steps: Collection[str]) -> str:
    return "_".join(["fused", *fused]) if (fused := [step for step in FUSES if step in steps]) else "unfused"


def deployment_of(shape: Shape) -> Deployment:
    """One GPU's share, as a model of its own."""
    heads = {"qk_nope_head_dim": shape["nope"], "v_head_dim": shape["value"]}
    model = Model(shape["k"], shape["heads"], MLA.latent, MLA.rope, shape["n"] - MLA.width or None, **heads)
    return Deployment(model, 1, shape["dtype"], shape["kv_dtype"] == "fp8", fp8_weights=shape["weights"] == "fp8")


def step_shapes(shape: Shape, steps: Collection[str] = ()) -> dict[str, Shape]:
    """For each step of decode, its operation's shape where `steps` run. Some quantise a projection's input."""
    batch, q_len, dtype, sizes = shape["batch"], shape["q_len"], shape["dtype"], deployment_of(shape).projections
    product = {"dtype": dtype, "x_dtype": dtype} if shape["weights"] == "fp8" else {"dtype": dtype}
    cache, tokens = {"dtype": dtype, "kv_dtype": shape["kv_dtype"]}, {"heads": shape["heads"], "tokens": batch * q_len}
    sequences = {"batch": batch, "kv_len": shape["kv_len"], "page_size": PAGE_SIZE}
    timed = {LENGTHS: shape[LENGTHS]} if LENGTHS in shape else {}
    projections = {step: sizes[step] for step in ("qkv_a", "q_b", "o")}
    separate: dict[str, Shape] = {
        **{step: {"m": batch * q_len, "n": n, "k": k, **product} for step, (n, k) in projections.items()},
        "gen_pre": {**tokens, "k": shape["nope"], "n": MLA.latent, "layout": N_MAJOR, "dtype": dtype},
        "gen_post": {**tokens, "k": MLA.latent, "n": shape["value"], "layout": K_MAJOR, "dtype": dtype},
        "decode": {"heads": shape["heads"], "q_len": q_len, **sequences, **cache, **timed},
    }
    q_rank = shape["n"] - MLA.width
    if shape["weights"] == "fp8" and "pre" in steps and q_rank:
        separate["q_b"] = {**separate["q_b"], "x_dtype": "fp8"}
    if shape["weights"] == "fp8" and "post" in steps:
        separate["o"] = {**separate["o"], "x_dtype": "fp8"}
    absorbed = {**tokens, "q_len": q_len, "batch": batch, "nope": shape["nope"], **cache}
    heads = {**tokens, "value": shape["value"], "dtype": dtype}
    fused = {
        "pre": absorbed,
        "queries": {**absorbed, "k": sizes["q_b"][1], "weights": shape["weights"]},
        "post": {**heads, "rows": batch * q_len, "out_dtype": shape["weights"]},
        "attend": {**heads, **sequences, **cache},
        "whole": {**absorbed, **heads, **{name: shape[name] for name in ("n", "k", "weights", "kv_len")}},
    }
    if q_rank > MOST_RANK:
        del fused["pre"]
    if q_len > 1:
        del fused["attend"]
    if batch * q_len > MOST_TOKENS:
        del fused["whole"]
    return {**separate, **fused}
