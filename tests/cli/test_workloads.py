"""What aiconfigurator's rows, and our own rows of the layer, are taken to mean."""

import itertools
import sys
from pathlib import Path

import pytest

from autotune.cli.shapes import Settings
from autotune.cli.work import asked_work
from tests.samples import B200_TABLE, assert_refused

CONTEXT = B200_TABLE.read_text()
SIZES = "num_heads,batch_size,isl,tp_size,step\n"
MODULE = "op_name,model,mla_dtype,kv_cache_dtype,gemm_type," + SIZES
ATTENTION = "op_name,mla_dtype,kv_cache_dtype," + SIZES
GENERATION = MODULE + "mla_generation_module,deepseek-ai/DeepSeek-R1,bfloat16,fp8,bfloat16,8,32,1,1,4095\n"
WORKLOADS = Path(__file__).parents[2] / "benchmarks/workloads"


def work_of(path, **flags):
    return asked_work(None, None, None, None, [Path(str(path).removeprefix("--workload="))], [Settings(**flags)])[0]


def layers(path, **flags):
    names = "heads", "batch", "q_len", "kv_len", "weights", "kv_dtype"
    return [tuple(call.shape[name] for name in names) for call in work_of(path, **flags).layers]


def without(column, text):
    rows = [line.split(",") for line in text.splitlines()]
    place = rows[0].index(column)
    return "\n".join(",".join(row[:place] + row[place + 1 :]) for row in rows)


def test_a_row_of_the_b200_table_is_the_layer_with_fp8_weights_and_bf16_attention():
    assert layers(B200_TABLE) == [
        (128, 1, 1, 1, "fp8", "bf16"),
        (64, 4, 32, 32, "fp8", "bf16"),
        (16, 1, 1024, 1024, "fp8", "bf16"),
        (16, 8, 16384, 16384, "fp8", "bf16"),
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (GENERATION, (8, 32, 1, 4096, "bf16", "fp8")),
        (
            MODULE + "mla_context_module,nvidia/DeepSeek-V3.1-NVFP4,bfloat16,bfloat16,fp8_block,16,2,512,8,0",
            (16, 2, 512, 512, "fp8", "bf16"),
        ),
        (ATTENTION + "mla_generation,fp8_block,fp8,64,4,2048,1,0", (64, 4, 1, 2048, "fp8", "bf16")),
    ],
)
def test_their_other_tables_of_the_layer(table, text, expected):
    assert layers(table(text)) == [expected]


def test_their_tables_of_single_operations(table):
    prefill = work_of(table(ATTENTION + "mla_context,bfloat16,fp8,16,2,512,1,0"), q_len=3, kv_dtype="fp8")
    products = work_of(table("op_name,gemm_dtype,m,n,k\ngemm,fp8_block,4,256,512\ngemm,bfloat16,8,256,512"))

    [shape] = prefill.shapes["mla_prefill"]
    assert (shape["q_len"], shape["kv_len"], shape["tokens"], shape["kv_dtype"]) == (512, 512, 1024, "bf16")
    assert [shape["m"] for op in ("fp8_block_gemm", "qkv_a_gemm") for shape in products.shapes[op]] == [4, 8]


def test_flags_fill_in_only_what_a_row_of_the_layer_leaves_out(table):
    text = "op,model,batch,q_len,kv_len,weights\nlayer,kimi-k2,2,,64,\nlayer,kimi-k2,,16,,FP8"

    found = layers(table(text), q_len=4, weights="bf16", kv_dtype="fp8")

    assert found == [(64, 2, 4, 64, "bf16", "fp8"), (64, 1, 16, 16, "fp8", "fp8")]


def test_tune_takes_the_layer_apart(listed):
    shapes = listed("--workload", B200_TABLE)

    assert {s["op"] for s in shapes} == {"fp8_block_gemm", "mla_prefill", "mla_decode", "mla_gen_pre", "mla_gen_post"}
    assert {s["kv_dtype"] for s in shapes if "kv_dtype" in s} == {"bf16"}
    assert listed("mla_prefill", "--workload", B200_TABLE) == [s for s in shapes if s["op"] == "mla_prefill"]


