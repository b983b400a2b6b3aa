import pytest

from autotune.errors import UserError
from autotune.spaces.space import load_space
from autotune.tables.catalog import Listing
from tests.samples import A100, H100, LAUNCH, OP, TINY, shape, write_space

ONLY = {"only": True}


def names(space, at, gpu=H100):
    return [str(candidate) for candidate in space.feasible(at, gpu)]


def test_constraints_and_heuristics_both_prune_but_only_constraints_bind(tmp_path):
    rules = {"constraints": {"fits": "n % tile == 0"}, "heuristics": {"fits": "tile == 8 or gpu.arch >= 90"}}
    space = load_space(OP, [write_space(tmp_path, file=ONLY, **rules)])
    assert names(space, shape(1, n=32)) == ["tiny.tile8", "tiny.tile16"]
    assert names(space, shape(1, n=24)) == names(space, shape(1, n=32), A100) == ["tiny.tile8"]
    wide = space.candidate("tiny", {"tile": 16})
    assert [space.broken_constraint(wide, shape(1, n=n), A100) for n in (32, 24)] == [None, "fits"]


def test_a_users_variants_join_the_built_in_ones(tmp_path):
    built_in = names(load_space(OP), shape(8))
    assert names(load_space(OP, [write_space(tmp_path)]), shape(8)) == [*built_in, "tiny.tile8", "tiny.tile16"]


def test_a_fallback_is_built_only_for_the_cards_that_its_condition_names(tmp_path):
    fallbacks = [{"variant": "tiny", "config": {"tile": 8}, "when": "gpu.arch == 100"}, {"variant": "cublas"}]
    listing = Listing(load_space(OP, [write_space(tmp_path, file={"fallbacks": fallbacks})]), {}, [90, 100])

    chosen = [listing.choose(shape(8), gpu).kernel for gpu in (H100, H100._replace(arch=100))]

    assert chosen == ["sm_90/qkv_a_gemm/cublas.bf16", "sm_100/qkv_a_gemm/tiny.tile8.bf16"]
    assert {order.arch for order in listing.orders.values() if order.candidate.variant == "tiny"} == {100}


def test_a_grid_that_cannot_launch_is_a_broken_constraint(tmp_path):
    space = load_space(OP, [write_space(tmp_path, launches=[LAUNCH | {"grid": [1, "cdiv(m, tile)"]}])])
    candidate = space.candidate("tiny", {"tile": 8})
    assert space.broken_constraint(candidate, shape(8 * 65535), H100) is None
    assert "grid[1]" in space.broken_constraint(candidate, shape(8 * 65535 + 1), H100)


def test_a_shape_that_nothing_fits_names_the_rule(tmp_path):
    space = load_space(OP, [write_space(tmp_path, file=ONLY)])
    with pytest.raises(UserError, match=r"fits m=8,n=7,.*\n  tiny: whole_tiles removed 2: n % tile == 0\n  Relax"):
        space.feasible(shape(8, n=7), H100)


def test_a_users_file_must_fit_one_of_the_planned_shapes(tmp_path):
    space = load_space(OP, [write_space(tmp_path, constraints={"few_tokens": "m <= 4"})])
    space.require_candidates([shape(8), shape(4)], H100)
    load_space(OP).require_candidates([shape(8)], H100)
    with pytest.raises(UserError, match=r"space.yaml: no candidate fits any .*\n  tiny: few_tokens removed 2: m <= 4"):
        space.require_candidates([shape(8), shape(16)], H100)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"file": {"variants": {}}}, "the search space is empty"),
        ({"file": {"op": "qkv_gemm"}}, "unknown operation 'qkv_gemm'. Did you mean qkv_a_gemm"),
        ({"file": {"format": 2}}, "reads format 1, not 2"),
        ({"file": {"fallbacks": [{"variant": "tiny"}]}}, r"a fallback is unusable: the knobs of tiny are \['tile'\]"),
        ({"file": {"fallbacks": [{"variant": "cublas", "when": "m > 1"}]}}, r"fallbacks\[0\].when: m is not known"),
        ({"file": {"fallbacks": [{"variant": "cublas", "up_to": {"m": 8}}]}}, "the last fallback serves every size"),
        ({"file": {"fallbacks": [{"variant": "cublas", "up_to": {"mm": 8}}, {"variant": "cublas"}]}}, "no number mm"),
        ({"file": {"invariant": [{"kernels": [{"variant": "tiny", "when": True}]}]}}, "unknown key 'when'"),
        ({"file": {"variants": {"../up": TINY}}}, "'../up' is not a usable name"),
        ({"knob": {}}, "unknown key 'knob'. Did you mean knobs"),
        ({"knobs": {"tile": []}}, "knobs.tile: the list is empty"),
        ({"knobs": {"tile": [8, 8]}}, "a value appears twice"),
        ({"knobs": {"tile": ["8; int x"]}}, r"tile\[0\]: expected a whole number"),
        ({"knobs": {name: list(range(101)) for name in ("tile", "a", "b")}}, "over 1,000,000 configs"),
        ({"knobs": {"tile": [8], "m": [1]}}, "'m' is already taken"),
        ({"knobs": {"tile": [8], "arch": [1]}}, "'arch' is already taken"),
        ({"constraints": {"fits": "tiles < 9"}}, "constraints.fits: tiles is not defined here. Did you mean tile"),
        ({"constraints": {'a"\nb': "m < 9"}}, "is not a usable name"),
        ({"derived": {"a": "b", "b": "a"}}, "derived.a: b is not defined"),
        ({"divisible": {"outt": 16}}, "'outt' is not an argument. Did you mean out"),
        ({"scratch": {"parts": {"dtype": "float", "shape": [1]}}}, "scratch.parts: unknown dtype"),
        ({"launches": []}, "give either `vendor: true` alone, or `launches`"),
        ({"launches": [LAUNCH | {"entry": "fill()"}]}, "is not a usable name"),
        ({"launches": [LAUNCH | {"grid": ["cdiv(n", "tile)"]}]}, "unless it is in quotes"),
        ({"launches": [LAUNCH | {"grid": ["out"]}]}, "out is not defined here"),
        ({"launches": [LAUNCH | {"args": {"out": "part"}}]}, "part is not defined here"),
        ({"launches": [LAUNCH | {"cooperative": "m > 1"}]}, "m is not known when the kernel is compiled"),
        ({"launches": [LAUNCH | {"when": "size > 1"}]}, "size is not defined here"),
    ],
)
def test_a_faulty_file_is_refused_when_it_is_loaded(tmp_path, changes, message):
    with pytest.raises(UserError, match=f"space.yaml: .*{message}"):
        load_space(OP, [write_space(tmp_path, **changes)])
