"""The submodules of attention. In a patched model they only hold parameters, under the checkpoint's names."""

import functools
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor

from ..runtime.layer.state import without_cast
from ..runtime.reference.codes import E4M3

INDEXER = "indexer"


class Projection(torch.nn.Module):
    """Only its parameters. It is no Linear, or an adapter could wrap it and never run."""

    def __init__(self, stock: torch.nn.Module) -> None:
        super().__init__()
        for name, parameter in stock.named_parameters():
            self.register_parameter(name, parameter)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        is_e4m3 = self.get_parameter("weight").dtype == E4M3
        super()._apply(functools.partial(without_cast, fn) if is_e4m3 else fn, recurse)  # type: ignore[no-untyped-call]
        return self


class Parts(torch.nn.Module):
    """Those of a stock attention module or indexer. Norms stay: transformers makes a draft layer's of their class."""

    def __init__(self, stock: torch.nn.Module) -> None:
        super().__init__()
        for name, part in stock.named_children():
            self.add_module(name, part if "norm" in name else Parts(part) if name == INDEXER else Projection(part))


def has_indexer(attention: torch.nn.Module) -> bool:
    return attention._modules.get(INDEXER) is not None


def parts_of(attention: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """Its submodules and its indexer's, by name. Every step asks, and named_modules() would be much slower."""
    parts = {name: part for name, part in attention._modules.items() if part is not None}
    if INDEXER in parts:
        parts |= {f"{INDEXER}.{name}": part for name, part in parts_of(parts[INDEXER]).items()}
    return parts
