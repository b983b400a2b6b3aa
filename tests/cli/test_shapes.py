"""Which operations and shapes the flags and a workload select."""

import json
import time

import pytest
import typer
from typer.core import TyperOption

from autotune.cli import app
from autotune.ops import Use, operation
from tests.samples import assert_refused

DENSE = {"layer_step", "mla_decode", "mla_gen_pre", "mla_gen_post", "mla_prefill", "qkv_a_gemm"}
BMM = """framework,version,device,op_name,kernel_source,bmm_dtype,num_tokens,num_heads,latency
SGLang,0.5.8,NVIDIA A100-SXM4-80GB,mla_gen_pre,default,float16,1,128,0.01228799968957901
SGLang,0.5.8,NVIDIA A100-SXM4-80GB,mla_gen_post,default,float16,48,8,0.00727040022611618
"""
ATTENTION = "op_name,mla_dtype,kv_cache_dtype,num_heads,batch_size,isl,step\n"


@pytest.mark.parametrize(
    ("arguments", "ops"),
    [
        ("--shape n=3072,k=1536", {"qkv_a_gemm"}),
        ("--shape heads=16,tokens=4", {"mla_gen_pre", "mla_gen_post"}),
        ("--shape heads=16", {"mla_decode", "mla_gen_pre", "mla_gen_post"}),
        ("--shape batch=4 --shape m=1,n=8,k=8", {"mla_decode", "qkv_a_gemm"}),
        ("mla_gen_pre --shape k=192,n=512", {"mla_gen_pre"}),
        ("--shape k=2048,kv_dtype=bf16", {"sparse_mla"}),
        ("--shape heads=24,kv_heads=2", {"sparse_gqa"}),
        ("--shape heads=24,kv_dtype=int8", {"sparse_gqa"}),
        ("--shape heads=24,kv_dtype=torch.int8", {"sparse_gqa"}),
        ("--shape heads=24 --kv-dtype INT8", {"sparse_gqa"}),
        ("--model deepseek-v3", {*DENSE, "fp8_block_gemm"}),
        ("--model deepseek-v3 --weights bfloat16", DENSE),
        ("--model glm-4.7-flash", DENSE),
        ("--model glm-4.7-flash --weights FP8", {*DENSE, "fp8_block_gemm"}),
        ("--shape n=3072,k=1536,x_dtype=E4M3", {"fp8_block_gemm"}),
    ],
)
def test_a_shape_goes_to_the_operations_that_its_names_fit(listed, arguments, ops):
    assert {entry["op"] for entry in listed(*arguments.split())} == ops


@pytest.mark.parametrize("source", ["--model deepseek-v3 --tp 8", "--shape heads=16"])
def test_flags_fit_a_deployment(listed, source):
    flags = "--dtype half --kv-dtype fp8_e4m3 --page-size 16 --q-len 3 --max-len 1000"

    shapes = listed("mla_decode", *source.split(), *flags.split())

    assert {(s["heads"], s["page_size"], s["dtype"], s["kv_dtype"]) for s in shapes} == {(16, 16, "fp16", "fp8")}
    assert {s["kv_len"] for s in shapes if s["q_len"] == 3} == {512, 1024, 131072}


@pytest.mark.parametrize(
    "source",
    [
        "mla_prefill fp8_block_gemm --model deepseek-v3",
        "mla_prefill --shape heads=16",
        "mla_prefill --shape heads=16,batch=2,q_len=512",
        "fp8_block_gemm --shape n=2112,k=7168",
    ],
)
def test_the_flags_of_decode_leave_prefill_and_the_projections_alone(listed, source):
    assert listed(*source.split(), "--q-len=3", "--kv-dtype=fp8", "--page-size=16") == listed(*source.split())


def test_only_a_model_with_an_indexer_gets_the_sparse_operations(cli):
    def heads(*arguments):
        rows = cli("tune", *arguments, "--dry-run", "--json").json()
        return {(row["op"], row["shape"].get("heads")) for row in rows if operation(row["op"]).use is Use.SPARSE}

    logits = {("indexer_logits", 32), ("paged_indexer_logits", 32)}
    assert heads("--model", "glm-5", "--tp", 8) == {*logits, ("topk_indices", None), ("sparse_mla", 8)}
    assert not heads("--model", "deepseek-v3") and not heads("--shape", "heads=16")
    assert heads("mla_gen_pre", "sparse_mla", "--shape", "heads=16") == {("sparse_mla", 16)}
    assert "has no index_topk" in cli("tune", "sparse_mla", "--model", "deepseek-v3", "--dry-run").stderr


