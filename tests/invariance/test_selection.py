"""Which kernel a batch-invariant call gets, over the real launch plans. Nothing is compiled."""

import functools
import itertools
import math
from types import SimpleNamespace

import pytest

from autotune.codegen.functions import function_of
from autotune.errors import UserError
from autotune.measure import gate
from autotune.ops.mla_decode import problem as decode_problem
from autotune.ops.mla_decode.inputs import inputs_with
from autotune.runtime.dispatch import Wishes
from autotune.runtime.plans import load_plan
from autotune.runtime.program import Program
from autotune.runtime.reference.decode import decode
from autotune.runtime.selection import NotTunedError
from autotune.spaces.space import load_space
from autotune.tables.catalog import Listing
from tests.covering import space_of
from tests.invariance.cases import shape_of
from tests.plans import Recorder, dispatcher_for
from tests.samples import A100, H100, L4, OP, TINY, shape, write_space

pytestmark = pytest.mark.filterwarnings("error::autotune.runtime.selection.UntunedWarning")

INVARIANT = Wishes(batch_invariant=True)
SIZES = [1, 8, 9, 16, 17, 33, 49, 65, 73, 129, 257, 100_000]
# What decides the order of a sum, from a kernel's knobs and derived values. The other knobs may follow the batch.
ORDERS = {
    "qkv_a_gemm": lambda t: (t["split"], t.get("tokens_tall"), t.get("overlap") or (t["tile_m"], t["tile_k"])),
    "fp8_block_gemm": lambda t: t["tile_m"] if "warps" in t else (t.get("split", 1), t.get("teams", 1)),
    "mla_gen_pre": lambda t: (t["split"], t["warp_n"] * t["tile_m"] < 512) if "split" in t else t["tile_m"],
}
ORDERS["mla_gen_post"] = ORDERS["mla_gen_pre"]
MODELS = [
    *(("qkv_a_gemm", {"n": n, "k": k}) for n, k in [(2112, 7168), (7168, 2048), (100, 1001)]),
    *(("fp8_block_gemm", {"n": n, "k": 1536, "x_dtype": x}) for n in (2112, 1000, 7168) for x in ("bf16", "fp8")),
    *((op, {"heads": 16, **key}) for op in ("mla_gen_pre", "mla_gen_post") for key in ({}, {"k": 192})),
]


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    """An operation's listing and dispatcher, with no table."""

    @functools.cache
    def make(op):
        listing = Listing(space_of(op), {}, [80, 89, 90])
        return listing, dispatcher_for(listing, tmp_path_factory.mktemp(op))

    return make


def chosen(package, op, at, gpu):
    listing, dispatcher = package(op)
    folder = dispatcher.choose(dispatcher.op.dense_call(**at), gpu, INVARIANT)
    return listing.orders[str(folder.relative_to(dispatcher.kernels))].candidate


@pytest.mark.parametrize("gpu", [H100, A100, L4], ids=lambda gpu: gpu.name)
@pytest.mark.parametrize(("op", "key"), MODELS, ids=str)
def test_a_product_sums_in_one_order_at_every_size_and_never_by_cublas(package, op, key, gpu):
    space = space_of(op)
    shapes = [shape_of(op, **key, **{space.op.signature.axes[-1]: size}) for size in SIZES]
    kernels = [(chosen(package, op, at, gpu), at) for at in shapes]
    assert len({ORDERS[op](space.traits(kernel, at, gpu)) for kernel, at in kernels}) == 1
    assert ("unaligned" in {kernel.variant for kernel, _ in kernels}) == (key.get("k") == 1001)


def test_a_tile_grows_with_the_batch(package):
    tiles = [chosen(package, OP.name, shape(m), H100).config["tile_m"] for m in (16, 17, 72, 73, 128, 129)]
    assert tiles == [16, 24, 24, 32, 32, 128]


def test_a_call_that_outgrows_its_series_is_refused_though_a_later_one_takes_it(package):
    with pytest.raises(ValueError, match=r"m=9000000 is too large for batch_invariant=True.*smaller calls"):
        chosen(package, OP.name, shape(9_000_000), H100)


