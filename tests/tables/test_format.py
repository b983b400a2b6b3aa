import json

import pytest

from autotune.errors import UserError
from autotune.tables.format import dump_table, read_table, slug
from tests.samples import H100, OP, row, table_path, write_results


def test_rewriting_sorts_rows_one_a_line_and_keeps_unknown_keys(tmp_path):
    path = table_path(write_results(tmp_path, [row(128), row(16, note="kept")], site="lab"))
    table = read_table(path, OP)
    path.write_text(dump_table(table))
    lines = [json.loads(line.rstrip(",")) for line in path.read_text().splitlines() if '"shape"' in line]
    assert [(line["shape"]["m"], line.get("note")) for line in lines] == [(16, "kept"), (128, None)]
    assert read_table(path, OP) == table
    assert table.extra == {"site": "lab"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": 2}, "reads format 1, not 2"),
        ({"op": "mla_decode"}, "not the file's name"),
        ({"gpu": H100._replace(sms=0)._asdict()}, "positive sizes"),
        ({"rows": [row(8), row(8)]}, r"rows\[1\]: m=8,.* has a row already"),
        ({"rows": [row(0)]}, r"rows\[0\].shape: m is 0"),
        ({"rows": [row(8, dtype="fp8")]}, "dtype cannot be 'fp8'"),
        ({"rows": [row(8, shape={"m": 8})]}, "lacks n and k"),
        ({"rows": [row(8, time_us=0)]}, "times must be positive"),
        ({"rows": [row(8, backend="hip")]}, "unknown backend 'hip'"),
        ({"rows": [row(8, "tiny", {"tile": "8); f("})]}, "config.tile: expected a whole number"),
    ],
)
def test_a_faulty_table_is_refused(tmp_path, changes, message):
    with pytest.raises(UserError, match=f"qkv_a_gemm.json: .*{message}"):
        read_table(table_path(write_results(tmp_path, **{"rows": [], **changes})), OP)


@pytest.mark.parametrize(
    ("name", "folder"), [(H100.name, "h100-sxm"), ("NVIDIA H200", "h200"), ("../H100 PCIe", "h100-pcie")]
)
def test_a_cards_folder(name, folder):
    assert slug(H100._replace(name=name)) == folder


def test_a_second_list_of_rows_does_not_silently_replace_the_first(tmp_path):
    path = table_path(write_results(tmp_path, [row(8)], more=[row(16)]))
    path.write_text(path.read_text().replace('"more"', '"rows"'))
    with pytest.raises(UserError, match="the key 'rows' appears twice"):
        read_table(path, OP)
