import pytest

from autotune.errors import UserError
from autotune.spaces.space import load_space
from autotune.tables.catalog import Listing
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


def test_a_row_of_an_unknown_variant_asks_for_its_space(tmp_path):
    with pytest.raises(UserError, match=r"h100-sxm/qkv_a_gemm.json, m=8,.*no variant 'theirs'.*--space"):
        listing(tmp_path, [row(8, "theirs")])


def test_two_tables_for_one_card_are_refused(tmp_path):
    table = Results(write_results(tmp_path, [row(8)])).table(OP, H100)
    with pytest.raises(UserError, match="Choose with --gpu"):
        Listing(load_space(OP), {"h100-sxm": table, "h100-old": table})
