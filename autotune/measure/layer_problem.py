"""Random weights and inputs for the whole layer, and a float32 answer for a few of its tokens."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from ..ops.fp8_block_gemm.problem import inputs as product_inputs
from ..ops.problem import Tensors
from ..runtime.formats import MLA
from ..runtime.reference.codes import dequantized
from ..runtime.tensors import DTYPES
from ..workloads.layer import LayerCall
from ..workloads.models import MLA_KEYS, Deployment
from .gate import Wrong, relative_error

THETA, EPS = 1e4, 1e-6  # no value of these, nor YaRN, changes the work
# Relative L2 of one token's output. A wrong scale, position or page gives over 0.3.
MOST_ERROR, MOST_FP8_ERROR = 0.03, 0.15
FILL_PAGES = 4096


def config(deployment: Deployment) -> dict[str, Any]:
    sizes = {key: getattr(deployment.model, key) for key in (*MLA_KEYS, "qk_nope_head_dim", "v_head_dim")}
    return {**sizes, "rope_theta": THETA, "rms_norm_eps": EPS}


def checkpoint(deployment: Deployment, device: str) -> dict[str, Tensor]:
    """Each projection keeps its input's size, so that scores are near 1 and the softmax is not flat."""
    model, sizes, dtype = deployment.model, deployment.projections, DTYPES[deployment.dtype]
    matrices = {"kv_a_proj_with_mqa": (MLA.width, model.hidden_size), "kv_b_proj": sizes["kv_b"], "o_proj": sizes["o"]}
    norms = {"kv_a_layernorm": MLA.latent}
    if model.q_lora_rank:
        matrices |= {"q_a_proj": (model.q_lora_rank, model.hidden_size), "q_b_proj": sizes["q_b"]}
        norms["q_a_layernorm"] = model.q_lora_rank
    else:
        matrices["q_proj"] = sizes["q_b"]
    weights = {f"{name}.weight": torch.rand(width, device=device).add_(0.5).to(dtype) for name, width in norms.items()}
    for name, (n, k) in matrices.items():
        if deployment.fp8_weights:
            made = product_inputs(
                {"m": 1, "n": n, "k": k, "dtype": deployment.dtype, "x_dtype": deployment.dtype}, device
            )
            weights[f"{name}.weight"], weights[f"{name}.weight_scale_inv"] = made["weight"], made["weight_scale"]
        else:
            weights[f"{name}.weight"] = torch.randn(n, k, dtype=dtype, device=device).mul_(k**-0.5)
    return weights


def input_bytes(call: LayerCall, keys: int) -> int:
    """Of the hidden states and the cached rows."""
    own = call.deployment
    return 2 * call.batch * call.q_len * own.model.hidden_size + keys * MLA.width * DTYPES[own.kv_dtype].itemsize


def inputs(call: LayerCall, device: str, lengths: Sequence[int] = ()) -> Tensors:
    """The arguments of the layer, with shuffled pages. Without `lengths`, each sequence has the call's."""
    own, (batch, q_len, kv_len) = call.deployment, (call.batch, call.q_len, call.kv_len)
    normal = functools.partial(torch.randn, dtype=DTYPES[own.dtype], device=device)
    seq_lens = torch.tensor(lengths or [kv_len] * batch, dtype=torch.int32, device=device)
    used = torch.arange(0, kv_len, own.page_size, device=device) < seq_lens[:, None]
    pages = int(used.sum())
    kv_cache = torch.empty(pages, own.page_size, MLA.width, dtype=DTYPES[own.kv_dtype], device=device)
    for part in kv_cache.split(FILL_PAGES):
        part.copy_(normal(part.shape))
    return {
        "hidden": normal(batch * q_len, own.model.hidden_size),
        "kv_cache": kv_cache,
        "block_table": used.int().masked_scatter_(used, torch.randperm(pages, dtype=torch.int32, device=device)),
        "cu_seqlens": torch.arange(batch + 1, dtype=torch.int32, device=device) * q_len,
        "seq_lens": seq_lens,
        "max_seqlen_q": q_len,
        "max_seq_len": kv_len,
    }


