"""Chunks over a context: which calls get the form that splits keys, and what it gives on a GPU."""

import math
import random

import pytest
import torch

from autotune.codegen.plan import Resolved
from autotune.measure import gate
from autotune.ops.mla_prefill import CHUNKS
from autotune.ops.mla_prefill.lengths import gate_lengths
from autotune.ops.mla_prefill.problem import MARGIN
from autotune.runtime.plans import load_plan
from autotune.runtime.symbols import Trace
from autotune.runtime.tensors import DTYPES
from tests.covering import space_of
from tests.ops.mla_prefill.cases import NAN, PROBLEM, Trial, flat_answers, offsets, require
from tests.samples import H100

SPACE = space_of("mla_prefill")
OP, FORM = SPACE.op, SPACE.op.forms[0]
CONFIG = {"tile_rows": 128, "tile_keys": 80, "stages": 3, "turns": 1, "sorts": 0}
WHOLE, IN_PARTS = ["attend"], ["attend_in_parts", "merge_parts"]


@pytest.fixture(params=["persistent", "folded"])
def plan(tmp_path, request):
    resolved = Resolved(SPACE.variants[request.param], SPACE.candidate(request.param, CONFIG), FORM, H100.arch)
    (tmp_path / "plan.py").write_text(resolved.plan())
    return load_plan(tmp_path)


def call_with(tokens, keys, batch=1):
    return OP.signature.dense_call(**FORM, heads=16, batch=batch, q_len=512)._replace(tokens=tokens, keys=keys)


class Notebook:
    """A plan's device, and each of its tensors."""

    def __init__(self):
        self.reports, self.launched = dict.fromkeys(OP.signature.reports, 0), []

    def launch(self, entry, **_):
        return lambda *_: self.launched.append(entry)

    def tensor_map(self, **_):
        return lambda tensor: None

    def scratch(self, *_):
        return self

    def data_ptr(self):
        return 0


def launched(plan, call):
    device = Notebook()
    plan.bind(call, H100, device)(*[device] * len(OP.signature.tensors), *[1.0] * len(OP.signature.scalars))
    return device.launched


@pytest.mark.parametrize(
    ("tokens", "keys", "batch", "entries"),
    [
        (512, 512, 1, WHOLE), (512, 1279, 1, WHOLE), (544, 100, 33, WHOLE), (8192, 10_000, 4, WHOLE),
        (512, 1280, 1, IN_PARTS), (128, 65_536, 1, IN_PARTS), (2048, 4096, 1, IN_PARTS), (544, 4096, 33, IN_PARTS),
        (544, 131_072, 33, IN_PARTS),
    ],
)  # fmt: skip
def test_only_a_call_that_may_have_a_context_is_split_or_takes_scratch(plan, tokens, keys, batch, entries):
    call = call_with(tokens, keys, batch)
    assert launched(plan, call) == entries
    assert plan.scratch_bytes(call, H100) <= (4 * (batch + 1) if entries == WHOLE else 13 << 20)


def test_one_trace_serves_every_call_that_is_split(plan):
    trace = Trace()
    launched(plan, call_with(trace.number(512), trace.number(4096)))
    fits = trace.compile("plan")

    assert all(fits(tokens, keys) for tokens in (1, 129, 2048) for keys in (4096, 1 << 20))
    assert not fits(512, 512)


@pytest.mark.parametrize(("batch", "q_len"), [(1, 128), (8, 128), (64, 128), (4, 4096)])
def test_the_gate_runs_each_form_of_every_row(plan, batch, q_len):
    random.seed(0)
    shape = OP.at_axes({**FORM, "heads": 16}, {"pairs": 16 * batch, "q_len": q_len})
    for probe, entries in zip([shape, *OP.also_serves(shape)], [WHOLE, WHOLE, IN_PARTS, IN_PARTS], strict=True):
        for _ in range(30):
            keys = sum(keys for _, keys in gate_lengths(probe)) + 2 * MARGIN
            assert launched(plan, call_with(probe["tokens"], keys)) == entries


# (queries, keys) of each sequence, and the heads.
BATCHES = {
    "one chunk": ([(512, 4096)], 4),
    "the most parts": ([(3, 9001)], 2),
    "a little over a wave": ([(450, 2500)], 35),
    "several waves of parts": ([(512, 6000)], 20),
    "uneven": ([(130, 130), (0, 900), (3, 0), (200, 5000), (131, 60), (1, 1500), (257, 2100)], 3),
    "among decodes": ([(0, 0)] * 35 + [(300, 4000)] + [(1, 0)] * 35 + [(70, 2500)], 3),
    "a last part that the first row barely sees": ([(128, 256), (128, 512), (0, 1000)], 1),
    "a prompt under a loose bound": ([(700, 700), (0, 5000)], 3),
}


def each_row_sees_exactly_its_own_keys(trial, lengths, heads):
    """Keys of no query are NaN, and the rows before and after the sequences stay as they were."""
    queries, keys = zip(*lengths, strict=True)
    q, k, v = trial.zeros(sum(queries) + 4, sum(keys) + 6, heads)
    values = torch.randint(1, 8, (sum(keys), heads)).float() + 8 * (torch.arange(sum(keys)) // 700 % 2)[:, None]
    is_used = torch.tensor([False, *map(bool, queries), False]).repeat_interleave(torch.tensor([3, *keys, 3]))
    v[3:-3] = values[..., None]
    q[:2], q[-2:], k[~is_used], v[~is_used] = NAN, NAN, NAN, NAN
    q, k, v = map(trial.put, (q, k, v))
    for causal in (True, False):
        out = torch.full((len(q), heads, v.shape[2]), 7, dtype=DTYPES[trial.form["dtype"]], device="cuda")
        given = {"out": out, "lse": torch.full((heads, len(q)), 7.0, device="cuda").T, "causal": causal}

        found = trial.call(q, k, v, offsets(queries, 2), offsets(keys, 3), **given)

        require([result[2:-2] for result in found], *flat_answers(values, lengths, causal))
        require([result[[0, 1, -2, -1]] for result in found], 7, 7)


@pytest.mark.gpu
@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("variant", ["persistent", "folded"])
def test_equal_scores_count_every_key_once(gpu_functions, variant, batch):
    for function, form in gpu_functions("mla_prefill", variant):
        each_row_sees_exactly_its_own_keys(Trial(function, "cuda", form), *BATCHES[batch])


@pytest.mark.gpu
def test_parts_far_below_the_top_count_for_nothing(gpu_functions):
    for function, form in gpu_functions("mla_prefill", "persistent"):
        trial = Trial(function, "cuda", form)
        q, k, v = trial.zeros(2, 4000)
        q[0], q[1], k[:], v[:] = 256, -256, 256, 1
        k[2100], v[2100] = 128, 9
        tie = 65536 * form["head_dim"] * 1.37

        found = trial.attend(q, k, v, offsets([2]), offsets([4000]), 1.37, causal=False)

        require(found, [[1], [9]], [[tie + math.log(3999)], [-tie / 2]])


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", CHUNKS)
@pytest.mark.parametrize("variant", ["persistent", "folded"])
def test_random_chunks_pass_the_gate(gpu_functions, variant, sizes):
    for function, form in gpu_functions("mla_prefill", variant):
        gate.verify(PROBLEM, function, sizes | form, "cuda", gaps=True)


def test_a_row_on_hopper_always_gets_a_kernel_that_can_split():
    shape = OP.checked_shape({"heads": 16, "batch": 6, "q_len": 28}, "a test")
    assert {one.variant for one in SPACE.feasible(shape, H100)} <= {"persistent", "folded"}
