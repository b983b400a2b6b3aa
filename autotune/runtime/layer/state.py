"""What may change a layer's tensors. Its config is fixed when it is made, so a state can bring only new weights."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]

from .indexer import IndexWeights
from .weights import Weights

MATRICES = ("qkv_a", "q_b", "kv_b", "o", "absorb", "index_q", "index_kw")
# Each is one weight of the checkpoint, so its parts change together.
PARTS = (
    ("qkv_a", "qkv_a_scale"), ("q_b", "q_b_scale"), ("kv_b", "kv_b_scale", "absorb"), ("o", "o_scale"),
    ("index_q", "index_q_scale"),
)  # fmt: skip
FIX = "Load the state of a layer with the same config, tp and kind of weights, or make a new one with from_state_dict."


def require_fit(state: Mapping[str, Tensor], prefix: str, own: Mapping[str, Tensor], frequencies: list[int]) -> None:
    """It comes before any copy, so a state that is refused leaves the layer as it was."""
    given = {key.removeprefix(prefix): tensor for key, tensor in state.items() if key.startswith(prefix)}
    for name, tensor in given.items():
        if name in own:
            if not isinstance(tensor, Tensor) or _form(tensor) != _form(own[name]):
                found = _form(tensor) if isinstance(tensor, Tensor) else f"a {type(tensor).__name__}"
                raise ValueError(f"state[{prefix + name!r}] is {found}, but the layer's is {_form(own[name])}. {FIX}")
        elif name in (*Weights._fields, *IndexWeights._fields) or name.endswith(("_proj.weight", "_mqa.weight")):
            raise ValueError(f"the layer has no tensor for state[{prefix + name!r}]. {FIX}")
    for parts in PARTS:
        if given.keys() & parts and (missing := [name for name in parts if name in own and name not in given]):
            raise ValueError(f"state[{prefix + missing[0]!r}] is missing. Give all of {', '.join(parts)}, or none.")
    if frequencies and (theirs := values_of(given.get("frequencies"))) and theirs != frequencies:
        raise ValueError(f"state[{prefix + 'frequencies'!r}] is of another RoPE than the layer's config has. {FIX}")


def _form(tensor: Tensor) -> str:
    """A copy may round a float, but would take e4m3 codes for numbers."""
    return f"{list(tensor.shape)} in {'floats' if tensor.is_floating_point() and tensor.itemsize > 1 else tensor.dtype}"


def values_of(tensor: Tensor | None) -> list[int]:
    return [] if tensor is None or tensor.is_meta else tensor.tolist()


def without_cast(convert: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """For a tensor that follows a module's move, but not its cast."""
    converted = convert(tensor)
    return converted if converted.dtype == tensor.dtype else tensor.to(converted.device)


def as_a_whole(view: Tensor) -> Tensor:
    """The same memory, as a storage of its own. Savers take tensors that share one for tied, and keep only one."""
    if view.nbytes == view.untyped_storage().nbytes():
        return view
    return from_dlpack(to_dlpack(view.view(torch.uint8))).view(view.dtype)


def finish_copies(device: torch.device) -> None:
    """The layer's kernels read their weights before the previous kernel has ended."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