def _rotated(x: Tensor, positions: Tensor) -> Tensor:
    """`positions` has the shape of x, less its channels."""
    angles = positions[..., None] * THETA ** -torch.arange(0, MLA.rope, 2, dtype=torch.float64, device=x.device).div(
        MLA.rope
    )
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous())
    return torch.view_as_real(pairs * torch.complex(angles.cos().float(), angles.sin().float())).flatten(-2)


def expected(call: LayerCall, weights: Tensors, tensors: Tensors, sequence: int, tokens: list[int]) -> Tensor:
    """The outputs of those new tokens of one sequence. It reads only the rows that were cached before the call."""
    model, heads, length = call.deployment.model, call.deployment.heads, int(tensors["seq_lens"][sequence])
    nope, cache, cached = model.qk_nope_head_dim, tensors["kv_cache"], length - call.q_len

    def matrix(name: str) -> Tensor:
        weight, scale = weights[f"{name}.weight"], weights.get(f"{name}.weight_scale_inv")
        return dequantized(weight, scale) if scale is not None else weight.float()

    def normed(x: Tensor, name: str) -> Tensor:
        return rms_norm(x, x.shape[-1:], weights[f"{name}.weight"].float(), EPS)

    x = tensors["hidden"][sequence * call.q_len :][: call.q_len].float()
    positions = torch.arange(length, device=x.device)
    latent, k_rope = (x @ matrix("kv_a_proj_with_mqa").T).split([MLA.latent, MLA.rope], 1)
    new = torch.cat([normed(latent, "kv_a_layernorm"), _rotated(k_rope, positions[cached:])], 1)
    pages = cache.view(torch.uint8)[tensors["block_table"][sequence]].view(cache.dtype)
    keys, own = torch.cat([pages.flatten(0, 1)[:cached].float(), new]), positions[cached:][tokens]

    if model.q_lora_rank:
        q = normed(x[tokens] @ matrix("q_a_proj").T, "q_a_layernorm") @ matrix("q_b_proj").T
    else:
        q = x[tokens] @ matrix("q_proj").T
    q_nope, q_rope = q.view(len(tokens), heads, -1).split([nope, MLA.rope], 2)
    w_uk, w_uv = matrix("kv_b_proj").view(heads, -1, MLA.latent).split([nope, model.v_head_dim], 1)
    q = torch.cat([torch.einsum("thp,hpc->thc", q_nope, w_uk), _rotated(q_rope, own[:, None])], 2)
    scores = (q @ keys.T * (nope + MLA.rope) ** -0.5).masked_fill_(positions > own[:, None, None], -torch.inf)
    attended: Tensor = torch.einsum("thc,hvc->thv", scores.softmax(2) @ keys[:, : MLA.latent], w_uv)
    return attended.flatten(1) @ matrix("o_proj").T


def sanity_check(call: LayerCall, weights: Tensors, tensors: Tensors) -> Callable[[Any], float]:
    """For the layer's output: the largest error of the first, middle and last new token of the first and last sequence.

    It raises Wrong.
    """
    tokens = sorted({0, call.q_len // 2, call.q_len - 1})
    answers = {sequence: expected(call, weights, tensors, sequence, tokens) for sequence in {0, call.batch - 1}}

    def check(out: Tensor) -> float:
        if not out.isfinite().all():
            raise Wrong("its output is not finite")
        errors = {
            (sequence, token): relative_error(out[sequence * call.q_len + token], answer)
            for sequence, rows in answers.items()
            for token, answer in zip(tokens, rows, strict=True)
        }
        (sequence, token), error = max(errors.items(), key=lambda item: item[1])
        if not error <= (MOST_FP8_ERROR if "fp8" in call.shape.values() else MOST_ERROR):
            raise Wrong(f"new token {token} of sequence {sequence} has a relative error of {error:.2g}")
        return error

    return check