@pytest.mark.parametrize(("gpu", "run"), [(H100, 64), (A100, 128), (L4, 128)], ids=["H100", "A100", "L4"])
@pytest.mark.parametrize("kv_dtype", ["bf16", "fp8"])
def test_decode_has_32_splits_or_all_that_the_bound_can_use_in_bounded_scratch(package, gpu, run, kv_dtype):
    _, dispatcher = package("mla_decode")
    for heads, q_len, batch, kv_len in itertools.product((5, 128), (1, 300), (1, 9, 70000), (60, 1000, 1 << 20)):
        at = shape_of("mla_decode", heads=heads, q_len=q_len, batch=batch, kv_len=kv_len, kv_dtype=kv_dtype)
        piece = dispatcher.invariant_piece(dispatcher.op.dense_call(**at), gpu)
        plan, launches = load_plan(dispatcher.choose(piece, gpu, INVARIANT)), {}
        device = SimpleNamespace(launch=lambda entry, grid, to=launches, **_: to.update({entry: grid}))
        device.reports = {"too_long": 0}
        plan.bind(piece, gpu, device)
        tiles = piece.batch * -(-piece.rows // (32 if gpu is H100 else 16))
        assert math.prod(launches["attend"]) == tiles * min(32, -(-kv_len // run)), at
        assert plan.scratch_bytes(piece, gpu) <= 64 << 20


@pytest.mark.parametrize("sizes", [{"heads": 16, "batch": 131}, {"heads": 53, "q_len": 40, "batch": 2}], ids=str)
def test_a_large_decode_runs_in_pieces_within_scratch_bytes(package, monkeypatch, sizes):
    """Each piece is launched from its real plan, and then its reference runs."""
    (_, dispatcher), card, launch = package("mla_decode"), Recorder(), Program.launch
    at = shape_of("mla_decode", **sizes, kv_len=4096, page_size=8)
    inputs = inputs_with(at, "cpu", [(41 + 5 * i) % 47 for i in range(at["batch"])])
    function = functools.partial(
        function_of("mla_decode", {"mla_decode": dispatcher}, lambda _: card), batch_invariant=True
    )

    def launch_and_compute(program, c):
        assert c.q.shape[:3] == (c.batch, c.q_len, c.heads) and c.rows == c.q_len * c.heads
        launch(program, c)
        program.host(decode, *(c[name] for name in (*c.op.tensors, *c.op.scalars, "causal", "kv_len")))

    monkeypatch.setattr(Program, "launch", launch_and_compute)

    gate.verify(decode_problem, function, at, "cpu", question=gate.Question(inputs, decode_problem.expected(inputs)))

    assert len({grid for _, cubin, grid, *_ in card.launches if cubin.stem == "attend"}) == 2
    assert max(card.allocations) <= dispatcher.scratch_bytes(at, batch_invariant=True) <= 64 << 20


def test_the_search_offers_no_invariant_variant():
    at = shape_of("mla_decode", heads=16, batch=1, kv_len=1024)
    offered = {kernel.variant for gpu in (H100, A100) for kernel in space_of("mla_decode").feasible(at, gpu)}
    assert offered == {"few_rows", "portable"}


def own_choice(folder, **file):
    listing = Listing(load_space(OP, [write_space(folder, file={"fallbacks": [], **file})]), {}, [90])
    return dispatcher_for(listing, folder).choose(OP.signature.dense_call(**shape(8)), H100, INVARIANT).name


TINY_8 = {"variant": "tiny", "config": {"tile": 8}}


@pytest.mark.parametrize(
    ("file", "kernel"),
    [
        ({"only": True}, "wgmma."),
        ({"variants": {"wgmma": TINY}}, "unaligned."),
        ({"invariant": [{"kernels": [TINY_8]}]}, "tiny."),
    ],
    ids=["inherited", "not on a replaced variant", "its own"],
)
def test_a_users_file_has_invariant_kernels(tmp_path, file, kernel):
    assert own_choice(tmp_path, **file).startswith(kernel)


def test_a_file_with_only_its_own_fallbacks_is_told_what_it_lacks(tmp_path):
    with pytest.raises(NotTunedError, match=r"no batch-invariant kernel for qkv_a_gemm.*must list `invariant`"):
        own_choice(tmp_path, fallbacks=[TINY_8])


@pytest.mark.parametrize(
    ("series", "message"),
    [
        ({"kernels": []}, "End with one that has no `up_to`"),
        ({"kernels": [TINY_8 | {"up_to": {"m": 8}}]}, "End with one that has no `up_to`"),
        ({"kernels": [TINY_8 | {"up_to": {"batch": 8}}, TINY_8]}, "a call has no number batch"),
        ({"kernels": [{"variant": "cublas"}]}, "List a generated kernel"),
        ({"kernels": [{"variant": "tiny"}]}, "a kernel is unusable: the knobs of tiny"),
        ({"kernels": [TINY_8], "when": "m < 8"}, "m is not known when kernels are built"),
    ],
)
def test_a_bad_series_is_named(tmp_path, series, message):
    with pytest.raises(UserError, match=rf"space.yaml: invariant\[0\].*{message}"):
        own_choice(tmp_path, invariant=[series])
