"""Patches a model: everything is checked and built first, and then swapped in."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from . import decoder as patched
from .attention import LatentAttention, SharingAttention
from .cache import pages_of
from .support import check_same_numbers, check_stock, decoder_of, layer_config, stock_norms
from .tying import Tied


def patch(model: Any, kernels: ModuleType | None, load: Callable[[], ModuleType]) -> None:
    decoder = decoder_of(model)
    if kernels is not None and not hasattr(kernels, "MLALayer"):
        raise ValueError(
            f"kernels must be an emitted package that has MLALayer, but it is {kernels!r}. "
            "Pass autotune.load(), or the package of a `tilefit emit` that names no operation."
        )
    if not isinstance(first := decoder.layers[0].self_attn, LatentAttention):
        check_stock(decoder)
        _swap_attention(decoder, (kernels or load()).MLALayer)
    elif kernels is not None and first.layer_class is not kernels.MLALayer:
        raise ValueError("the model is already patched with another package. Load it again to change the kernels.")
    else:
        for block in decoder.layers:
            block.self_attn.take_over()
    # Unlike a closure, a partial follows its model into a copy.
    model._prepare_cache_for_generation = functools.partial(_prepare_cache, model)


def _swap_attention(decoder: Any, layer_class: Any) -> None:
    config, dtype = layer_config(decoder), patched.kind_of(decoder).dtype
    check_same_numbers(decoder, config)
    stand_in = SharingAttention if config["model_type"] == "glm_moe_dsa" else LatentAttention
    ours = [stand_in(block.self_attn, index, layer_class, config) for index, block in enumerate(decoder.layers)]
    layers = [attention.new_layer(dtype) for attention in ours]
    for block, attention, layer in zip(decoder.layers, ours, layers, strict=True):
        attention.tied = Tied(attention, layer, takes_over=True)
        block.self_attn = attention.train(decoder.training)
    for norm in stock_norms(decoder):
        norm.forward = functools.partial(patched.normed, norm)
    decoder.rotary_emb.forward = functools.partial(patched.angles, decoder.rotary_emb)
    decoder.forward = functools.partial(patched.forward, decoder)


def _prepare_cache(model: Any, generation_config: Any, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
    """Converts generate's cache at once. For a stock static one, it would build a dense mask and compile the model."""
    if (mask := model_kwargs.get("attention_mask")) is not None and not mask[:, -1].all():
        raise ValueError("a prompt ends in padding, from which generate would go on. Pad with padding_side='left'.")
    type(model)._prepare_cache_for_generation(model, generation_config, model_kwargs, *args, **kwargs)
    for name in patched.CACHE_NAMES:
        if (cache := model_kwargs.get(name)) is not None:
            pages = pages_of(cache, patched.kind_of(model.base_model))
            pages.wants_graph &= not generation_config.disable_compile
