"""The files of `bench --export`, and what aiconfigurator makes of them. The times are made up."""

import csv
import sys

import pytest

from autotune.bench.export import VERSION, Export, system_name
from autotune.cli.shapes import Settings
from autotune.cli.work import asked_work
from autotune.errors import UserError
from autotune.ops import operation
from tests.samples import A100, B200_TABLE, H100, L4


def timed(op, us, kernel="ring", **sizes):
    if op == "layer":
        usual = {"model": "deepseek-v3", "page_size": 64, "weights": "fp8", "dtype": "bf16", "kv_dtype": "bf16"}
        return {"op": op, "shape": usual | sizes, "kernel": "MLALayer", "time_us": us}
    return {"op": op, "shape": operation(op).checked_shape(sizes, "a test"), "kernel": kernel, "time_us": us}


ROWS = [
    timed("layer", 1234.5, heads=16, batch=2, q_len=1024, kv_len=1024),
    timed("layer", 654.25, heads=16, batch=32, q_len=1, kv_len=4096, weights="bf16", kv_dtype="fp8"),
    timed("mla_prefill", 345.5, heads=16, batch=2, q_len=1024),
    timed("mla_decode", 98.75, heads=16, batch=32, kv_len=4096),
    timed("mla_gen_pre", 7.5, heads=16, tokens=32),
    timed("mla_gen_post", 8.5, heads=16, tokens=32),
    timed("qkv_a_gemm", 21.5, m=16, n=2112, k=7168),
    timed("fp8_block_gemm", 11.5, m=16, n=2112, k=7168),
]


def export(root, rows, gpu=H100):
    said = []
    return Export(root, "vllm", gpu).write(rows, said.append) | {"said": "\n".join(said)}


def path_of(root, name, family="mla"):
    return root / "data/h100_sxm" / family / "vllm" / VERSION / name


def lines(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def no_pyarrow(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)


def test_their_own_loader_answers_a_query_with_our_figure(tmp_path):
    pytest.importorskip("aiconfigurator_core")
    from aiconfigurator_core.sdk import common, engine, operations, perf_database

    export(
        tmp_path,
        [row | {"shape": {**row["shape"], "page_size": 16}} if "page_size" in row["shape"] else row for row in ROWS],
    )
    database = perf_database.get_database("h100_sxm", "vllm", VERSION, systems_paths=str(tmp_path), shared_layer=False)
    handle = engine.EngineHandle.for_database(database, systems_path=str(tmp_path))

    def us(op, is_context, batch_size, s, x=None):
        ask = {"is_context": is_context, "batch_size": batch_size, "s": s, "x": x}
        [(_, milliseconds, _, source)] = handle.evaluate_ops_json(engine.build_ops_json([op]), **ask)
        assert source == "silicon"
        return 1e3 * milliseconds

    cache, attention, gemm = common.KVCacheQuantMode, common.FMHAQuantMode.bfloat16, common.GEMMQuantMode
    answers = [
        us(operations.MLAModule("op", 1, True, 16, cache.bfloat16, attention, gemm.fp8_block), True, 2, 1024),
        us(operations.MLAModule("op", 1, False, 16, cache.fp8, attention, gemm.bfloat16), False, 32, 4096),
        us(operations.ContextMLA("op", 1, 16, cache.bfloat16, attention), True, 2, 1024),
        us(operations.GenerationMLA("op", 1, 16, cache.bfloat16), False, 32, 4096),
        *(us(operations.MLABmm("op", 1, 16, gemm.bfloat16, if_pre=pre), False, 32, 1) for pre in (True, False)),
        *(us(operations.GEMM("op", 1, 2112, 7168, mode), True, 1, 1, 16) for mode in (gemm.bfloat16, gemm.fp8_block)),
    ]
    assert answers == pytest.approx([row["time_us"] for row in ROWS])


def test_the_layer_has_their_columns_and_milliseconds(tmp_path):
    export(tmp_path, ROWS)

    header, row = path_of(tmp_path, "mla_context_module_perf.csv").read_text().splitlines()

    assert header == B200_TABLE.read_text().splitlines()[0]
    assert row == (
        f"tilefit,{VERSION},NVIDIA H100 80GB HBM3,mla_context_module,MLALayer,deepseek-ai/DeepSeek-V3,"
        "DeepseekV3ForCausalLM,bfloat16,bfloat16,fp8_block,16,2,1024,1,0,1.2345"
    )


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_an_export_read_as_a_workload_gives_the_shapes_that_were_timed(tmp_path, suffix):
    if suffix == "parquet":
        pytest.importorskip("pyarrow")
    export(tmp_path, ROWS)

    works = [asked_work(None, None, None, None, [path], [Settings()])[0] for path in tmp_path.rglob(f"*.{suffix}")]

    found = [(op, shape) for work in works for op, shapes in work.shapes.items() for shape in shapes]
    found += [("layer", call.shape) for work in works for call in work.layers]
    assert len(found) == len(ROWS) and all((row["op"], row["shape"]) in found for row in ROWS)


def test_a_later_export_adds_rows_and_replaces_its_own(tmp_path):
    export(tmp_path, [timed("qkv_a_gemm", us, m=m, n=8, k=8) for m, us in ((16, 1), (2, 2))])
    export(tmp_path, [timed("qkv_a_gemm", us, m=m, n=8, k=8) for m, us in ((16, 3), (4, 4))])

    rows = lines(path_of(tmp_path, "gemm_perf.csv", "gemm"))

    assert [(row["m"], row["latency"]) for row in rows] == [("2", "0.002"), ("4", "0.004"), ("16", "0.003")]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (timed("topk_indices", 1, tokens=1, kv_len=4096), "no table"),
        (timed("qkv_a_gemm", 1, m=1, n=8, k=8, dtype="fp16"), "no fp16"),
        (timed("fp8_block_gemm", 1, m=1, n=8, k=8, x_dtype="fp8"), "include quantising"),
        (timed("mla_gen_pre", 1, heads=20, tokens=1, k=192), "DeepSeek's widths"),
        (timed("mla_decode", 1, heads=16, batch=1, kv_len=131072), "lengths are mixed"),
        (timed("mla_decode", 1, heads=16, batch=1, kv_len=64, q_len=2), "one new token"),
        (timed("mla_prefill", 1, heads=16, batch=2, q_len=64, tokens=100), "equal length"),
        (timed("layer", 1, heads=16, batch=1, q_len=8, kv_len=64), "no cached tokens"),
        (timed("layer", 1, heads=20, batch=1, q_len=1, kv_len=64, model="glm-4.7-flash"), "for DeepSeek-V3"),
        (timed("layer", 1, heads=16, batch=1, q_len=1, kv_len=64, model="deepseek-v3.2"), "for DeepSeek-V3"),
    ],
)
def test_what_their_labels_would_misdescribe_is_left_out_and_listed(tmp_path, row, reason):
    result = export(tmp_path, [row])

    assert reason in result["left_out"][0]["reason"] and reason in result["said"]
    assert not list(tmp_path.iterdir())