@pytest.mark.parametrize(
    ("flags", "heads", "cache"), [("", (24, 2), "bf16"), ("--tp 4 --kv-dtype int8", (6, 1), "int8")]
)
def test_qwen_gets_sparse_gqa_on_the_cache_that_is_asked_for(listed, flags, heads, cache):
    shapes = listed("sparse_gqa", "--model", "qwen4-exp", *flags.split())

    assert {(s["heads"], s["kv_heads"], s["head_dim"], s["k"], s["kv_dtype"]) for s in shapes} == {
        (*heads, 256, 2051, cache)
    }
    assert len(shapes) == 19 and (shapes[-1]["q_len"], shapes[-1]["batch"]) == (8192, 1)


def test_a_narrowed_grid_of_sparse_gqa_keeps_its_tops(listed, table):
    shapes = listed("sparse_gqa", "--model", "qwen4-exp", "--max-batch", 4, "--max-len", 100, "--q-len", 3)
    sizes = [
        (1, 1),
        (1, 4),
        (1, 256),
        *((q_len, batch) for q_len in (3, 8) for batch in (1, 8, 64)),
        (128, 1),
        (128, 64),
        (8192, 1),
    ]
    assert [(s["q_len"], s["batch"]) for s in shapes] == sizes

    shapes = listed(table("op,heads,kv_heads,batch,kv_dtype\nsparse_gqa,32,8,64,int8"))
    assert [(s["q_len"], s["batch"]) for s in shapes] == [(1, 64), (128, 64)]


@pytest.mark.parametrize("model", ["qwen4-exp", "deepseek-v3.2"])
def test_the_other_kinds_operations_are_left_out_with_no_note(cli, model):
    outcome = cli("tune", "--model", model, "--dry-run")
    assert outcome.stderr == "" and ("sparse_gqa" in outcome.stdout) != ("mla_decode" in outcome.stdout)


def test_a_dense_config_may_null_its_indexer(cli, tmp_path):
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "q_lora_rank": 8}
    (tmp_path / "config.json").write_text(json.dumps(sizes | {"index_head_dim": None, "index_topk": 0}))

    rows = cli("tune", "--model", tmp_path, "--dry-run", "--json").json()

    assert {row["op"] for row in rows} == DENSE


def test_a_whole_shape_goes_to_the_sparse_operation_that_it_completes(cli):
    assert cli("show", "--shape", "tokens=8,kv_len=32768").stdout.startswith("topk_indices at")


def test_every_query_token_of_a_batch_goes_through_the_projection(listed):
    shapes = listed("qkv_a_gemm", "--model", "deepseek-v3", "--max-batch", 8, "--q-len", 4)
    assert [shape["m"] for shape in shapes][-2:] == [32, 16384]


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("--model deepseek-v3 --kv-dtype fp16", "Add --dtype fp16"),
        ("--model deepseek-v3 --kv-dtype int4", "unknown cache dtype 'int4'"),
        ("--model deepseek-v3 --kv-dtype int8", "an MLA model, which has no int8 cache. Give --kv-dtype fp8"),
        ("--model qwen4-exp --kv-dtype fp8", "a Qwen model, which has no fp8 cache. Give --kv-dtype int8"),
        ("--shape n=8,k=8 --weights int4", "unknown weight dtype 'int4'"),
        ("qkv_a_gemm --model qwen4-exp", "nothing to tune for that model"),
        ("--shape heads=16,dtype=bf16,kv_dtype=fp16", "no kernels for dtype=bf16,kv_dtype=fp16"),
        ("--shape heads=16,batch=1,kvlen=8", "Did you mean kv_len?"),
        ("--shape heads=24,kv_heads=5", "kv_heads does not divide heads"),
        ("sparse_gqa --shape head_dim=96", "head_dim cannot be 96"),
        ("--shape heads=24,kv_heads=2,kv_len=8192", "sparse_gqa has no size named 'kv_len'"),
        ("qsa_scores --shape head_dim=512", "no kernels for that head_dim. Give up to 256"),
        ("append_mla --model deepseek-v3", "append_mla: there is nothing to tune"),
    ],
)
def test_a_bad_choice_is_refused(cli, arguments, phrase):
    assert_refused(cli("tune", "--dry-run", *arguments.split()), phrase)


@pytest.mark.parametrize("command", ["tune", "show", "bench"])
def test_a_shape_of_qsa_select_is_not_taken_for_one_of_its_top_k(cli, command):
    outcome = cli(command, "qsa_select", "--shape", "tokens=8,kv_len=32768")
    assert_refused(outcome, "Name qsa_scores or topk_indices instead")


