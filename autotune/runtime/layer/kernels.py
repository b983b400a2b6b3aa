"""Binds the layer's calls to one package's kernels. All layers of one shape share their programs."""

import functools
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..binder import Memo
from ..dispatch import Dispatcher
from ..ops.layer_prepare import BATCH
from ..plans import Unfit
from ..program import Program
from ..replay import OpenCard, Replayer, open_card
from ..scalars import checked_scale, checked_size
from ..selection import NotTunedError
from ..symbols import Number, Trace
from ..tensors import ACTIVATIONS, keep_apart, require_own_memory, require_tensor, view_of
from ..views import ALIGNMENT, View
from . import SPARSE_OPERATIONS, dense, sparse
from .config import Sparse
from .indexer import JOINED, IndexWeights, are_joined
from .promises import PROMISES
from .rows import LayerCatalog, rows_on
from .schedule import SIZES, Options, Shape
from .sparse_decode import JOINT
from .step import wide_kv_b
from .weights import Weights

TENSORS = (
    "hidden", "kv_cache", "block_table", "cu_seqlens", "seq_lens", "kv_scale", "index_cache", "selection", "out",
    "scratch",
)  # fmt: skip
WEIGHTS = Weights._fields + IndexWeights._fields
_address, _numel, _is_contiguous, _dtype = (
    Tensor.data_ptr,
    Tensor.numel,
    Tensor.is_contiguous,
    operator.attrgetter("dtype"),
)


def require_tensors(tensors: Sequence[object]) -> None:
    for i, (name, tensor) in enumerate(zip(TENSORS, tensors, strict=False)):
        require_tensor(name, tensor, optional=i >= TENSORS.index("kv_scale"))


