"""From one attention module of a checkpoint to the tensors that one rank holds. No weight is quantised again."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..formats import GROUP, MLA
from ..reference.codes import E4M3
from ..tensors import ACTIVATIONS, DTYPES, require_own_memory
from .config import Config
from .quantization import FIX, require_block_fp8
from .settings import Settings

FLOATS = (*ACTIVATIONS, torch.float32)
# Older checkpoints hold the frequencies, which follow from the config. A scale of the cache is an argument of a call.
UNUSED = ("rotary_emb.inv_freq", "k_scale", "v_scale", "kv_scale", "k_proj.k_scale", "v_proj.v_scale")
# Under these names, other schemes keep a weight's codes or scales.
OTHER_SCHEMES = ("qweight", "weight_packed", "weight_scale", "weight_scale_2", "input_scale", "SCB", "weight.absmax")


class Weights(NamedTuple):
    """A matrix is 16-bit and has no scale, or is e4m3 and has one for each block.

    e4m3 is kept as bytes, because pickle cannot load a float8 tensor.
    """

    qkv_a: Tensor  # q_a_proj on top of kv_a_proj_with_mqa
    qkv_a_scale: Tensor | None
    q_b: Tensor  # or q_proj
    q_b_scale: Tensor | None
    kv_b: Tensor
    kv_b_scale: Tensor | None
    o: Tensor
    o_scale: Tensor | None
    absorb: Tensor | None  # this rank's kv_b in 16 bits, where it is e4m3
    q_norm: Tensor | None  # float32, like kv_norm
    kv_norm: Tensor
    frequencies: Tensor

    @property
    def wide_kv_b(self) -> Tensor:
        """It is in the layer's dtype."""
        return self.kv_b if self.absorb is None else self.absorb