def test_text_is_no_formula_in_csv_and_stays_so(tmp_path, no_pyarrow):
    export(tmp_path, [timed("qkv_a_gemm", 1, kernel='=1+1,"x"', m=1, n=8, k=8)])
    export(tmp_path, [timed("qkv_a_gemm", 1, kernel="@a", m=2, n=8, k=8)])

    rows = lines(path_of(tmp_path, "gemm_perf.csv", "gemm"))

    assert [row["kernel_source"] for row in rows] == ['\'=1+1,"x"', "'@a"]


def test_without_pyarrow_there_is_csv_and_a_warning(tmp_path, no_pyarrow):
    result = export(tmp_path, ROWS[:1])

    assert result["files"] == [str(path_of(tmp_path, "mla_context_module_perf.csv"))]
    assert "pyarrow is not installed" in result["said"]
    path_of(tmp_path, "mla_context_module_perf.parquet").touch()
    with pytest.raises(UserError, match=r"cannot add to .* without pyarrow"):
        Export(tmp_path, "vllm", H100)


def test_a_damaged_export_is_refused_before_any_timing_and_kept(tmp_path, no_pyarrow):
    export(tmp_path, ROWS[:1])
    path = path_of(tmp_path, "mla_context_module_perf.csv")
    path.write_text(damaged := path.read_text().replace("1.2345", "slow"))

    with pytest.raises(UserError, match=r"perf\.csv:2: latency is 'slow'"):
        Export(tmp_path, "vllm", H100)
    assert path.read_text() == damaged


def test_cards_have_their_names_of_systems():
    cards = H100, A100, L4, H100._replace(name="NVIDIA H200"), H100._replace(name="NVIDIA H100 PCIe")
    assert list(map(system_name, cards)) == ["h100_sxm", "a100_sxm", "l4", "h200_sxm", "h100_pcie"]


def test_a_slice_of_a_card_is_a_system_of_its_own():
    names = "NVIDIA H200 MIG 3g.71gb", "NVIDIA A100-SXM4-80GB MIG 1g.10gb"
    assert [system_name(H100._replace(name=name)) for name in names] == [
        "h200_mig_3g_71gb",
        "a100_sxm4_80gb_mig_1g_10gb",
    ]


@pytest.mark.parametrize("sizes", [(64, 16), (16, 64), (16, 32)])
def test_a_time_never_replaces_that_of_another_page_size(tmp_path, sizes):
    first, second = (timed("mla_decode", size, heads=16, batch=1, kv_len=64, page_size=size) for size in sizes)
    refused = pytest.raises(UserError, match=f"page sizes {min(sizes)} and {max(sizes)} apart")

    with refused:
        Export(tmp_path, "vllm", H100).require_room((row["op"], row["shape"]) for row in (first, second))
    export(tmp_path, [first | {"time_us": 1}])
    export(tmp_path, [first])
    with refused:
        export(tmp_path, [second])

    assert [float(row["latency"]) for row in lines(path_of(tmp_path, "generation_mla_perf.csv"))] == [sizes[0] / 1e3]


def test_two_cards_with_one_system_name_do_not_share_a_table(tmp_path):
    export(tmp_path, ROWS[-1:], A100)
    with pytest.raises(UserError, match="has the times of NVIDIA A100-SXM4-80GB"):
        export(tmp_path, ROWS[-1:], A100._replace(name="NVIDIA A100-SXM4-40GB"))
