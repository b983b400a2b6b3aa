"""The torch module. A package's MLALayer is a subclass that knows that package's kernels."""

import functools
from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from ..formats import PAGE_SIZE
from ..library import register
from ..scalars import checked_size
from .config import Config, Sparse, read_config
from .families import ModelConfig
from .indexer import JOINED, IndexWeights, are_joined, joined
from .kernels import TENSORS, WEIGHTS, Kernels, require_tensors
from .loading import load
from .quantization import quantizes_attention, require_block_fp8
from .schedule import SIZES, Shape
from .scratch import Limits, largest_scratch
from .state import MATRICES, as_a_whole, finish_copies, require_fit, values_of, without_cast
from .weights import Weights

SCHEMA = (
    "(Tensor hidden, Tensor(a!) kv_cache, Tensor block_table, Tensor cu_seqlens, Tensor seq_lens, Tensor? kv_scale, "
    "Tensor(b!)? index_cache, Tensor(c!)? selection, Tensor(d!) out, Tensor(e!)? scratch, Tensor?[] weights, "
    "float? kv_factor, SymInt max_seqlen_q, SymInt? max_seq_len, SymInt? max_total_len, SymInt? chunk_size, "
    "SymInt? decode_seqlen_q, SymInt? max_prefill_total, SymInt? max_prefill_len, str? form, bool batch_invariant, "
    "SymInt heads, SymInt nope, SymInt value, bool interleaved, bool ue8m0, float eps, float softmax_scale, "
    "float rope_factor, SymInt[] sparse)"
)
_BUFFERS = itemgetter(*Weights._fields), itemgetter(*WEIGHTS)  # without an indexer, and with one


def _operator(kernels: Kernels) -> Callable[..., None]:
    """The whole call is one operator, so that one traced graph serves every size and either form."""

    def launch(*arguments: Any) -> None:
        tensors, (weights, kv_factor, *settings) = arguments[: len(TENSORS)], arguments[len(TENSORS) :]
        sizes, (form, batch_invariant, *shape, sparse) = tuple(settings[: len(SIZES)]), settings[len(SIZES) :]
        role = Sparse._make(sparse) if sparse else None
        kernels.run(Shape._make(shape), role, weights, tensors, kv_factor, sizes, form, batch_invariant)

    return register("mla_layer", SCHEMA, launch)


