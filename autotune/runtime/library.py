"""Makes a launch visible to torch.compile as one opaque operator, so that dispatch stays out of the traced graph."""

import itertools
import re
from collections.abc import Callable
from typing import Any

import torch

_libraries: list[torch.library.Library] = []  # an operator lives as long as its library


def register(name: str, schema: str, launch: Callable[..., Any]) -> Callable[..., None]:
    """`launch` writes into the arguments that `schema` marks as mutated.

    `torch.library.custom_op` would cost some 20 us a call. A second copy of a package gets a numbered namespace.
    """
    package = re.sub(r"\W", "_", __name__.rpartition(".runtime.")[0])
    numbered = itertools.chain([package], (f"{package}_{number}" for number in itertools.count(2)))
    namespace = next(space for space in numbered if not hasattr(getattr(torch.ops, space), name))

    def run(*arguments: Any) -> None:
        launch(*arguments)

    library = torch.library.Library(namespace, "FRAGMENT")
    library.define(f"{name}{schema} -> ()")
    library.impl(name, run, "CompositeExplicitAutograd")
    library.impl(name, lambda *_: None, "Meta")
    _libraries.append(library)
    operator: Callable[..., None] = getattr(getattr(torch.ops, namespace), name).default
    return operator
