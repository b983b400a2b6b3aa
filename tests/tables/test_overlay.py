"""Which row serves a call, when a user's rows lie over the real shipped tables. Nothing is compiled."""

import functools
import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune.ops import operation
from autotune.paths import SHIPPED_RESULTS
from autotune.runtime.layer.rows import DecodeRow, LayerRows, SwitchRow, rows_on
from autotune.runtime.selection import GONE, Catalog, Row, select
from autotune.runtime.signature import describe
from autotune.tables.format import FORMAT, Card, Result, Table
from autotune.tables.overlay import groups_of
from autotune.tables.store import Results
from tests.samples import H100

H200, H800 = H100._replace(name="NVIDIA H200"), H100._replace(name="NVIDIA H800")
CARDS = st.sampled_from([H100, H200, H800])
DECODE, GEMM = operation("mla_decode"), operation("qkv_a_gemm")
QKV_A = {"n": 2112, "k": 7168}
SIZES = {
    "mla_decode": {
        "heads": (8, 16, 20, 24, 128), "q_len": (1, 2), "batch": (1, 5, 32, 100, 256), "kv_len": (600, 4096, 131072),
        "page_size": (16, 64), "dtype": ("bf16", "fp16"),
    },
    "mla_gen_pre": {"heads": (12, 16, 32), "tokens": (1, 20, 32, 300, 5000), "layout": ("n_major", "k_major")},
    "topk_indices": {"tokens": (1, 5, 8, 9000), "kv_len": (4096, 8192, 10**5), "k": (512, 1024, 2048)},
    "qkv_a_gemm": {"m": (1, 20, 24, 70, 80, 700, 16384, 20000), "n": (2112,), "k": (7168,), "dtype": ("bf16", "fp16")},
}  # fmt: skip


def label(origin):
    """Names a kernel after its row."""
    return lambda row, _, gpu: GONE if row.variant == "gone" else (origin, gpu, describe(row.shape))


@functools.cache
def shipped_groups(name):
    tables = Results(SHIPPED_RESULTS).tables(operation(name)).values()
    return {table.gpu.as_gpu(): groups_of(operation(name), table, label("shipped")) for table in tables}


def own_row(op, variant="mine", edge=False, **sizes):
    return Result(dict(op.checked_shape(sizes, "a test")), variant, "cuda", {}, 1, 1, 1, edge=edge)


def overlaid(op, own, beneath=None):
    """`own` has each card's rows."""
    groups = {}
    for card, rows in own.items():
        ordered = sorted({op.order(row.shape): row for row in rows}.items())
        groups[card] = groups_of(op, Table(FORMAT, op.name, Card(*card), [row for _, row in ordered]), label("own"))
    return Catalog(shipped_groups(op.name) if beneath is None else beneath, {90: [Row({}, "fallback")]}, own=groups)


def choose(op, catalog, gpu=H100, unfit=lambda kernel: None, **sizes):
    return select(catalog, op.signature, op.signature.dense_call(**op.checked_shape(sizes, "a test")), gpu, unfit)


def origin(*arguments, **sizes):
    return choose(*arguments, **sizes).kernel[0]


@pytest.mark.parametrize("name", SIZES)
@settings(deadline=None, derandomize=True, max_examples=60)
@given(data=st.data())
def test_a_call_keeps_its_shipped_row_or_moves_to_one_that_was_measured_no_further_from_it(name, data):
    op, shapes = operation(name), st.fixed_dictionaries({key: st.sampled_from(one) for key, one in SIZES[name].items()})
    tuned = data.draw(st.lists(st.tuples(CARDS, shapes), max_size=12))
    own = {card: [own_row(op, **shape) for other, shape in tuned if other == card] for card, _ in tuned}
    catalog, calls = overlaid(op, own), data.draw(st.lists(shapes, min_size=8, max_size=8))

    for card, shape in tuned:
        found = choose(op, catalog, card, **shape).found
        assert (found.is_own, found.card, found.row.up_to) == (True, card, op.sizes(own_row(op, **shape).shape))
    for gpu, call in itertools.product((H100, H200, H800), [*calls, *(shape for _, shape in tuned)]):
        before, after = (choose(op, one, gpu, **call).found for one in (overlaid(op, {}), catalog))
        if not after.is_own:
            assert after == before
            continue
        whole = op.checked_shape(call, "a test")
        assert after.card in (gpu, before.card)
        assert all(value in (whole[key], before.group.tuned_key[key]) for key, value in after.group.tuned_key.items())
        for axis, size in op.sizes(whole).items() if not before.row.within else ():
            old, new = before.row.up_to[axis], after.row.up_to[axis]
            assert size <= new <= old if size <= old else old <= new


@pytest.mark.parametrize("name", ["mla_decode", "qkv_a_gemm"])
def test_a_table_that_is_tuned_again_in_full_serves_every_call_of_its_card(name):
    op = operation(name)
    rows = [row for row in Results(SHIPPED_RESULTS).tables(op)["h100-sxm"].rows if not row.edge]
    rows += [own_row(op, edge=True, m=m, **QKV_A) for m in (70, 740)] if name == "qkv_a_gemm" else []
    over, alone = overlaid(op, {H100: rows}), overlaid(op, {H100: rows}, beneath={})
    sizes = SIZES[name] | ({"m": range(1, 1100, 3)} if name == "qkv_a_gemm" else {})

    for values in itertools.product(*sizes.values()):
        call = dict(zip(sizes, values, strict=True))
        assert choose(op, over, **call).kernel == choose(op, alone, **call).kernel


