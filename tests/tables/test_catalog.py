import pytest
import yaml

from autotune.errors import UserError
from autotune.ops import operation
from autotune.spaces.space import load_space
from autotune.tables.catalog import Listing
from autotune.tables.format import FORMAT, Card, Result, Table
from autotune.tables.store import Results
from tests.samples import H100, OP, row, shape, write_results, write_space


def listing(folder, rows):
    return Listing(load_space(OP, [write_space(folder)]), Results(write_results(folder, rows)).tables(OP))


def test_fp16_inherits_a_table_until_it_has_its_own(tmp_path):
    rows = [row(8, "tiny", {"tile": 8}, k=k) for k in (64, 128)] + [row(8, "tiny", {"tile": 16}, k=128, dtype="fp16")]
    chosen = [listing(tmp_path, rows).choose(shape(8, k=k, dtype="fp16"), H100) for k in (64, 128)]
    assert [(choice.kernel, choice.warning) for choice in chosen] == [
        ("sm_90/qkv_a_gemm/tiny.tile8.fp16", None),
        ("sm_90/qkv_a_gemm/tiny.tile16.fp16", None),
    ]


@pytest.mark.parametrize("gone", [("theirs", {}), ("tiny", {"width": 8}), ("tiny", {"tile": 0}), ("tiny", {"tile": 5})])
def test_the_calls_of_a_row_whose_kernel_is_gone_get_a_fallback_and_no_other_rows_kernel(tmp_path, gone):
    rows = [row(8, "tiny", {"tile": 8}), row(64, *gone)]

    small, large = (listing(tmp_path, rows).choose(shape(m), H100) for m in (8, 9))

    assert (small.kernel, large.kernel) == ("sm_90/qkv_a_gemm/tiny.tile8.bf16", "sm_90/qkv_a_gemm/cublas.bf16")
    assert "the tuned kernel is gone" in large.warning


def test_two_tables_for_one_card_are_refused(tmp_path):
    table = Results(write_results(tmp_path, [row(8)])).table(OP, H100)
    with pytest.raises(UserError, match="Choose with --gpu"):
        Listing(load_space(OP), {"h100-sxm": table, "h100-old": table})


def test_a_form_inherits_from_the_most_similar_tuned_one_and_never_from_two():
    space = load_space(operation("mla_gen_pre"))
    [vendor] = space.vendors()
    sizes = {"heads": 8, "k": 128, "n": 512, "dtype": "bf16"}
    tuned = {"n_major": 4, "k_major": 16}
    rows = [
        Result({**sizes, "tokens": tokens, "layout": layout}, vendor.variant, "vendor", {}, 1, 1, 1)
        for layout, tokens in tuned.items()
    ]

    groups = Listing(space, {"h100": Table(FORMAT, space.op.name, Card(*H100), rows)}).catalog.tables[H100]

    served = {(group.key["layout"], group.key["dtype"]): [r.up_to["tokens"] for r in group.rows] for group in groups}
    assert served == {(layout, dtype): [tokens] for layout, tokens in tuned.items() for dtype in ("bf16", "fp16")}


def test_e4m3_activations_inherit_the_rows_of_16_bit_ones_but_lend_them_none():
    space = load_space(operation("fp8_block_gemm"))
    kernel = space.fallbacks[-1]
    rows = [
        Result(
            {"m": 8, "n": n, "k": 256, "dtype": "bf16", "x_dtype": x}, kernel.variant, "triton", kernel.config, 1, 1, 1
        )
        for n, x in ((128, "bf16"), (256, "bf16"), (256, "fp8"), (512, "fp8"))
    ]

    groups = Listing(space, {"h100": Table(FORMAT, space.op.name, Card(*H100), rows)}).catalog.tables[H100]

    donors = {(g.key["n"], g.key["x_dtype"]): g.tuned_key["x_dtype"] for g in groups if g.key["dtype"] == "fp16"}
    assert donors == {
        (128, "fp16"): "bf16", (128, "fp8"): "bf16", (256, "fp16"): "bf16", (256, "fp8"): "fp8", (512, "fp8"): "fp8"
    }  # fmt: skip


def test_a_users_16_bit_variant_is_never_built_for_e4m3_activations(tmp_path):
    launch = {"entry": "multiply", "when": "x_bytes == 2", "grid": [1], "args": ["out"]}
    variant = {"template": "mine.cu.j2", "launches": [launch]}
    (tmp_path / "mine.cu.j2").write_text('extern "C" __global__ void multiply(void* out) {}')
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump({"op": "fp8_block_gemm", "variants": {"mine": variant}}))
    space = load_space(operation("fp8_block_gemm"), [tmp_path / "mine.yaml"])
    own = Result({"m": 8, "n": 128, "k": 256, "dtype": "bf16", "x_dtype": "bf16"}, "mine", "cuda", {}, 1, 1, 1)

    orders = Listing(space, {"h100": Table(FORMAT, space.op.name, Card(*H100), [own])}).orders.values()

    assert [order.form["x_dtype"] for order in orders if order.candidate.variant == "mine"] == ["bf16", "fp16"]