class Kernels(Replayer):
    def __init__(
        self, dispatchers: Mapping[str, Dispatcher], catalog: LayerCatalog, cards: OpenCard = open_card
    ) -> None:
        super().__init__("MLALayer", dispatchers, cards)
        self.catalog, self._layers, self._numbers = catalog, Memo(), dict[Any, int]()
        self._without_rows: Kernels = Kernels(dispatchers, {}, cards) if catalog else self

    def require_sparse(self) -> None:
        if not self.dispatchers.keys() >= set(SPARSE_OPERATIONS):
            raise NotTunedError(
                "config.index_topk marks a sparse model, but this package holds only the dense layer. "
                f"Run `tilefit emit` with no operation named, or name these too: {' '.join(SPARSE_OPERATIONS)}."
            )

    def run(
        self, shape: Shape, role: Sparse | None, weights: Sequence[Any], tensors: Sequence[Any], kv_factor: Any,
        sizes: tuple[Any, ...], form: Any, batch_invariant: bool,
    ) -> Tensor:  # fmt: skip
        """`weights`, `tensors` and `sizes` are those that WEIGHTS, TENSORS and SIZES name."""
        held = [weight for weight in weights if weight is not None]
        places = [*map(_address, held)]
        # Contiguous weights are known by these few facts: an address also tells the device and the alignment.
        layer = shape, role, *places, *map(_dtype, held), *map(_numel, held), all(map(_is_contiguous, held))
        structure = [self._layers.get(layer) or self._number(layer, weights), form, batch_invariant, kv_factor is None]
        numbers: list[Any] = []
        for size in sizes:
            structure.append(size is None)
            if type(size) is not int and size is not None:
                sizes = tuple(n if n is None else checked_size(name, n) for name, n in zip(SIZES, sizes, strict=True))
        try:
            for tensor in tensors:
                if tensor is None:
                    structure.append(None)
                else:
                    places.append(address := tensor.data_ptr())
                    structure += type(tensor), tensor.dtype, tensor.device, address % ALIGNMENT
                    numbers += tensor.shape, tensor.stride()
        except AttributeError:
            require_tensors(tensors)
        if not (bound := self.runs.get(key := (tuple(structure), (*numbers, sizes)))):
            settings = kv_factor, sizes, form, batch_invariant
            write = functools.partial(self._write, shape, role, weights, tensors, *settings)
            bound = self.bind(key, held[0].device, PROMISES, write)
        try:
            out: Tensor = bound[0](bound, weights, tensors, places, kv_factor)
        except Unfit:  # a row's kernel, on a stream that has only some of the SMs
            if not self.catalog:
                raise
            return self._without_rows.run(shape, role, weights, tensors, kv_factor, sizes, form, batch_invariant)
        return out

    def scratch_bytes(
        self, shape: Shape, role: Sparse | None, weights: Sequence[Any], tensors: Sequence[Any], options: Options
    ) -> int:
        """That of one call, which is traced and not run."""
        program, sizes = self.new_program(Trace(), tensors[0].device, PROMISES), options[: len(SIZES)]
        numbers = [n for tensor in tensors if tensor is not None for n in (*tensor.shape, *tensor.stride())]
        self._write(shape, role, weights, tensors, None, sizes, options.form, False, program, iter([*numbers, *sizes]))
        return int(program.temporary_bytes)

    def _number(self, layer: tuple[Any, ...], weights: Sequence[Any]) -> int:
        """It is the same for all layers whose weights are laid out alike."""
        layouts = (
            w is None or (type(w), w.dtype, w.device, w.data_ptr() % ALIGNMENT, w.shape, w.stride()) for w in weights
        )
        kind = *layer[:2], *layouts, are_joined(dict(zip(WEIGHTS, weights, strict=False)))
        number = self._numbers.setdefault(kind, len(self._numbers) + 1)
        if layer[-1]:
            self._layers.remember(layer, number)
        return number

    def _write(
        self, shape: Shape, role: Sparse | None, weights: Sequence[Any], tensors: Sequence[Any], kv_factor: Any,
        sizes: tuple[Any, ...], form: Any, batch_invariant: bool, program: Program, numbers: Iterator[Number],
    ) -> None:  # fmt: skip
        require_tensors(tensors)
        checked_size("max_seqlen_q", sizes[0])
        wide = Weights._make(weights[: len(Weights._fields)]).wide_kv_b
        if wide.dtype not in ACTIVATIONS:
            raise TypeError(
                f"the layer was cast to {wide.dtype}, which has no kernels. Call .bfloat16() or .half() on it."
            )
        if tensors[0].device != wide.device:
            raise ValueError(
                f"hidden is on {tensors[0].device}, but the layer is on {wide.device}. Move either with .to()."
            )
        own, passed, addresses, factor = (program.trace.parameter() for _ in range(4))
        places = (addresses[i] for i in itertools.count())
        views = _views(buffers := dict(zip(WEIGHTS, weights, strict=False)), own, places, wide.device)
        given = _views(dict(zip(TENSORS, tensors, strict=True)), passed, places, wide.device, numbers)
        held = {name: view for name, view in (views | given).items() if view}
        if are_joined(buffers):
            for name, (top, bottom) in zip((JOINT, f"{JOINT}_scale"), JOINED, strict=True):
                views[name] = views[top] and _with_rows(views[top], views[bottom].shape[0])
        options = Options._make((*numbers, form, batch_invariant)).checked()
        if kv_factor is not None:
            given["kv_scale"] = program.checked(checked_scale, "kv_scale", factor)
        given |= dict(dtype=wide_kv_b(views).dtype, _hidden=views["o"].shape[0], _topk=role and role.topk)
        for name, tensor in zip(TENSORS, tensors, strict=True):
            if name in BATCH and tensor.dtype == torch.int64:
                wide_indices, given[name] = given[name], program.temporary("int32", given[name].shape)
                program.host(_narrow, given[name], wide_indices)
                del held[name]  # it is read before anything is written
        outputs = {name: may_be for name, may_be in (("out", ["hidden"]), ("scratch", [])) if given[name]}
        if scratch := given.pop("scratch"):
            program.room = _checked_scratch(scratch, tensors[-1]).memory.tensor
        if not given["out"]:
            given["out"] = program.result(given["dtype"], (*given["hidden"].shape[:1], given["_hidden"]))
        (self._write_sparse if role else self._write_dense)(program, shape, role, views, given, options)
        if outputs:
            keep_apart(program.trace, held, outputs)
        program.finish([given["out"]])

    def _write_dense(
        self, program: Program, shape: Shape, _: Any, weights: dict[str, Any], given: dict[str, Any], options: Options
    ) -> None:
        if given["index_cache"] or given["selection"]:
            raise ValueError("index_cache and selection are for a sparse model, and this one is dense. Leave them out.")
        if given["kv_scale"] is None and given["kv_cache"].dtype == "fp8":
            given["kv_scale"] = 1.0
        step = dense.DenseStep(program, shape, weights, program.describe(dense.CALL, given), options)
        if step.kv_len:
            step.run(lambda key: rows_on(self.catalog, key, step.program.card.gpu))
        else:
            program.fill(given["out"], 0)

    def _write_sparse(
        self,
        program: Program,
        shape: Shape,
        role: Any,
        weights: dict[str, Any],
        given: dict[str, Any],
        options: Options,
    ) -> None:
        self.require_sparse()
        sparse.check_extras(given, has_indexer := "index_q" in weights, options)
        call = program.describe(sparse.CALL if has_indexer else sparse.SHARED_CALL, given)
        if has_indexer:
            sparse.check_pages(call)
        if (step := sparse.SparseStep(program, shape, weights, call, options)).kv_len:
            step.run(role)
            return
        program.fill(call.out, 0)
        if has_indexer:
            program.fill(call.selection, -1)


def _with_rows(matrix: View, more: int) -> View:
    return replace(matrix, shape=(matrix.shape[0] + more, matrix.shape[1]), stride=(matrix.shape[1], 1))


def _checked_scratch(view: View, tensor: Tensor) -> View:
    if tensor.dtype != torch.uint8:
        raise TypeError(f"scratch must be torch.uint8, not {tensor.dtype}")
    if len(view.shape) != 1 or view.strides[0] != 1 or view.shape[0] % ALIGNMENT or not view.starts_on(ALIGNMENT):
        raise ValueError(
            f"scratch must be one contiguous row, whose address and size are multiples of {ALIGNMENT}. "
            "Pass torch.empty(layer.scratch_bytes(...), dtype=torch.uint8)."
        )
    return view


def _narrow(target: Tensor, source: Tensor) -> None:
    """A number that is too large still breaks its promise, where dropping its high bits might hide that."""
    target.copy_(source.clamp(-(2**31), 2**31 - 1))


def _views(
    tensors: Mapping[str, Tensor | None], parameter: Number, addresses: Iterator[Number], device: torch.device,
    numbers: Iterator[Number] | None = None,
) -> dict[str, Any]:  # fmt: skip
    """In a run, `parameter` lists the tensors."""
    views: dict[str, Any] = dict.fromkeys(tensors)
    for i, (name, tensor) in enumerate(tensors.items()):
        if tensor is not None:
            require_own_memory(name, tensor, device)
            views[name] = view_of(tensor, parameter[i], next(addresses), numbers)
    return views
