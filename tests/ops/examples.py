"""Calls of every public operation, made from its declaration. A new one needs a line in SIZES."""

import contextlib
import functools
from typing import NamedTuple

import pytest
import torch

from autotune.measure import gate
from autotune.ops import operation, operation_names
from autotune.runtime import layer
from autotune.runtime.arguments import REQUIRED, Cache, In, IndexCache, Out, Pair, Real, Scale, Size, needs_scale
from autotune.runtime.declare import Described
from autotune.runtime.reference.codes import indexer_parts, packed_rows
from autotune.runtime.tensors import DTYPES
from autotune.runtime.views import View
from tests.tensors import whole_numbers

PRIVATE = (*layer.GLUE, *layer.SPARSE_GLUE, *layer.FUSED, *layer.SPARSE_FUSED, layer.TABLE)
PUBLIC = [name for name in operation_names() if name not in PRIVATE]
on_every_operation = pytest.mark.parametrize("op", PUBLIC)

# By the names in each declaration. Every kernel must take them, and have enough work to be split.
PAGES = dict(_pages=6, _page_size=64)
QSA = dict(tokens=16, batch=4, head_dim=128, pairs=32, ratio=4, _blocks=300, _positions=1200)
SIZES = {
    "append_indexer_k": dict(PAGES, tokens=7),
    "append_kv_int8": dict(batch=4, q_len=3, kv_heads=2, head_dim=64, _capacity=20),
    "append_mla": dict(PAGES, tokens=7),
    "fp8_block_gemm": dict(m=19, n=272, k=4096),
    "gather_mla": dict(PAGES, batch=4, tokens=22, table_width=3),
    "indexer_logits": dict(tokens=6, heads=20, kv_len=900),
    "merge_states": dict(_rows=(4, 5, 3), width=128),
    "mla_decode": dict(batch=4, q_len=2, heads=20, pages=30, page_size=64, _max_pages=24, max_seq_len=1500),
    "mla_decode_ragged": dict(batch=4, tokens=9, heads=20, pages=30, page_size=64, _max_pages=24, max_seq_len=1500),
    "mla_gen_post": dict(tokens=19, heads=6, k=512, n=128),
    "mla_gen_pre": dict(tokens=19, heads=6, k=128, n=512),
    "mla_prefill": dict(_tokens=420, _keys=700, batch=3, heads=3, max_seqlen_q=150),
    "paged_indexer_logits": dict(PAGES, batch=4, q_len=2, heads=20, _max_pages=15, max_seq_len=900),
    "qkv_a_gemm": dict(m=19, n=136, k=4096),
    "qsa_compress": dict(QSA, _slots=5),
    "qsa_scores": dict(QSA, heads=3, max_seq_len=1100),
    "qsa_select": dict(QSA, heads=3, max_seq_len=1100, budget=64),
    "quantize_fp8": dict(_rows=(20, 1), k=256),
    "sparse_gqa": dict(batch=2, q_len=14, heads=24, kv_heads=2, _capacity=330, k=211),
    "sparse_mla": dict(PAGES, tokens=4, heads=20, k=500),
    "topk_indices": dict(tokens=4, kv_len=9001, k=512, _batch=3, _max_pages=150, page_size=64),
}
BATCHED = ("m", "batch", "tokens", "_tokens", "_rows")  # sizes that differ from step to step


def declaration(op):
    return operation(op).signature.front or operation(op).signature


def resized(size, change):
    return tuple(map(change, size)) if isinstance(size, tuple) else change(size)


def larger(op, more):
    return {name: resized(size, lambda n: n + more) for name, size in SIZES[op].items() if name in BATCHED}


def described(op, form, full, sizes):
    """The call on dense Views, and its arguments. Only a `full` one has pairs, optional tensors and device scales."""
    c, given = Described(own := declaration(op), {**SIZES[op], **sizes, **form}), {}
    with contextlib.suppress(KeyError):  # for a tensor that the form lays out in its own way
        c.update({name: view for name, view in own.dense(c.known).items() if isinstance(view, View)})
    for name, argument in own.arguments.items():
        if isinstance(argument, Cache):
            fitting = [one for one in argument.formats if one.is_fp8 == (form["kv_dtype"] == "fp8")]
            c["_row"] = fitting[0 if full else -1].row
            c[name] = View.dense(*argument.layout(c))
    c.read_formats()
    for name, argument in own.arguments.items():
        if isinstance(argument, In) and argument.optional and not argument.scales:
            c[name] = full or None
        elif isinstance(argument, Real) and argument.default is REQUIRED:
            c[name] = 0.125
        elif isinstance(argument, Size) and argument.default is None and not full:
            c[name] = None
        argument.example(c, name)
        parts = {name: c[name]}
        if isinstance(argument, Scale) and needs_scale(c, argument.of):
            parts = {name: View.dense("fp32", [1]) if full else 0.5}
        elif isinstance(argument, Pair) and full:
            rope, (*rows, width) = View.dense(*argument.rope.layout(c)), c[name].shape
            parts = {f"{name}[0]": View.dense(rope.dtype, [*rows, width - rope.shape[-1]]), f"{name}[1]": rope}
        if not isinstance(argument, Out):
            argument.check(c, name)
        given |= parts
    c.complete(View.dense)
    return c, {name: c[name] if name in own.results else value for name, value in given.items()}


def _first(c, *names):
    return c[next(name for name in names if name in c)]