class Matrix(NamedTuple):
    weight: Tensor
    scale: Tensor | None = None

    def rows(self, rank: int, count: int) -> "Matrix":
        """A rank's rows are the last `count` of these, as e4m3 ones start where their first block does."""
        if self.scale is None:
            return Matrix(self.weight[rank * count : (rank + 1) * count])
        block, end = rank * count // GROUP, (rank + 1) * count
        return Matrix(self.weight[block * GROUP : end], self.scale[block : -(-end // GROUP)])

    def columns(self, rank: int, count: int) -> "Matrix":
        """A head's values are whole blocks."""
        blocks = None if self.scale is None else self.scale.split(count // GROUP, 1)[rank]
        return Matrix(self.weight.split(count, 1)[rank], blocks)

    def on_top_of(self, other: "Matrix") -> "Matrix":
        """Rows of zeros complete the last block of an e4m3 one."""
        if self.scale is None or other.scale is None:
            return Matrix(_stacked(self.real(), other.real()))
        top = self.weight.view(torch.uint8)
        if missing := -len(top) % GROUP:
            top = pad(top, (0, 0, 0, missing))
        return Matrix(_stacked(top, other.weight.view(torch.uint8)).view(E4M3), _stacked(self.scale, other.scale))

    def real(self) -> Tensor:
        if self.scale is None:
            return self.weight
        scales = self.scale.float().repeat_interleave(GROUP, 0).repeat_interleave(GROUP, 1)
        return self.weight.float() * scales[: self.weight.shape[0], : self.weight.shape[1]]


def lies_on(top: Tensor, bottom: Tensor) -> bool:
    """Whether they are two slices of one matrix."""
    is_alike = top.dtype == bottom.dtype and top.is_contiguous() and bottom.is_contiguous()
    is_together = top.untyped_storage().data_ptr() == bottom.untyped_storage().data_ptr()
    return is_alike and is_together and top.data_ptr() + top.nbytes == bottom.data_ptr()


def _stacked(top: Tensor, bottom: Tensor) -> Tensor:
    """Two slices of an engine's fused matrix give that matrix again, and not a copy."""
    if lies_on(top, bottom):
        return top.as_strided((len(top) + len(bottom), top.shape[1]), (top.shape[1], 1))
    return torch.cat([top, bottom])


class Checkpoint:
    """The tensors under a prefix: whole ones, or one rank's *shard* of them. Each is checked as it is taken."""

    def __init__(self, weights: Mapping[str, Tensor], prefix: str, scheme: Settings, is_shard: bool = False) -> None:
        if not isinstance(weights, Mapping):
            raise TypeError(f"weights must be a dict of tensors, not {type(weights).__name__}. Pass its state_dict().")
        if not isinstance(prefix, str):
            raise TypeError(f"prefix must be a str, not {type(prefix).__name__}. Leave it out if the names have none.")
        self.prefix, self.scheme, self.is_shard, self.taken = prefix, scheme, is_shard, list[Tensor]()
        self.left = {name.removeprefix(prefix): weights[name] for name in weights if name.startswith(prefix)}

    def take(self, name: str, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...] = FLOATS) -> Tensor:
        label = f"weights[{self.prefix + name!r}]"
        if name not in self.left:
            longer = next((self.prefix + key.removesuffix(name) for key in self.left if key.endswith(name)), None)
            fix = f"To load that module, pass prefix={longer!r}." if longer else f"Add it, with shape {list(shape)}."
            raise ValueError(f"{label} is missing. {fix}")
        if not isinstance(tensor := self.left.pop(name), Tensor):
            raise TypeError(f"{label} must be a torch.Tensor, not {type(tensor).__name__}")
        if tensor.shape != shape:
            wanted = "one rank's share, for this tp" if self.is_shard else "the whole tensor, and not one rank's share"
            raise ValueError(
                f"{label} must be {list(shape)} for this config, but its shape is {list(tensor.shape)}. "
                f"Pass {wanted}, with the config.json of the same checkpoint."
            )
        require_own_memory(label, tensor, (self.taken or [tensor])[0].device)
        if tensor.dtype not in dtypes:
            raise TypeError(f"{label} must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}")
        self.taken.append(tensor)
        return tensor.detach()

    def matrix(self, name: str, rows: int, columns: int) -> Matrix:
        """The tensors say how it is stored. The config's scheme matters only once they are e4m3."""
        if part := next((f"{name}.{part}" for part in OTHER_SCHEMES if f"{name}.{part}" in self.left), None):
            raise ValueError(f"weights[{self.prefix + part!r}] is of a quantisation that is not supported. {FIX}")
        weight = self.take(f"{name}.weight", (rows, columns), (*FLOATS, E4M3))
        if weight.dtype != E4M3:
            return Matrix(weight)
        if self.scheme.values:
            require_block_fp8(self.scheme)
        blocks = -(-rows // GROUP), -(-columns // GROUP)
        return Matrix(weight, self.take(f"{name}.weight_scale_inv", blocks, (*FLOATS, torch.float8_e8m0fnu)).float())

    def kept(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """Whole tensors are copied, so that the layer neither keeps the other ranks' shares alive nor changes them."""
        return tensor.to(dtype, copy=not self.is_shard, memory_format=torch.contiguous_format).contiguous()

    def kept_matrix(self, matrix: Matrix, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        if matrix.scale is None:
            return self.kept(matrix.weight, dtype), None
        return self.kept(matrix.weight.view(torch.uint8), torch.uint8), self.kept(matrix.scale, torch.float32)

    def require_all_taken(self, kind: str) -> None:
        for name in self.left:
            if name not in UNUSED:
                cause = {"bias": "its projections have no bias", "weight_scale_inv": "that weight is not e4m3"}.get(
                    name.rpartition(".")[2], f"a {kind} attention module of this config has no such tensor"
                )
                raise ValueError(
                    f"the layer cannot use weights[{self.prefix + name!r}]: {cause}. "
                    "Remove it if the model is right without it."
                )


def fixed_point(frequencies: Sequence[float]) -> Tensor:
    """Each in radians, as (coarse + fine / 2^32) / 2^32 of a turn: each coarse part, then each fine one, all signed."""
    steps = [round(frequency / math.tau * 2**64) + 2**31 for frequency in frequencies]
    parts = [step >> 32 for step in steps] + [step % 2**32 - 2**31 for step in steps]
    return torch.tensor(parts, device="cpu").int()


def read_weights(config: Config, checkpoint: Checkpoint, tp: int, rank: int, dtype: torch.dtype | None) -> Weights:
    hidden, q_rank, heads = config.hidden, config.q_rank, config.heads // tp
    tp = 1 if checkpoint.is_shard else tp
    q_rows, kv_rows, values = (
        heads * (config.nope + MLA.rope),
        heads * (config.nope + config.value),
        heads * config.value,
    )
    qkv_a, q_norm = checkpoint.matrix("kv_a_proj_with_mqa", MLA.width, hidden), None
    if q_rank:
        qkv_a = checkpoint.matrix("q_a_proj", q_rank, hidden).on_top_of(qkv_a)
        q_norm = checkpoint.kept(checkpoint.take("q_a_layernorm.weight", (q_rank,)), torch.float32)
    q_b = checkpoint.matrix("q_b_proj" if q_rank else "q_proj", tp * q_rows, q_rank or hidden).rows(rank, q_rows)
    kv_b = checkpoint.matrix("kv_b_proj", tp * kv_rows, MLA.latent).rows(rank, kv_rows)
    o = checkpoint.matrix("o_proj", hidden, tp * values).columns(rank, values)
    kv_norm = checkpoint.kept(checkpoint.take("kv_a_layernorm.weight", (MLA.latent,)), torch.float32)
    dtype = dtype or next((one.dtype for one in checkpoint.taken if one.dtype in ACTIVATIONS), DTYPES[config.dtype])
    absorb = None if kv_b.scale is None else checkpoint.kept(kv_b.real()[-kv_rows:], dtype)
    frequencies = fixed_point(config.rope.frequencies).to(kv_norm.device)
    matrices = (part for matrix in (qkv_a, q_b, kv_b, o) for part in checkpoint.kept_matrix(matrix, dtype))
    return Weights._make((*matrices, absorb, q_norm, kv_norm, frequencies))
