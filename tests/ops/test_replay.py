"""A function that has met other sizes launches just what a fresh one does, from the H100's plans. No kernel runs."""

import functools
import math
import random

import pytest
import torch
from torch.utils._pytree import tree_map_only

from autotune.codegen.functions import function_of
from autotune.ops import operation
from autotune.paths import SHIPPED_RESULTS
from autotune.runtime.arguments import Flag
from autotune.runtime.function import scratch_bytes
from autotune.runtime.tensors import DTYPES
from autotune.runtime.views import View, dense_strides
from autotune.spaces.space import load_space
from autotune.tables.catalog import Listing
from autotune.tables.format import slug
from autotune.tables.store import Results
from tests.covering import space_of
from tests.ops.examples import BATCHED, SIZES, Example, declaration, described, on_every_operation, resized
from tests.plans import Recorder, dispatcher_for
from tests.samples import H100, OP, write_space
from tests.tensors import unbacked, zeros

CALLS = 50
LENGTHS = ("q_len", "kv_len", "max_seq_len", "max_seqlen_q", "_keys", "_max_pages", "_capacity", "_blocks")
SLOT, SLOTS = 1 << 37, 24  # each tensor of a call has that many bytes to itself


@pytest.fixture(scope="module")
def memory():
    return unbacked(SLOTS * SLOT).view(SLOTS, SLOT)


@functools.cache
def table_of(op):
    return Results(SHIPPED_RESULTS).table(operation(op), H100)


@pytest.fixture(scope="module")
def dispatcher(tmp_path_factory):
    @functools.cache
    def of(op):
        tables = {slug(H100): table_of(op)} if table_of(op).rows else {}
        return dispatcher_for(Listing(space_of(op), tables, [H100.arch]), tmp_path_factory.mktemp(op))

    return of


class Placing(Recorder):
    """The nth tensor that a call allocates always has the same address."""

    def __init__(self, memory):
        super().__init__()
        self.memory = memory

    def empty(self, shape, strides, dtype):
        return next(self.free).view(dtype).as_strided(shape, strides)

    def scratch(self, size):
        self.allocations.append(size)
        return self.memory[-1, :size]

    def record(self, function, one):
        """A chain of operations orders its temporaries by the traced sizes, so those need only lie in its scratch."""
        self.launches.clear()
        self.allocations.clear()
        self.free, first = (self.memory[-i] for i in range(2, 6)), self.memory[-1].data_ptr()
        try:
            results = function(**one.keywords)
        except ValueError as refusal:
            return str(refusal)

        def named(number):
            return "temporary" if first <= number <= first + sum(self.allocations) else number

        launches = tree_map_only(int, named, self.launches) if operation(one.op).signature.calls else [*self.launches]
        return launches, tree_map_only(torch.Tensor, lambda x: (x.data_ptr(), x.shape, x.stride()), results)


def changed(draw, size):
    """Often by little, or to either side of a power of two."""
    anew = round(math.exp(draw.uniform(0, math.log(4 * size + 4))))
    near, edge = size + draw.randint(-2, 2), 2 ** round(math.log2(anew)) + draw.randint(-1, 1)
    return max(draw.choice([size, near, near, anew, anew, edge]), 1)


def drawn_sizes(draw, start):
    """Now and then a step has no rows."""
    change = functools.partial(changed, draw)
    rows = change if draw.random() < 0.95 else lambda size: 0
    sizes = {name: change(size) for name, size in start.items() if name in LENGTHS}
    return start | sizes | {name: resized(size, rows) for name, size in start.items() if name in BATCHED}


def laid_out(draw, view, place, gap):
    """With up to two `gap`s after each row, and spare rows. Its contiguous dimension stays so."""
    if view.stride[-1] != 1:
        return laid_out(draw, view.mT, place, gap).mT
    rows = (size + draw.randint(0, bool(gap)) for size in view.shape[:-1])
    strides = dense_strides([*rows, view.shape[-1] + gap * draw.randint(0, 2)])
    return place.view(DTYPES[view.dtype]).as_strided(view.shape, strides)