def test_a_table_of_aiconfigurators_gives_its_shapes(listed, table):
    shapes = [(s["op"], s["heads"], s["tokens"], s["k"], s["n"], s["dtype"]) for s in listed(table(BMM))]

    assert shapes[::2] == [("mla_gen_post", 8, 48, 512, 128, "bf16"), ("mla_gen_pre", 128, 1, 128, 512, "bf16")]
    assert {entry["op"] for entry in listed("mla_gen_pre", table(BMM))} == {"mla_gen_pre"}


def test_what_tilefit_lacks_is_counted_and_left_out(cli, table):
    rows = "mla_generation,bfloat16,fp8,16,4,1,1023\nmla_generation,fp8,fp8,16,4,1,7\n" + "moe,,,16,1,8,0\n" * 2

    outcome = cli("tune", "--dry-run", table(ATTENTION + rows))

    assert "heads=16,q_len=1,batch=4,kv_len=1024,page_size=64,dtype=bf16,kv_dtype=fp8" in outcome.stdout
    assert "no kernels for 1 rows of mla_generation in fp8, 2 rows of moe" in outcome.stderr


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("op,m,n,k,heads,batch,kv_len\nqkv_a_gemm,8,2112,7168,,,\nmla_decode,,,,16,4,1024\n", "utf-8"),
        (
            "Shapes\r\n\r\nOp;M;N;K;Heads;Batch;KV len\r\nqkv_a_gemm;8,0;2.112;7 168\r\n;;\r\nMLA_decode;;;;16;4;1024",
            "utf-16",
        ),
        (
            'op, m, n, k, heads, batch, kv_len\n# ours\nqkv_a_gemm, 8.0, "2,112", 7.168E+03\nmla_decode,,,,16,4,1024',
            "utf-8-sig",
        ),
    ],
)
def test_our_table_is_read_as_people_save_it(listed, table, text, encoding):
    assert listed(table(text, encoding)) == listed("--shape=m=8,n=2112,k=7168", "--shape=heads=16,batch=4,kv_len=1024")


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("", "no column named op or op_name"),
        ("op,m,n,k\n", "no row below its header"),
        ("op,m,m,k\nqkv_a_gemm,1,2,3", "shapes.csv:1: the column m appears twice"),
        ("op,m,n,k\n\nqkv_gemm,1,2,3", "shapes.csv:3: tilefit tunes no operation 'qkv_gemm'. Did you mean qkv_a_gemm?"),
        ("op,m,n,k\nqkv_a_gemm,,2,3", "shapes.csv:2: the shape lacks m"),
        ("op,m,n,k\nqkv_a_gemm,1.000,2,3", "shapes.csv:2: m is '1.000'"),
        ("op,m,n,k\nqkv_a_gemm,1.31E+05,2,3", "shapes.csv:2: m is '1.31e+05'"),
        ("op,m,n,k\nqkv_a_gemm,1,2,112,7168", "shapes.csv:2: the row has more cells"),
        ("op,m,n,k,dtype\nqkv_a_gemm,1,2,3,int4", "shapes.csv:2: unknown dtype 'int4'"),
        ('op,m,n,k,note\nqkv_a_gemm,1,64,64,"long chat\nqkv_a_gemm,8,128,64,b', "shapes.csv:2: a quote opens here"),
        ('op,m,n,k,note\nqkv_a_gemm,1,64,64,"chat\nqkv_a_gemm,8,128,64,b"\n', "shapes.csv:2: a quote opens here"),
        ('op,m,n,k,note\nqkv_a_gemm,1,64,64,"chat\nqkv_a_gemm,8.0,128.0,64.0,5" b', "shapes.csv:2: a quote opens here"),
        ('op,model,note\nlayer,deepseek-v3,"chat\nLayer,kimi-k2,5"', "shapes.csv:2: a quote opens here"),
        ('note,op,m,n,k\n"chat,qkv_a_gemm,1,64,64\n5",qkv_a_gemm,8,64,64', "shapes.csv:2: a quote opens here"),
        ('op,m,n,k,"note\nqkv_a_gemm,1,64,64', "shapes.csv:1: a quote opens here"),
        pytest.param('op,m,n,k\n"' + "qkv_a_gemm,1,2,3\n" * 9000, "shapes.csv:2: not valid CSV", id="a long quote"),
        (BMM.replace(",48,", ",many,"), "shapes.csv:3: num_tokens is 'many'"),
        (ATTENTION + "mla_context,nvfp4,fp8,128,1,1,0", "no kernels for 1 rows of mla_context in nvfp4"),
    ],
)
@pytest.mark.parametrize("command", ["tune", "bench"])
def test_a_bad_table_is_refused(cli, table, command, text, phrase):
    assert_refused(cli(command, table(text)), phrase)


