"""The numbers behind the plots."""

import itertools
import math

import pytest
import torch

from autotune.cli.options import tuned_operations
from autotune.measure import layer_problem
from autotune.measure.reports import Failure
from autotune.ops import Use, operation
from autotune.ops.layer_step.steps import deployment_of
from autotune.ops.problem import problem, timing_inputs
from autotune.paths import SHIPPED_RESULTS
from autotune.report.roofline import roofline
from autotune.report.searches import knobs, progress
from autotune.report.sheet import sheets
from autotune.search.study import Trial
from autotune.tables.format import Result
from autotune.tables.store import Results
from tests.samples import OP, row

WRONG = Failure("wrong")
# Each has no spare room in its timed tensors, and lists that name every key.
FULL = {
    "qkv_a_gemm": {"m": 40, "n": 64, "k": 256},
    "fp8_block_gemm": {"m": 200, "n": 256, "k": 512},
    "mla_gen_pre": {"heads": 3, "tokens": 200},
    "mla_gen_post": {"heads": 3, "tokens": 200},
    "mla_decode": {"heads": 128, "batch": 2, "kv_len": 4096, "kv_dtype": "fp8"},
    "mla_prefill": {"heads": 2, "batch": 3, "q_len": 50, "kv_len": 70},
    "indexer_logits": {"heads": 32, "tokens": 32, "kv_len": 2048},
    "paged_indexer_logits": {"heads": 32, "batch": 4, "kv_len": 4096},
    "topk_indices": {"tokens": 3, "kv_len": 8192},
    "sparse_mla": {"heads": 1, "tokens": 300, "k": 128},
    "qsa_scores": {"batch": 2, "q_len": 16, "kv_len": 4096},
    "sparse_gqa": {"heads": 12, "kv_heads": 1, "batch": 1, "q_len": 64, "kv_dtype": "int8"},
}


@pytest.mark.parametrize("op", [op for op in tuned_operations(None) if op.use is not Use.LAYER], ids=lambda op: op.name)
def test_traffic_is_the_size_of_the_timed_tensors(op):
    shape, case = op.checked_shape(FULL[op.name], "test"), problem(op.name)
    tensors = {**timing_inputs(case, shape, "cpu", 0), **case.outputs(shape, "cpu")}
    sizes = [one.nbytes for name, one in tensors.items() if torch.is_tensor(one) and name not in ("cos", "sin")]
    assert op.traffic(shape) == pytest.approx(sum(sizes), rel=0.02)


@pytest.mark.parametrize("weights", ["bf16", "fp8"])
def test_the_layers_traffic_is_its_weights_and_keys(weights):
    sizes = {"q_len": 1, "batch": 2, "kv_len": 256, "n": 704, "k": 256, "heads": 2, "nope": 128, "value": 128}
    op = operation("layer_step")
    shape = op.checked_shape({**sizes, "weights": weights}, "test")
    stored = layer_problem.checkpoint(deployment_of(shape), "cpu")
    stored["kv_b_proj.weight"] = stored["kv_b_proj.weight"].bfloat16()
    assert op.traffic(shape) == pytest.approx(sum(one.nbytes for one in stored.values()) + 512 * 1152, rel=0.01)


def test_the_roofs_are_the_best_rates_in_the_times_and_the_floors():
    small, large = row(1, n=1000, k=1000, time_us=1.002), row(1000, n=1000, k=1000, time_us=4.0, floor_us=2.0)

    points, terabytes_per_s, teraflops = roofline([(OP, [Result(**small), Result(**large)])])

    assert points[OP.name] == [pytest.approx((1 / 1.002, 2 / 1.002)), pytest.approx((1000 / 3, 500))]
    assert (terabytes_per_s, teraflops) == pytest.approx((2, 1000))
    selecting = Result(**row(1) | {"shape": {"tokens": 1, "kv_len": 8, "k": 4}})
    assert roofline([(operation("topk_indices"), [selecting])]) is None


@pytest.mark.parametrize(("card", "terabytes_per_s"), [("h100-sxm", 3.35), ("h200", 4.8)])
def test_no_shipped_row_beats_its_cards_data_sheet(card, terabytes_per_s):
    shipped, teraflops = Results(SHIPPED_RESULTS), 132 * 4096 * 1.98e-3  # SMs, FLOPs a cycle, and the top clock
    tables = [(op, t.rows) for op in tuned_operations(None) for t in shipped.tables(op, [card]).values()]

    roofs = roofline(tables)

    assert 0.5 < roofs.terabytes_per_s / terabytes_per_s < 1
    assert roofs.teraflops == pytest.approx(teraflops, rel=0.005)


def test_the_axis_with_most_values_runs_across():
    op = operation("sparse_mla")
    sizes = itertools.product(("bf16", "fp8"), (16, 64, 128), (8, 1))
    shapes = [op.checked_shape({"heads": h, "tokens": t, "kv_dtype": kv}, "test") for kv, h, t in sizes]

    wide, narrow = sheets(op, [Result(**row(1) | {"shape": shape}) for shape in shapes])

    assert (wide.axis, wide.sizes, list(wide.lines)) == ("heads", [16, 64, 128], ["tokens=1", "tokens=8"])
    assert narrow.lines["tokens=8"][64].shape == shapes[8]


def test_progress_is_the_best_so_far_over_the_last():
    assert progress([Trial("a", {}, outcome) for outcome in (WRONG, 8.0, 9.0, WRONG, 4.0)]) == [math.inf, 2, 2, 2, 1]
    assert progress([Trial("a", {}, WRONG)]) == []


def test_a_knob_gets_the_variance_that_it_explains():
    grid = itertools.product((1, 2), (1, 2), range(8))
    trials = [Trial("a", {"idle": i, "minor": m, "major": j}, math.exp(2 * j + m)) for j, m, i in grid]
    trials += [Trial("a", {"idle": 0, "minor": 1, "major": 1}, WRONG), Trial("b", {"rare": 1}, 1.0)]
    rows = [Result(**row(8, "a", {"major": 1})), Result(**row(9, "a", {"major": 2}, edge=True))]

    found = knobs(rows, [trials])

    assert [(knob.name, knob.wins) for knob in found] == [
        ("major", [(1, 1)]),
        ("minor", []),
        ("idle", []),
        ("rare", []),
    ]
    assert [knob.share for knob in found] == [pytest.approx(0.8, abs=0.03), pytest.approx(0.2, abs=0.03), 0, None]
