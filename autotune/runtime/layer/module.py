"""The torch module. A package's MLALayer is a subclass that knows that package's kernels."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from ..arguments import ACTIVATIONS, checked_size, require_tensors
from ..cache.checks import checked_scale
from ..cache.layout import ROPE
from ..library import register
from .config import read_config
from .kernels import Kernels
from .schedule import Options, Shape
from .step import Batch, Step
from .weights import Checkpoint, Weights, read_weights

SCHEMA = (
    "(Tensor hidden, Tensor(a!) kv_cache, Tensor block_table, Tensor cu_seqlens, Tensor seq_lens, "
    "Tensor? device_scale, float? host_scale, Tensor?[] weights, Tensor(b!) out, "
    "SymInt heads, SymInt nope, SymInt value, bool interleaved, bool ue8m0, "
    "float eps, float softmax_scale, float rope_factor, "
    "SymInt max_seqlen_q, SymInt? max_seq_len, SymInt? max_total_len, str? form, SymInt? chunk_size)"
)


def _operator(kernels: Kernels) -> Callable[..., None]:
    """The whole call is one operator, so that one traced graph serves every size and either form."""

    def launch(
        hidden: Tensor, kv_cache: Tensor, block_table: Tensor, cu_seqlens: Tensor, seq_lens: Tensor,
        device_scale: Tensor | None, host_scale: float | None, weights: list[Tensor], out: Tensor, *numbers: Any,
    ) -> None:  # fmt: skip
        kv_scale, split = host_scale if device_scale is None else device_scale, len(Shape._fields)
        batch = Batch(hidden, kv_cache, block_table, cu_seqlens, seq_lens, kv_scale)
        Step(kernels, Shape._make(numbers[:split]), Weights._make(weights), batch).run(Options(*numbers[split:]), out)

    return register("mla_layer", SCHEMA, launch)


class Layer(torch.nn.Module):
    kernels: ClassVar[Kernels]
    operator: ClassVar[Callable[..., None]]

    def __init_subclass__(cls, kernels: Kernels | None = None, **others: Any) -> None:
        super().__init_subclass__(**others)
        if kernels:
            cls.kernels, cls.operator = kernels, _operator(kernels)

    def __init__(self, shape: Shape, weights: Weights) -> None:
        super().__init__()
        self.shape = shape
        for name, tensor in weights._asdict().items():
            self.register_buffer(name, tensor)

    @classmethod
    def from_state_dict(
        cls,
        config: Mapping[str, Any],
        weights: Mapping[str, Tensor],
        *,
        tp: int = 1,
        rank: int = 0,
        eps: float | None = None,
        dtype: torch.dtype | None = None,
        prefix: str = "",
    ) -> Self:
        """One rank's share of an attention module, copied from its whole tensors, and on their device.

        `config` is config.json as a dict. `weights` has the checkpoint's names after `prefix`, such as
        `o_proj.weight`. `eps` is for the two norms, by default `rms_norm_eps`. `dtype` is that of the activations, by
        default that of the 16-bit weights.
        """
        read, tp, rank = read_config(config), checked_size("tp", tp), checked_size("rank", rank)
        if not tp or read.heads % tp:
            sizes = ", ".join(str(size) for size in range(1, min(read.heads, 256) + 1) if not read.heads % size)
            raise ValueError(
                f"tp is {tp}, which does not divide the {read.heads} num_attention_heads. Choose from: {sizes}."
            )
        if rank >= tp:
            raise ValueError(f"rank is {rank}, but tp is {tp}. Give a rank from 0 to {tp - 1}.")
        if dtype is not None and dtype not in ACTIVATIONS:
            raise TypeError(f"dtype must be torch.bfloat16 or torch.float16, not {dtype!r}")
        shape = Shape(
            read.heads // tp, read.nope, read.value, read.interleaved, read.ue8m0,
            eps=checked_scale("eps", read.eps if eps is None else eps),
            softmax_scale=read.rope.softmax_factor * (read.nope + ROPE) ** -0.5,
            rope_factor=read.rope.factor,
        )  # fmt: skip
        return cls(shape, read_weights(read, Checkpoint(weights, prefix), tp, rank, dtype))

    def forward(
        self,
        hidden: Tensor,
        kv_cache: Tensor,
        block_table: Tensor,
        cu_seqlens: Tensor,
        seq_lens: Tensor,
        *,
        max_seqlen_q: int,
        max_seq_len: int | None = None,
        max_total_len: int | None = None,
        kv_scale: float | Tensor | None = None,
        form: str | None = None,
        chunk_size: int | None = None,
    ) -> Tensor:
        """Caches the packed tokens of hidden [T, D], attends, and gives this rank's term of the output [T, D].

        Sequence b has the rows `cu_seqlens[b]` up to `cu_seqlens[b + 1]`, which are the last of its `seq_lens[b]`
        tokens. Any other row gives zeros. The three bounds are on a sequence's new tokens, on its length, and on the
        sum of the lengths; prefill's work follows the last two. `form` forces "absorbed" or "expanded", and the second
        takes `chunk_size` cached rows at a time. An e4m3 cache has `kv_scale`, by default 1. No gradient is recorded.
        """
        require_tensors(hidden=hidden, kv_cache=kv_cache, block_table=block_table)
        require_tensors(cu_seqlens=cu_seqlens, seq_lens=seq_lens)
        weights, tables = [getattr(self, name) for name in Weights._fields], (block_table, cu_seqlens, seq_lens)
        options = Options(max_seqlen_q, max_seq_len, max_total_len, form, chunk_size)
        if not torch.compiler.is_compiling():
            batch = Batch(hidden, kv_cache, *tables, kv_scale)
            return Step(self.kernels, self.shape, Weights._make(weights), batch).run(options)
        out = hidden.new_empty(hidden.shape)
        scales = (kv_scale.detach(), None) if isinstance(kv_scale, Tensor) else (None, kv_scale)
        type(self).operator(hidden.detach(), kv_cache, *tables, *scales, weights, out, *self.shape, *options)
        return out

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Behind .to() and .half(). Codes, scales, norms and frequencies follow a move, but never a cast."""
        cast = [self._buffers[name] for name in ("qkv_a", "q_b", "kv_b", "o") if self._buffers[f"{name}_scale"] is None]
        cast.append(self._buffers["absorb"])

        def convert(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            if converted.dtype == tensor.dtype or any(tensor is wide for wide in cast):
                return converted
            return tensor.to(converted.device)

        super()._apply(convert, recurse)  # type: ignore[no-untyped-call]
        return self

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.shape._asdict().items())