@pytest.mark.parametrize(
    ("heads", "q_len", "batch", "kv_len", "serves"),
    [
        (20, 2, 256, 4096, "own"),
        (18, 2, 200, 2000, "own"),
        (20, 2, 1, 4096, "shipped"),
        (20, 2, 32, 131072, "shipped"),
        (16, 1, 256, 4096, "shipped"),
        (128, 1, 256, 4096, "shipped"),
    ],
)
@pytest.mark.parametrize("gpu", [H100, H200])
def test_a_lone_row_and_its_top_take_only_the_calls_around_them(gpu, heads, q_len, batch, kv_len, serves):
    rows = [own_row(DECODE, heads=20, q_len=2, batch=256, kv_len=bound, kv_dtype="fp8") for bound in (4096, 131072)]
    call = {"heads": heads, "q_len": q_len, "batch": batch, "kv_len": kv_len, "kv_dtype": "fp8"}
    assert origin(DECODE, overlaid(DECODE, {gpu: rows}), gpu, **call) == serves


def test_the_edges_of_a_lone_row_take_no_size_from_a_shipped_row_or_edge():
    edges = [own_row(GEMM, edge=True, m=m, **QKV_A) for m in (8, 75, 112, 2000)]
    catalog = overlaid(GEMM, {H100: [*edges, *(own_row(GEMM, m=m, **QKV_A) for m in (80, 16384))]})

    own = [m for m in range(1, 1027) if origin(GEMM, catalog, m=m, **QKV_A) == "own"]

    assert own == [*range(73, 81), 1025, 1026]  # the shipped table has an edge at 72, and a row at 1024


def test_a_row_that_is_inherited_lent_or_borrowed_never_displaces_one_that_is_not():
    top_k, at = operation("topk_indices"), {"tokens": 8, "kv_len": 8192}
    lent = overlaid(top_k, {H100: [own_row(top_k, k=2048, **at)]})
    inherited = overlaid(GEMM, {H100: [own_row(GEMM, m=8, dtype="fp16", **QKV_A)]})

    assert [origin(top_k, lent, k=k, **at) for k in (512, 1024, 2048)] == ["shipped", "own", "own"]
    assert [origin(top_k, lent, gpu, **at) for gpu in (H100, H200, H800)] == ["own", "shipped", "own"]
    assert [origin(GEMM, inherited, m=8, dtype=dtype, **QKV_A) for dtype in ("bf16", "fp16")] == ["shipped", "own"]


def test_with_no_shipped_row_a_lone_one_lies_over_what_its_card_borrows_from_the_users_other():
    key = {"n": 64, "k": 64}
    catalog = overlaid(GEMM, {H100: [own_row(GEMM, m=m, **key) for m in (8, 64)], H200: [own_row(GEMM, m=32, **key)]})

    choices = [choose(GEMM, catalog, H200, m=m, **key) for m in (8, 20, 33)]

    assert [(choice.found.card, choice.warning) for choice in choices] == [(H100, None), (H200, None), (H100, None)]


def test_the_shipped_row_serves_where_the_users_kernel_is_gone_or_declines_the_call():
    catalog = overlaid(GEMM, {H100: [own_row(GEMM, m=8, **QKV_A), own_row(GEMM, "gone", m=16, **QKV_A)]})

    declined = choose(GEMM, catalog, unfit=lambda kernel: "aligned" if kernel[0] == "own" else None, m=8, **QKV_A)
    gone = choose(GEMM, catalog, m=16, **QKV_A)

    assert [(choice.kernel[0], choice.warning) for choice in (declined, gone)] == [("shipped", None)] * 2


def layer_rows(origin, places, switches=()):
    decode = [DecodeRow(1, *place, {"from": origin}) for place in sorted(places)]
    return LayerRows({}, decode, [SwitchRow(*switch) for switch in switches], is_own=origin == "own")


@settings(deadline=None, derandomize=True)
@given(CARDS, st.sets(st.tuples(st.integers(1, 8), st.integers(1, 5)), max_size=5))
def test_the_layer_too_keeps_its_shipped_row_or_moves_to_one_between_the_call_and_it(card, places):
    shipped = {H100: [layer_rows("shipped", itertools.product((1, 4, 8), (2, 4)))]}
    catalog = shipped | {card: [layer_rows("own", places), *shipped.get(card, ())]}

    for gpu, batch, kv_len in itertools.product((H100, H200), range(1, 9), range(1, 5)):
        before, after = (rows_on(one, {}, gpu).decode_row(1, batch, kv_len) for one in (shipped, catalog))
        assert batch <= after.batch <= before.batch and kv_len <= after.kv_len <= before.kv_len
        assert after == before or (after.kernels["from"] == "own" and card in (gpu, H100))
        assert gpu != card or (batch, kv_len) not in places or after == (1, batch, kv_len, {"from": "own"})


def test_a_layer_whose_tuning_was_cut_short_borrows_the_rest():
    whole = layer_rows("shipped", [(1, 9), (8, 9)], [(2048, 192), (32768, 256)])
    rows = rows_on({H100: [whole], H200: [layer_rows("own", [(1, 9)], [(2048, 128)])]}, {}, H200)

    assert [rows.decode_row(1, batch, 9).kernels["from"] for batch in (1, 2)] == ["own", "shipped"]
    assert [rows.switch_row(kv_len).q_len for kv_len in (100, 2049, 10**6)] == [128, 256, 256]