@pytest.mark.parametrize(
    ("source", "flags"),
    [
        ("mla_decode --model deepseek-v3", ["--tp=8", "--tp=1"]),
        ("mla_decode --model deepseek-v3", ["--q-len=3", "--q-len=5"]),
        ("mla_decode --shape heads=16", ["--page-size=16", "--page-size=32"]),
        ("mla_decode --shape heads=16", ["--kv-dtype=bf16", "--kv-dtype=fp8"]),
        ("--shape n=8,k=8", ["--dtype=bf16", "--dtype=fp16"]),
        ("layer_step --model kimi-k2", ["--weights=bf16", "--weights=fp8"]),
    ],
)
def test_a_flag_of_a_deployment_that_is_given_twice_brings_both(listed, source, flags):
    first, second, both = ({*map(str, listed(*source.split(), *given))} for given in (flags[:1], flags[1:], flags))
    assert first != both != second and both <= first | second
    assert len(both) == len(first | second) or "--tp=8" in flags or "--q-len=3" in flags  # which share some rows


def test_two_workloads_and_two_shapes_to_show_are_both_taken(cli, listed, tmp_path):
    for m in (1, 2):
        (tmp_path / f"{m}.csv").write_text(f"op,m,n,k\nqkv_a_gemm,{m},64,64")
    shown = cli("show", "--gpu=h200", "--shape=m=1,n=8,k=8", "--shape=m=2,n=8,k=8", "--json").json()

    assert [s["m"] for s in listed(*(f"--workload={tmp_path}/{m}.csv" for m in (1, 2)))] == [1, 2, 16384]
    assert [answer["shape"]["m"] for answer in shown] == [1, 2]


def test_no_flag_of_any_command_keeps_only_its_last_value(cli):
    commands = typer.main.get_command(app).commands
    flags = [
        (name, one) for name, command in commands.items() for one in command.params if isinstance(one, TyperOption)
    ]
    single = [(name, flag.opts[0]) for name, flag in flags if not (flag.multiple or flag.is_flag)]

    assert ("tune", "--trials") in single
    for name, flag in single:
        assert_refused(cli(name, flag, "1", f"{flag}=2"), f"{flag} is given 2 times")


@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        ("ticket,op,m,n,k\n#12,qkv_a_gemm,1,64,64\nnone,qkv_a_gemm,2,64,64", [1, 2]),
        ("ticket,op,m,n,k,note\n# ours, mostly\n#12,qkv_a_gemm,1,64,64", [1]),
        ("#,op,m,n,k\n1,qkv_a_gemm,1,64,64", [1]),
        ("# op,m,n,k\nqkv_a_gemm,1,64,64\n# qkv_a_gemm,2,64,64", [1]),
        ("# one, op, a row\nm,op,n,k\n#2,qkv_a_gemm,64,64\n1,qkv_a_gemm,64,64", [1]),
        ('op,note,m,n,k\nqkv_a_gemm,"batches:\n1, 8, 32, 64",1,64,64\nqkv_a_gemm,5" disk,2,64,64', [1, 2]),
        ('op,m,n,k,note\nqkv_a_gemm,1,64,64,"tried\nbatches, 1, 2, 4, 8"', [1]),
        ('"op";"m";"n";"k";"a, b"\n"qkv_a_gemm";"1";"64";"64";"x,""y"', [1]),
    ],
)
def test_a_hash_or_a_quote_loses_no_row(listed, table, text, sizes):
    assert [shape["m"] for shape in listed(table(text))] == [*sizes, 16384]


@pytest.mark.parametrize("delimiter", ",;")
def test_a_header_of_very_many_columns_gets_a_quick_and_short_answer(cli, table, delimiter):
    notes = [f"note{i}" for i in range(100_000)]
    lines = ["op", "m", "n", "k", *notes], ["qkv_a_gemm", "1", "64", "64", *notes]
    flag, start = table("\n".join(map(delimiter.join, lines))), time.process_time()

    outcome = cli("tune", "--dry-run", flag)

    assert time.process_time() - start < 10
    assert "m=1,n=64,k=64" in outcome.stdout and len(outcome.stderr) < 1000