def _upper_half(bound, shape):
    return torch.randint(bound // 2, bound + 1, shape)


def _offsets(c, rows):
    inner = torch.randint(rows + 1, [max(c.batch - 1, 0)]).sort().values.tolist()
    return torch.tensor([0, *inner, rows][: c.batch + 1])


def _lists(c, shape):
    """With no repeats where the cache is large enough, as some kernels have a faster way for those."""
    slots = _first(c, "cache_slots", "capacity")
    return torch.rand(*shape[:-1], max(slots, c.k)).argsort()[..., : c.k] % slots


# What an int32 input holds, by its name.
INDICES = {
    "block_table": lambda c, shape: torch.randint(c.known.get("_pages") or c.known.get("pages", 99), shape),
    "cu_seqlens": lambda c, shape: _offsets(c, c.tokens),
    "cu_seqlens_k": lambda c, shape: _offsets(c, c.keys),
    "cu_seqlens_q": lambda c, shape: _offsets(c, c.tokens),
    "ends": lambda c, shape: _upper_half(c.kv_len, shape),
    "indices": _lists,
    "seq_ids": lambda c, shape: torch.randint(c.table_rows, shape),
    "seq_lens": lambda c, shape: _upper_half(_first(c, "kv_len", "longest", "capacity"), shape),
    "slots": lambda c, shape: torch.randperm(c.pages * c.page_size)[: c.tokens],
    "starts": lambda c, shape: torch.randint(1, 9, shape),
}


def _values(c, name, view):
    """Small whole numbers, so that the order of a product's sum does not show. Every float32 is fit to be a scale."""
    argument, shape = c.op.arguments[name.partition("[")[0]], view.shape
    if name in c.op.results:
        return gate.poison(torch.empty(shape, dtype=DTYPES[view.dtype]))
    if view.dtype == "int32":
        return INDICES[name](c, shape)
    if view.dtype == "fp32":
        return torch.rand(shape) / 8 + 0.1
    if isinstance(argument, Cache) and c._format.holds_scales:
        return packed_rows(*whole_numbers(*shape[:-1], c._width).split(c._latent, -1)).view(DTYPES["fp8"])
    values = whole_numbers(*shape, dtype=DTYPES[view.dtype])
    if isinstance(argument, IndexCache):
        indexer_parts(values)[1].view(torch.float32).uniform_(0.5, 1)
    return values


class Example(NamedTuple):
    op: str
    arguments: dict  # outputs too. The parts of a pair q are "q[0]" and "q[1]".

    @property
    def tensors(self):
        return {name: value for name, value in self.arguments.items() if torch.is_tensor(value)}

    @property
    def written(self):
        return [slot.name for slot in declaration(self.op).slots if slot.written]

    def declared(self, name):
        argument = declaration(self.op).arguments[name.partition("[")[0]]
        return argument.rope if name.endswith("[1]") else argument

    def changed(self, changes):
        return Example(self.op, self.arguments | changes)

    def map(self, function):
        return self.changed({name: function(tensor) for name, tensor in self.tensors.items()})

    def copy(self, device=None):
        return self.map(lambda tensor: tensor.to(device, copy=True))

    def without_outputs(self):
        """Only an output can ask for fp16 results from e4m3 inputs, so such a one stays."""
        outputs = {name: tensor for name, tensor in self.tensors.items() if isinstance(self.declared(name), Out)}
        has_fp16 = any(x.dtype == torch.float16 for name, x in self.tensors.items() if name not in outputs)
        return self.changed({name: None for name, x in outputs.items() if has_fp16 or x.dtype != torch.float16})

    @property
    def keywords(self):
        given = {name: value for name, value in self.arguments.items() if "[" not in name}
        pairs = (name.removesuffix("[0]") for name in self.arguments if name.endswith("[0]"))
        return given | {name: (self.arguments[f"{name}[0]"], self.arguments[f"{name}[1]"]) for name in pairs}

    def outcome(self, returned):
        """All that the call has written, by name."""
        results = () if returned is None else returned if isinstance(returned, tuple) else [returned]
        named = dict(zip(declaration(self.op).results, results, strict=True))
        return {name: named.get(name, self.arguments[name]) for name in self.written}

    def run(self, function):
        return self.outcome(function(**self.keywords))


@functools.cache
def _example(op, form, full, seed, sizes):
    torch.manual_seed(seed)
    c, given = described(op, dict(form), full, dict(sizes))
    for name, view in given.items():
        if isinstance(view, View):
            given[name] = torch.empty_strided(view.shape, view.stride, dtype=DTYPES[view.dtype])
            given[name].copy_(_values(c, name, view))
    return Example(op, given)


def example(op, form, full=True, seed=0, **sizes):
    return _example(op, tuple(form.items()), full, seed, tuple(sizes.items())).copy()


def both_examples(op, **sizes):
    """The plainest call of the usual form, and the fullest of the last, which has the narrowest dtypes."""
    forms = declaration(op).forms
    return example(op, forms[0], False, **sizes), example(op, forms[-1], True, **sizes)


def has_any_last_stride(argument, tensor):
    return argument.any_strides or len(argument.stride_names) == tensor.dim()


def junk_of(reference):
    """Where results may hold anything: a reference leaves NaN there, or the poison that it was given."""
    return {
        name: tensor.isnan() for name, tensor in reference.items() if tensor.is_floating_point() and tensor.itemsize > 1
    }


def agree(found, wanted, junk):
    """Whether two outcomes have the same bits. It is a tensor, so a GPU need not be waited for."""
    for name, tensor in wanted.items():
        assert (found[name].shape, found[name].dtype) == (tensor.shape, tensor.dtype), name
    same = ((gate.bits(found[name]) == gate.bits(wanted[name])) | junk.get(name, False) for name in wanted)
    return torch.stack([one.all() for one in same]).all()
