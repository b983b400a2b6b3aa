import types

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune.ops import operation, operations
from autotune.runtime.selection import GONE, Catalog, Group, NotTunedError, Row, round_up, select
from tests.samples import A100, H100, OP, shape

AXES = ("heads", "batch", "kv_len")
POINTS = st.tuples(*[st.integers(1, 6)] * len(AXES))
ROWS = [Row({"m": 8}, "small"), Row({"m": 64}, "large")]
CATALOG = Catalog({H100: [Group(OP.key(shape(1)), ROWS)]}, {90: [Row({}, "vendor"), Row({}, "last")]})


def choose(at, gpu=H100, unfit=()):
    call = OP.signature.dense_call(**at)
    return select(CATALOG, OP.signature, call, gpu, lambda kernel: "aligned" if kernel in unfit else None)


@settings(deadline=None)
@given(st.lists(POINTS, min_size=1, unique=True), POINTS)
def test_rounding_takes_the_nearest_row_above_on_each_axis_in_turn(limits, call):
    def distance(limit):
        return [(top < size, abs(top - size)) for top, size in zip(limit, call, strict=True)]

    rows = [Row(dict(zip(AXES, limit, strict=True)), str(limit)) for limit in limits]
    assert round_up(rows, dict(zip(AXES, call, strict=True)), AXES).kernel == str(min(limits, key=distance))


@pytest.mark.parametrize(("m", "kernel"), [(1, "small"), (8, "small"), (9, "large"), (64, "large"), (10**9, "large")])
def test_a_call_rounds_up_and_clamps_without_a_warning(m, kernel):
    choice = choose(shape(m))
    assert (choice.kernel, choice.warning) == (kernel, None)


@pytest.mark.parametrize(
    ("at", "gpu", "unfit", "kernel", "warning"),
    [
        (shape(8, k=7176), H100, (), "vendor", "tilefit tune qkv_a_gemm --shape n=2112,k=7176,dtype=bf16"),
        (shape(8), H100, ("small", "vendor"), "last", "the tuned kernel needs `aligned`"),
        (shape(8), H100._replace(name="H200"), (), "small", f"uses the table of {H100.name} on H200"),
        (shape(8), H100._replace(name="H100 PCIe", sms=114), (), "vendor", "is not tuned for H100 PCIe"),
    ],
)
def test_every_step_off_the_table_warns(at, gpu, unfit, kernel, warning):
    choice = choose(at, gpu, unfit)
    assert choice.kernel == kernel
    assert warning in choice.warning


def test_a_card_with_rows_for_some_keys_still_borrows_the_others():
    h200, own = H100._replace(name="H200"), Group(OP.key(shape(1, k=2048)), [Row({"m": 8}, "own")])
    catalog = CATALOG._replace(tables={H100: [*CATALOG.tables[H100], own._replace(rows=ROWS)], h200: [own]})
    calls = (OP.signature.dense_call(**shape(8, k=k)) for k in (2048, 7168))

    tuned, borrowed = (select(catalog, OP.signature, call, h200, lambda _: None) for call in calls)

    assert (tuned.kernel, tuned.warning, borrowed.kernel) == ("own", None, "small")
    assert f"uses the table of {H100.name} on H200" in borrowed.warning


@pytest.mark.parametrize(("heads", "kernel"), [(8, "own"), (16, "own"), (17, "128"), (256, "128")])
def test_a_card_tuned_for_few_heads_borrows_the_rows_for_more(heads, kernel):
    op, h200 = operation("sparse_mla"), H100._replace(name="H200")
    at = op.checked_shape({"heads": heads, "tokens": 1}, "the test")
    theirs = [Row({"heads": size, "tokens": 1}, str(size)) for size in (8, 16, 128)]
    tables = {H100: [Group(op.key(at), theirs, 128)], h200: [Group(op.key(at), [theirs[1]._replace(kernel="own")], 16)]}

    choice = select(Catalog(tables, {}), op.signature, op.signature.dense_call(**at), h200, lambda _: None)

    assert choice.kernel == kernel
    assert (choice.warning is None) if kernel == "own" else f"--shape heads={heads}," in choice.warning