class Layer(torch.nn.Module):
    kernels: ClassVar[Kernels]
    operator: ClassVar[Callable[..., None]]
    sparse: Sparse | None = None
    has_indexer = False
    batch_invariant = False

    def __init_subclass__(cls, kernels: Kernels | None = None, **others: Any) -> None:
        super().__init_subclass__(**others)
        if kernels:
            cls.kernels, cls.operator = kernels, _operator(kernels)

    def __init__(
        self, shape: Shape, weights: Weights, sparse: Sparse | None = None, indexer: IndexWeights | None = None
    ) -> None:
        super().__init__()
        self.shape, self.sparse, self.has_indexer = shape, sparse, indexer is not None
        for name, tensor in (weights._asdict() | (indexer._asdict() if indexer else {})).items():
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
        layer_idx: int | None = None,
        batch_invariant: bool = False,
        hadamard: bool = True,
    ) -> Self:
        """One rank's share of an attention module, copied from its whole tensors, and on their device.

        `config` is config.json as a dict. `weights` has the checkpoint's names after `prefix`, such as
        `o_proj.weight`. `eps` is for the two norms, by default `rms_norm_eps`. `dtype` is that of the activations, by
        default that of the 16-bit weights. `layer_idx`, by default the number in `prefix`, says whether a sparse layer
        is a shared one. `batch_invariant` is the default of its calls. With `hadamard=False`, an indexer caches its
        keys as vLLM does, without the Hadamard transform.
        """
        return cls._from(
            config, weights, prefix, tp, checked_size("rank", rank), eps, dtype, layer_idx, batch_invariant, hadamard
        )

    @classmethod
    def from_shard(
        cls,
        config: Mapping[str, Any],
        weights: Mapping[str, Tensor],
        *,
        tp: int = 1,
        eps: float | None = None,
        dtype: torch.dtype | None = None,
        prefix: str = "",
        layer_idx: int | None = None,
        batch_invariant: bool = False,
        hadamard: bool = True,
    ) -> Self:
        """As `from_state_dict`, for tensors that are already one rank's. The layer uses the matrices where they are.

        Pass a fused matrix as its two slices: `q_a_proj` and `kv_a_proj_with_mqa`, or `wk` and `weights_proj`.
        """
        return cls._from(config, weights, prefix, tp, None, eps, dtype, layer_idx, batch_invariant, hadamard)

    @classmethod
    @torch.inference_mode(False)  # or its tensors could not be updated outside that mode
    def _from(
        cls, config: Mapping[str, Any], weights: Mapping[str, Tensor], prefix: str, tp: int, rank: int | None,
        eps: float | None, dtype: torch.dtype | None, layer_idx: int | None, batch_invariant: bool, hadamard: bool,
    ) -> Self:  # fmt: skip
        read = cls._read(config)
        shape, own, indexer = load(read, weights, prefix, tp, rank, eps, dtype, layer_idx)
        layer = cls(shape, own, read.sparse and read.sparse._replace(hadamard=bool(hadamard)), indexer)
        layer.batch_invariant = batch_invariant
        if rank is not None:
            layer._buffers.update(joined(layer._buffers))
        finish_copies(own.o.device)
        return layer

    @classmethod
    def _read(cls, config: Mapping[str, Any]) -> Config:
        if (read := read_config(config)).sparse:
            cls.kernels.require_sparse()
        return read

    @classmethod
    def check_config(cls, config: Mapping[str, Any]) -> None:
        """Raises what loading would, if this package cannot serve that model or how it quantises attention."""
        read, layers = cls._read(config), ModelConfig(config).text.size("num_hidden_layers", 1)
        if quantizes_attention(read.quantization, read.projections, layers):
            require_block_fp8(read.quantization)

    def scratch_bytes(
        self, *, tokens: int, batch: int, max_seq_len: int, kv_dtype: torch.dtype | None = None,
        page_size: int = PAGE_SIZE, decode_seqlen_q: int = 1, chunk_size: int | None = None,
    ) -> int:  # fmt: skip
        """The `scratch` that the largest calls within these limits need. It launches nothing."""
        limits = Limits(tokens, batch, max_seq_len, page_size, decode_seqlen_q).checked()
        weights = self._weights(self.has_indexer)
        return largest_scratch(self.kernels, self.shape, self.sparse, weights, limits, kv_dtype, chunk_size)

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
        index_cache: Tensor | None = None,
        selection: Tensor | None = None,
        batch_invariant: bool | None = None,
        decode_seqlen_q: int | None = None,
        max_prefill_total: int | None = None,
        max_prefill_len: int | None = None,
        out: Tensor | None = None,
        scratch: Tensor | None = None,
        reuse_selection: bool = False,
    ) -> Tensor:
        """Caches the packed tokens of hidden [T, D], attends, and gives this rank's term of the output [T, D].

        Sequence b has the rows `cu_seqlens[b]` up to `cu_seqlens[b + 1]`, which are the last of its `seq_lens[b]`
        tokens. Any other row gives zeros. The three bounds are on a sequence's new tokens, on its length, and on the
        sum of the lengths; prefill's work follows the last two. `form` forces "absorbed" or "expanded", and the second
        takes `chunk_size` cached rows at a time. An e4m3 cache has `kv_scale`, by default 1. No gradient is recorded.
        With `batch_invariant=True`, the bits of a sequence's outputs and keys do not depend on the other sequences.

        In a mixed batch, a sequence with at most `decode_seqlen_q` new tokens is a decode, and `max_prefill_total`
        bounds the sum of the others' lengths. The first is 1 if only the second is passed. With neither, the layer
        chooses. `out` takes the output, and may be `hidden`. A call that fits into the uint8 `scratch` works there, and
        allocates nothing else.

        A sparse layer keeps its indexer's keys in `index_cache`, which has the pages of `kv_cache`. It writes the
        slots that each token attends to into `selection`, int32 [T, index_topk]. One with no indexer reads them there,
        and so does any with `reuse_selection=True`. It is faster where `max_prefill_len`, or another bound, shows that
        no prefill is longer than index_topk.
        """
        on_device, factor = (kv_scale, None) if kv_scale is None or isinstance(kv_scale, Tensor) else (None, kv_scale)
        tensors = hidden, kv_cache, block_table, cu_seqlens, seq_lens, on_device, index_cache, selection, out, scratch
        sizes = (
            max_seqlen_q,
            max_seq_len,
            max_total_len,
            chunk_size,
            decode_seqlen_q,
            max_prefill_total,
            max_prefill_len,
        )
        is_invariant = bool(self.batch_invariant if batch_invariant is None else batch_invariant)
        indexes = self.has_indexer and not reuse_selection
        if not torch.compiler.is_compiling():
            try:
                weights = _BUFFERS[indexes](self._buffers)
            except KeyError:  # one has been replaced by a parameter
                weights = self._weights(indexes)
            return self.kernels.run(self.shape, self.sparse, weights, tensors, factor, sizes, form, is_invariant)
        require_tensors(tensors)
        out = hidden.new_empty(hidden.shape) if out is None else out
        sparse = [int(number) for number in self.sparse or ()]
        inputs = hidden.detach(), *tensors[1:5], None if on_device is None else on_device.detach(), *tensors[6:8]
        type(self).operator(
            *inputs, out, scratch, self._weights(indexes), factor, *sizes, form, is_invariant, *self.shape, sparse
        )
        return out

    def _weights(self, indexes: bool) -> list[Tensor | None]:
        return [getattr(self, name) for name in (WEIGHTS if indexes else Weights._fields)]

    @functools.cached_property
    def _config_frequencies(self) -> list[int]:
        """Kept on the host, since to_empty() loses the buffer's."""
        return values_of(self.get_buffer("frequencies"))

    @torch.inference_mode(False)
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Behind .to() and .half(). Codes, scales, norms and frequencies follow a move, but never a cast."""
        before, were_joined, _ = list(self.buffers()), are_joined(self._buffers), self._config_frequencies
        cast = {id(self._buffers.get(name)) for name in MATRICES if self._buffers.get(f"{name}_scale") is None}

        def convert(tensor: Tensor) -> Tensor:
            return fn(tensor) if id(tensor) in cast else without_cast(fn, tensor)

        super()._apply(convert, recurse)  # type: ignore[no-untyped-call]
        if were_joined and not are_joined(self._buffers):
            self._buffers.update(joined(self._buffers))
        if any(old is not new for old, new in zip(before, self.buffers(), strict=True)):
            finish_copies(self.get_buffer("o").device)
        return self

    def _save_to_state_dict(self, state: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        """Each joined buffer gets a storage of its own on the same memory, as safetensors refuses a part of one."""
        super()._save_to_state_dict(state, prefix, keep_vars)
        own: Any = self._buffers.get("q_b")
        if type(own) is Tensor and not (keep_vars or own.is_meta) and are_joined(self._buffers):
            names = (prefix + name for pair in JOINED for name in pair)
            state |= {name: as_a_whole(state[name]) for name in names if name in state}

    @torch.inference_mode()  # the one mode that can write to any tensor, even of a copy that was made in it
    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *others: Any) -> None:
        require_fit(state, prefix, dict(self.named_buffers()), self._config_frequencies)
        super()._load_from_state_dict(state, prefix, *others)
        finish_copies(self.get_buffer("o").device)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Behind deepcopy and pickle."""
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        finish_copies(self.get_buffer("o").device)

    def extra_repr(self) -> str:
        sparse = {"index_topk": self.sparse.topk, "has_indexer": self.has_indexer} if self.sparse else {}
        return ", ".join(f"{name}={value}" for name, value in (self.shape._asdict() | sparse).items())