def test_a_long_table_of_attention_is_tuned_as_ranges(listed, table):
    sizes = itertools.product(range(1, 33), range(100, 1000, 100))
    rows = "".join(f"mla_generation,bfloat16,bfloat16,16,{batch},1,1,{step}\n" for batch, step in sizes)

    shapes = listed(table(ATTENTION + rows))

    assert [(s["batch"], s["kv_len"]) for s in shapes] == [
        *itertools.product((1, 8, 32), (1024, 131072)),
        (256, 131072),
    ]


def test_the_shipped_workloads_hold_the_shapes_of_the_targets():
    prefills = [(16, 1, 1024, 1024), (16, 1, 4096, 4096), (128, 1, 4096, 4096)]
    products = {(s["m"], s["x_dtype"]) for s in work_of(WORKLOADS / "fp8_gemm.csv").shapes["fp8_block_gemm"]}

    assert layers(WORKLOADS / "layer.csv") == [(*sizes, w, "bf16") for w in ("bf16", "fp8") for sizes in prefills]
    assert products >= {*itertools.product((1, 16, 64), ("bf16", "fp8")), (128, "fp8"), (16384, "fp8")}


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        (without("isl", CONTEXT), "shapes.csv:1: the column isl is missing"),
        (without("gemm_type", GENERATION), "shapes.csv:1: the column gemm_type is missing"),
        (CONTEXT.replace(",4,32,", ",four,32,"), "shapes.csv:3: batch_size is 'four'"),
        (CONTEXT.replace("mla_context", "**mla_context**", 1), "shapes.csv:2: op_name is '**mla_context**'"),
        (CONTEXT.replace(",4,32,", ",4,0,"), "shapes.csv:3: isl is 0"),
        (CONTEXT.replace(",4,32,1,0", ",4,32,x,0"), "shapes.csv:3: tp_size is 'x'"),
        (CONTEXT.replace(",4,32,1,0", ",4,32,1,-1"), "shapes.csv:3: step is '-1'"),
        (CONTEXT.replace("fp8_block,64", ",64"), "shapes.csv:3: gemm_type is empty"),
        (CONTEXT.replace(",fp8,", ",f8,", 1), "shapes.csv:2: kv_cache_dtype is 'f8', which is no dtype"),
        (GENERATION.replace("DeepSeek-R1", "DeepSeek-V3.2"), "no kernels for 1 rows of mla_generation_module of"),
        ("op,batch\nlayer,1", "shapes.csv:2: the layer lacks its model"),
        ("op,model\nlayer,qwen4-exp", "shapes.csv:2: the layer is for MLA models"),
        ("op,model,m\nlayer,kimi-k2,1", "shapes.csv:2: the layer has no size named 'm'"),
        ("op,model,weights\nlayer,kimi-k2,4", "shapes.csv:2: unknown weight dtype '4'"),
        ("op,model,q_len,kv_len\nlayer,kimi-k2,8,4", "shapes.csv:2: kv_len is 4"),
    ],
    ids=lambda value: value[-30:],
)
@pytest.mark.parametrize("command", ["tune", "bench"])
def test_a_bad_table_is_refused_with_its_line_and_column(cli, table, command, text, phrase):
    assert_refused(cli(command, table(text)), phrase)


@pytest.fixture
def parquet(tmp_path):
    """Writes a CSV text as parquet, with the types that pyarrow infers."""
    reader, writer = pytest.importorskip("pyarrow.csv"), pytest.importorskip("pyarrow.parquet")

    def write(text):
        (tmp_path / "source.csv").write_text(text)
        writer.write_table(reader.read_csv(tmp_path / "source.csv"), tmp_path / "table.parquet")
        return tmp_path / "table.parquet"

    return write


def test_parquet_gives_what_csv_does(parquet):
    assert layers(parquet(CONTEXT)) == layers(B200_TABLE)
    assert layers(parquet(CONTEXT.replace(",4,32,", ",4.0,32,"))) == layers(B200_TABLE)


def test_bad_parquet_is_refused(cli, parquet):
    assert_refused(cli("tune", "--workload", parquet(CONTEXT.replace(",4,32,", ",,32,"))), "row 2: batch_size is empty")
    assert_refused(cli("tune", "--workload", path := parquet(without("isl", CONTEXT))), "the column isl is missing")
    path.write_bytes(path.read_bytes()[:-20])
    assert_refused(cli("tune", "--workload", path), f"cannot read {path} as parquet")


def test_parquet_without_pyarrow_names_the_fix(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    assert_refused(cli("tune", "--workload=table.parquet"), "pip install pyarrow")
