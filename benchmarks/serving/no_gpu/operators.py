"""Stands in for vLLM's compiled operators around attention: norms, RoPE, activations, fp8 products and routing."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Function = Callable[..., Any]
E4M3 = torch.float8_e4m3fn
LIBRARIES: dict[str, torch.library.Library] = {}


def serves(namespace: str, name: str = "") -> Callable[[Function], Function]:
    """Makes a function the CPU's kernel of the operator with its name."""

    def register(function: Function) -> Function:
        library = LIBRARIES.setdefault(namespace, torch.library.Library(namespace, "IMPL"))
        library.impl(name or function.__name__, function, "CPU")
        return function

    return register


def to_e4m3(values: Tensor) -> Tensor:
    return values.clamp(-448, 448).to(E4M3)


@serves("_C")
def weak_ref_tensor(tensor: Tensor) -> Tensor:
    return tensor.detach()


@serves("_C")
def vocab_parallel_embedding(out: Tensor, tokens: Tensor, weight: Tensor, start: int, end: int, *_added: int) -> None:
    out.copy_(weight[tokens.clamp(start, end - 1) - start] * ((tokens >= start) & (tokens < end))[:, None])


@serves("_C")
def rms_norm(out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
    out.copy_(torch.rms_norm(x.float(), x.shape[-1:], weight.float(), eps))


@serves("_C")
def fused_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    rms_norm(x, residual.add_(x), weight, eps)


@serves("_C")
def silu_and_mul(out: Tensor, x: Tensor) -> None:
    gate, up = x.float().chunk(2, -1)
    out.copy_(torch.nn.functional.silu(gate) * up)


@serves("_C")
def rotary_embedding(positions: Tensor, q: Tensor, k: Tensor | None, size: int, table: Tensor, is_neox: bool) -> None:
    cos, sin = table[positions.flatten(), None].float().chunk(2, -1)
    for tensor in (q,) if k is None else (q, k):
        heads = tensor.view(len(cos), -1, size)[..., : table.shape[1]]
        a, b = heads.chunk(2, -1) if is_neox else (heads[..., ::2], heads[..., 1::2])
        first, second = a * cos - b * sin, b * cos + a * sin
        a.copy_(first)
        b.copy_(second)


@serves("_C")
def static_scaled_fp8_quant(out: Tensor, x: Tensor, scale: Tensor, group_shape: Any = None) -> None:
    out.copy_(to_e4m3(x.float() / scale))


@serves("_C")
def per_token_group_fp8_quant(
    x: Tensor, out: Tensor, scales: Tensor, size: int, eps: float, _least: float, most: float, ue8m0: bool, *_: bool
) -> None:
    groups = x.float().unflatten(-1, (-1, size))
    scale = groups.abs().amax(-1).clamp(min=eps) / most
    scales.copy_(scale.log2().ceil().exp2() if ue8m0 else scale)
    out.copy_(to_e4m3(groups / scales[..., None]).flatten(-2))


@serves("_C")
def silu_and_mul_per_block_quant(out: Tensor, x: Tensor, scales: Tensor, size: int, *_: Any) -> None:
    silu_and_mul(product := x.new_empty(out.shape), x)
    per_token_group_fp8_quant(product, out, scales, size, 1e-10, -448, 448, False)


@serves("_C")
def cutlass_scaled_mm(out: Tensor, a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, bias: None) -> None:
    """In blocks of 128."""
    b_scales = b_scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:, : b.shape[1]]
    out.copy_((a.float() * a_scales.repeat_interleave(128, 1)) @ (b.float() * b_scales))


@serves("_C")
def dsv3_fused_a_gemm(out: Tensor, a: Tensor, b: Tensor, enable_pdl: bool = False) -> None:
    out.copy_(a.float() @ b.float())


@serves("_moe_C")
def grouped_topk(
    logits: Tensor, groups: int, _kept: int, count: int, renormalize: bool, factor: float, bias: Tensor, sigmoid: int,
    is_padding: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    assert groups == 1, "this stand-in routes within one group"
    scores = logits.float().sigmoid() if sigmoid else logits.float()
    experts = (scores + bias).topk(count).indices
    weights = scores.gather(1, experts)
    return factor * (weights / weights.sum(1, keepdim=True) if renormalize else weights), experts.int()


@serves("_moe_C")
def topk_softmax(weights: Tensor, experts: Tensor, _rows: Tensor, logits: Tensor, renormalize: bool, *_: Any) -> None:
    best = logits.float().softmax(1).topk(weights.shape[1])
    weights.copy_(best.values / best.values.sum(1, keepdim=True) if renormalize else best.values)
    experts.copy_(best.indices)


@serves("_moe_C")
def moe_align_block_size(
    picks: Tensor, experts: int, block: int, rows: Tensor, owners: Tensor, total: Tensor, local: Tensor | None, *_: Any
) -> None:
    rows.fill_(picks.numel())
    owners.fill_(-1)
    start = 0
    for expert in range(experts):
        own = (picks.flatten() == expert).nonzero()[:, 0]
        if (owner := expert if local is None else int(local[expert])) >= 0:
            end = start + -(-len(own) // block) * block
            rows[start : start + len(own)], owners[start // block : end // block], start = own, owner, end
    total.fill_(start)


@serves("_moe_C")
def moe_sum(terms: Tensor, out: Tensor, picks: Tensor | None = None, local: Tensor | None = None) -> None:
    if picks is not None:
        is_served = picks >= 0 if local is None else (picks >= 0) & (local[picks] >= 0)
        terms = terms.where(is_served[..., None], 0)
    out.copy_(terms.float().sum(1))


@serves("aten", "mm.dtype")
def mm_to(a: Tensor, b: Tensor, out_dtype: torch.dtype) -> Tensor:
    return (a.float() @ b.float()).to(out_dtype)


def experts_product(
    a: Tensor, b: Tensor, out: Tensor, a_scales: Tensor | None, b_scales: Tensor | None, weights: Tensor | None,
    rows: Tensor | None, owners: Tensor, total: Tensor, is_weighted: bool, copies: int, config: dict[str, int],
    **options: Any,
) -> None:  # fmt: skip
    """In place of vLLM's Triton kernel, which takes the interpreter seconds. Row r is from `a[r // copies]`."""
    assert not (options.get("A_is_sorted") or options.get("C_is_sorted"))
    out, a = out.view(-1, out.shape[-1]), a.float() * (1 if a_scales is None else a_scales.repeat_interleave(128, 1))
    if rows is None:
        rows = torch.arange(len(out))
    else:
        rows, owners = rows[: int(total)], owners.repeat_interleave(config["BLOCK_SIZE_M"])[: int(total)]
    out.zero_()
    for expert, weight in enumerate(b.float()):
        if b_scales is not None:
            weight = weight * b_scales[expert].repeat_interleave(128, 0).repeat_interleave(128, 1)
        own = rows[(owners == expert) & (rows < len(out))].long()
        factor = weights.flatten()[own, None] if is_weighted and weights is not None else 1
        out[own] = (a[own // copies] @ weight.T * factor).to(out.dtype)