def starting_point(draw, op):
    """The form and the sizes of a shipped row, if there is one."""
    if not table_of(op).rows:
        return draw.choice(declaration(op).forms), SIZES[op]
    row = draw.choice(table_of(op).rows).shape
    sizes = {"max_seq_len": row.get("kv_len"), "max_seqlen_q": row.get("q_len"), **row, **declaration(op).dense(row)}
    return operation(op).form(row), {name: sizes.get(name) or size for name, size in SIZES[op].items()}


@pytest.mark.parametrize("gaps", [[0], [16], [0, 4, 16]], ids=["dense", "sliced", "at times misaligned"])
@on_every_operation
def test_a_replayed_trace_launches_what_a_new_one_would_on_its_stream_and_within_its_scratch(
    dispatcher, memory, op, gaps
):
    draw, card, traces, replays = random.Random(f"{op} {gaps}"), Placing(memory), [], 0
    dispatchers = {name: dispatcher(name) for name in (op, *operation(op).signature.calls)}
    used = function_of(op, dispatchers, lambda device: traces.append(device) or card)
    form, start = starting_point(draw, op)
    flags = {name: draw.random() < 0.4 for name, one in declaration(op).arguments.items() if isinstance(one, Flag)}
    for card.stream in range(2 * CALLS):
        if card.stream >= CALLS and replays >= (card.stream + 1) / 4:  # around some rows, the first are mostly traced
            break
        c, given = described(op, form, gaps == [16], (sizes := drawn_sizes(draw, start)) | flags)
        gap, views = draw.choice(gaps), (item for item in given.items() if isinstance(item[1], View))
        tensors = {name: laid_out(draw, view, memory[i], gap) for i, (name, view) in enumerate(views)}
        one = Example(op, given | tensors)
        one = one.without_outputs() if gaps == [0] else one

        fresh = card.record(function_of(op, dispatchers, lambda device: card), one)

        traces.clear()
        assert card.record(used, one) == fresh, sizes
        replays += bool(card.launches and not traces)
        assert all(stream == card.stream for stream, *_ in card.launches)
        if card.allocations and gaps == [0] and card.stream % 5 == 0:
            shape = {name: c[name] for name in (*operation(op).signature.names, "batch_invariant") if name in c}
            if op == "mla_prefill":  # its kv_len says how many more rows k has than q
                shape["kv_len"] = c.q_len + max(-((c.tokens - c.keys) // c.batch), 0)
            assert sum(card.allocations) <= scratch_bytes(dispatchers, op, shape | form), sizes
    assert replays >= (card.stream + 1) / 4


@pytest.mark.filterwarnings("ignore:.*runs a fallback")
def test_a_replay_changes_its_fallback_at_that_ones_limit(tmp_path):
    small, large = ({"variant": "tiny", "config": {"tile": tile}} for tile in (8, 16))
    file = write_space(tmp_path, file={"fallbacks": [small | {"up_to": {"m": 5}}, large]})
    dispatchers, card = {OP.name: dispatcher_for(Listing(load_space(OP, [file]), {}, [90]), tmp_path)}, Recorder()
    function = function_of(OP.name, dispatchers, lambda device: card)

    for m in (3, 5, 6, 7, 4):
        function(zeros(m, 8), zeros(16, 8))

    assert ["tile8" in cubin.parent.name for _, cubin, *_ in card.launches] == [True, True, False, False, True]


def test_scratch_bytes_counts_the_gaps_between_a_kernels_buffers(tmp_path):
    scratch = {name: {"dtype": "fp32", "shape": ["m"]} for name in ("first", "second")}
    file = write_space(tmp_path, scratch=scratch, file={"fallbacks": [{"variant": "tiny", "config": {"tile": 8}}]})
    dispatchers, card = {OP.name: dispatcher_for(Listing(load_space(OP, [file]), {}, [90]), tmp_path)}, Recorder()

    function_of(OP.name, dispatchers, lambda device: card)(zeros(3, 8), zeros(8, 8))

    assert card.allocations == [512 + 12] and scratch_bytes(dispatchers, OP.name, {"m": 3, "n": 8, "k": 8}) >= 512 + 12