def test_the_warning_is_the_same_for_any_number_of_tokens():
    op = operation("topk_indices")
    calls = (op.signature.dense_call(tokens=tokens, kv_len=4096, k=2048) for tokens in (100, 101))

    [warning] = {
        select(Catalog({}, {90: [Row({}, "any")]}), op.signature, call, H100, lambda _: None).warning for call in calls
    }

    assert "tune topk_indices --shape k=2048`" in warning


@pytest.mark.parametrize("op", operations(None), ids=lambda op: op.name)
def test_every_operation_reaches_its_fallback_with_only_the_fields_of_its_call(op):
    call = types.SimpleNamespace(**dict.fromkeys(op.signature.variables, 1))

    choice = select(Catalog({}, {90: [Row({}, "any")]}), op.signature, call, H100, lambda _: None)

    assert choice.kernel == "any" and bool(choice.warning) == op.signature.tuned


def test_a_card_without_kernels_names_the_command_that_adds_them():
    with pytest.raises(NotTunedError, match="tilefit emit --arch sm_80"):
        choose(shape(8), A100)


@pytest.mark.parametrize("arch", [75, 88, 110])
def test_a_card_that_nothing_compiles_for_is_not_sent_to_a_command_that_fails(arch):
    with pytest.raises(NotTunedError, match=f"sm_{arch} is not supported. Use a card of sm_80, ") as refusal:
        choose(shape(8), A100._replace(arch=arch))
    assert "tilefit" not in str(refusal.value)


@pytest.mark.parametrize(
    ("sizes", "kernel"),
    [
        ((8, 100), "low"), ((9, 100), "small"), ((20, 999), "narrow"), ((16, 101), "narrow"), ((33, 1), "top"),
        ((64, 501), "top"), ((65, 500), "past"), ((129, 500), "top"), ((33, 500), "top"),
    ],
)  # fmt: skip
def test_an_edge_takes_the_calls_of_its_row_that_it_holds(sizes, kernel):
    axes, top = ("batch", "kv_len"), {"batch": 64, "kv_len": 500}
    limits = {"small": (16, 100), "narrow": (32, 500), "past": (128, 500)}
    edges = [Row(dict(zip(axes, own, strict=True)), name, top) for name, own in limits.items()]
    rows = [Row({"batch": 8, "kv_len": 500}, "low"), *edges, Row(top, "top")]
    assert round_up(rows, dict(zip(axes, sizes, strict=True)), axes).kernel == kernel


def test_a_call_that_an_edges_kernel_declines_goes_to_its_searched_row():
    catalog = Catalog(
        {H100: [Group(OP.key(shape(1)), [Row({"m": 32}, "edge", {"m": 64}), *ROWS])]}, {90: [Row({}, "last")]}
    )
    call = OP.signature.dense_call(**shape(20))
    choices = [select(catalog, OP.signature, call, H100, {unfit: "aligned"}.get) for unfit in ("other", "edge")]
    assert [(choice.kernel, choice.warning) for choice in choices] == [("edge", None), ("large", None)]


def test_an_edge_whose_kernel_is_gone_leaves_its_calls_to_its_row_and_not_to_a_far_one_of_the_user():
    key = OP.key(shape(1))
    shipped, own = [Row({"m": 32}, GONE, {"m": 64}), *ROWS], [Row({"m": 4096}, "far")]
    catalog = Catalog({H100: [Group(key, shipped)]}, {90: [Row({}, "last")]}, own={H100: [Group(key, own)]})
    assert select(catalog, OP.signature, OP.signature.dense_call(**shape(20)), H100, {}.get).kernel == "large"
