"""A patched decoder's forward pass: the stock one, with our cache and with no mask."""

import dataclasses
import functools
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from .attention import NO_TRAINING
from .cache import pages_of
from .graphs import Replayed, is_capturing
from .pages import Kind, Pages
from .parts import has_indexer
from .steps import ForwardPass, begin_step
from .tying import refresh

CACHE_NAMES = ("past_key_values", "cache")  # transformers renames it between 5.17 and 5.27


def kind_of(decoder: Any) -> Kind:
    indexed = tuple(index for index, block in enumerate(decoder.layers) if has_indexer(block.self_attn))
    return Kind(len(decoder.layers), decoder.norm.weight.dtype, decoder.norm.weight.device, indexed)


@torch.compiler.disable(reason="a patched model captures its own CUDA graph. Use cache_implementation='static'.")  # type: ignore[untyped-decorator]
def forward(
    decoder: Any, input_ids: Tensor | None = None, attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None, past_key_values: Any = None, inputs_embeds: Tensor | None = None,
    use_cache: bool | None = None, cache: Any = None, return_dict: bool | None = None, **options: Any,
) -> Any:  # fmt: skip
    config, kind = decoder.config, kind_of(decoder)
    _check_options(decoder, options)
    if (input_ids is None) == (inputs_embeds is None):
        raise ValueError("pass exactly one of input_ids and inputs_embeds")
    embeds = decoder.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
    if embeds.dim() != 3 or not embeds.numel():
        raise ValueError(f"the input is {list(embeds.shape[:-1])} tokens. Pass [batch, tokens], with at least one.")
    cache = past_key_values if cache is None else cache
    if cache is None and (config.use_cache if use_cache is None else use_cache):
        cache = DynamicCache()
    pages = Pages(kind, is_kept=False) if cache is None else pages_of(cache, kind)
    layers = [block.self_attn.current(kind.dtype) for block in decoder.layers]
    refresh(layers, is_decode=embeds.shape[1] == 1 and pages.columns > 0)
    step = begin_step(pages, embeds.shape[0], embeds.shape[1], attention_mask, position_ids)

    if _can_replay(decoder, pages, step, options):
        if pages.graph is None or pages.graph[0] != (decoder, layers):
            pages.graph = (decoder, layers), Replayed(functools.partial(_run_without_waits, decoder, step, options))
        output = pages.graph[1](embeds)
        changes = {"last_hidden_state": output.last_hidden_state.clone()}
    else:
        output, changes = _run(decoder, step, options, embeds), {}
    changes |= {field.name: cache for field in dataclasses.fields(output) if field.name in CACHE_NAMES}
    output = dataclasses.replace(output, **changes)
    return output if (config.return_dict if return_dict is None else return_dict) else output.to_tuple()


def _option(decoder: Any, options: dict[str, Any], name: str) -> Any:
    return options.get(name, getattr(decoder.config, name, None))


def _check_options(decoder: Any, options: dict[str, Any]) -> None:
    if _option(decoder, options, "output_attentions"):
        raise ValueError("a patched model never forms the weights that output_attentions asks for. Leave it out.")
    if _option(decoder, options, "is_causal") is False:
        raise ValueError("a patched model's attention is always causal. Leave is_causal out.")
    if options.get("cu_seq_lens_q") is not None:
        raise ValueError("a patched model takes no packed batch (cu_seq_lens_q). Give each sequence its own row.")
    if decoder.training and decoder.config.attention_dropout:
        raise ValueError(NO_TRAINING.format("attention_dropout") + " To infer, call model.eval().")


def _can_replay(decoder: Any, pages: Pages, step: ForwardPass, options: dict[str, Any]) -> bool:
    device = pages.kind.device
    if not (pages.wants_graph and step.seq_lens is pages.buffers.attended and device.type == "cuda"):
        return False
    records = any(_option(decoder, options, f"output_{name}") for name in ("hidden_states", "router_logits"))
    return not (records or torch.is_grad_enabled() or is_capturing(device))


def _run(decoder: Any, step: ForwardPass, options: dict[str, Any], embeds: Tensor) -> Any:
    """Given a mask of four dimensions, or for a sparse model one for each type of layer, transformers builds none.

    Nothing reads it, or the positions.
    """
    unread = embeds.new_empty((0, 0, 0, 0))
    mask: Tensor | dict[str, Tensor] = defaultdict(lambda: unread) if step.buffers.index_pages else unread
    return type(decoder).forward(
        decoder, inputs_embeds=embeds, attention_mask=mask, position_ids=unread, use_cache=False, return_dict=True,
        latent_step=step, **options,
    )  # fmt: skip


def angles(rotary: Any, hidden: Tensor, position_ids: Tensor) -> Any:
    """The layer works out its own, but a draft layer has stock attention and shares this module."""
    return type(rotary).forward(rotary, hidden, position_ids) if position_ids.numel() else None


def normed(norm: Any, hidden: Tensor) -> Tensor:
    """The stock norm's maths and roundings, in two launches where it takes eight."""
    unit = torch.rms_norm(hidden, hidden.shape[-1:], None, norm.variance_epsilon)
    weighted: Tensor = norm.weight * unit.to(hidden.dtype)
    return weighted


def _run_without_waits(decoder: Any, step: ForwardPass, options: dict[str, Any], embeds: Tensor) -> Any:
    """Two of transformers' ways to run the experts can read their counts on the host, which a graph cannot."""
    config, chosen = decoder.config, decoder.config._experts_implementation
    config._experts_implementation = "batched_mm" if chosen in (None, "eager", "grouped_mm") else chosen
    try:
        return _run(decoder, step, options, embeds)
    finally:
        config._experts_implementation = chosen
