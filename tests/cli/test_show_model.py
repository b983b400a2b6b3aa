"""`show --model`, on made-up tables."""

import json
import re
import shlex

import pytest
import yaml

from autotune.ops import operation
from autotune.ops.layer_step import asks_for_switch
from autotune.spaces.space import load_space
from autotune.tables.format import slug
from autotune.workloads.models import presets
from tests.samples import A100, H100, assert_refused, row, write_results, write_space

H200 = H100._replace(name="NVIDIA H200")
V3 = "--model=deepseek-v3 --tp=8"


def made_up(op, shape, card):
    if op == "layer_step":
        return row(1, *(("switch", {"absorb_up_to": 64}) if asks_for_switch(shape) else ("unfused",)), shape=shape)
    space = load_space(operation(op))
    winner = space.first_fitting(space.fallbacks_for(shape, card.arch), shape, card)
    return row(1, winner.variant, winner.config, shape=shape, edges_measured=True)


@pytest.fixture
def results(tmp_path, shipped):
    (tmp_path / "my rows").mkdir()
    return tmp_path / "my rows"


@pytest.fixture
def tune(cli, results):
    """Adds a row for each shape that `tune` plans."""

    def run(arguments, card=H100):
        planned = cli("tune", *shlex.split(arguments), "--dry-run", "--json").json()
        for op in {job["op"] for job in planned}:
            path = results / slug(card) / f"{op}.json"
            path.parent.mkdir(exist_ok=True)
            rows = json.loads(path.read_text())["rows"] if path.exists() else []
            rows += [made_up(op, job["shape"], card) for job in planned if job["op"] == op]
            rows = list({operation(op).order(one["shape"]): one for one in rows}.values())
            path.write_text(json.dumps({"format": 1, "op": op, "gpu": card._asdict(), "rows": rows}))

    return run


@pytest.fixture
def show(cli, results):
    return lambda arguments: cli("show", *shlex.split(arguments), "--results", results)


@pytest.mark.parametrize(
    "deployment",
    [
        "--model=deepseek-v3 --tp=4 --kv-dtype=fp8 --q-len=3",
        "--model=glm-5 --tp=8 --weights=fp8 --page-size=1 --dtype=fp16",
        "--model=qwen4-exp --tp=1 --tp=2 --kv-dtype=int8",
    ],
)
def test_the_printed_command_tunes_the_rest_and_no_operation_that_is_tuned(tune, show, cli, deployment):
    tune(f"mla_prefill topk_indices {deployment}")
    [before] = show(f"{deployment} --json").json()
    command = before["tune"].removeprefix("tilefit tune ")

    assert show(deployment).stdout.endswith(f"  {before['tune']}\n")
    assert "mla_prefill" not in command and "topk_indices" not in command

    tune(command)
    [after] = show(f"{deployment} --json").json()
    planned = cli("tune", *deployment.split(), "--dry-run", "--json").json()

    assert after["tune"] is None and {key["status"] for key in after["keys"]} == {"tuned"}
    assert sum(key["tuned"] for key in after["keys"]) == len(planned)
    assert show(deployment).stdout.endswith("There is nothing left to tune.\n")


def test_the_command_survives_a_shell(tune, show, results, tmp_path):
    config, space = tmp_path / "it's; $HOME.json", write_space(tmp_path / "my space")
    config.write_text(json.dumps(yaml.safe_load(presets()["deepseek-v2-lite"].read_text())))
    tune(f"mla_decode {V3}")

    [card] = show(shlex.join(["qkv_a_gemm", f"--model={config}", f"--space={space}", "--json"])).json()

    flags = ["--model", str(config), "--space", str(space), "--results", str(results)]
    assert shlex.split(card["tune"]) == ["tilefit", "tune", "qkv_a_gemm", *flags, "--missing"]


@pytest.mark.parametrize(
    ("op", "tuned", "asked", "lenders", "text"),
    [
        ("qkv_a_gemm", V3, f"{V3} --dtype=fp16", [{"dtype": "bf16"}], "dtype=bf16"),
        ("mla_decode", V3, f"{V3} --page-size=16", [{"page_size": 64}], "page_size=64"),
        ("topk_indices", "--model=glm-5", "--model=qwen4-exp", [{"k": 2048}], "k=2048"),
        ("mla_gen_pre", V3, "--model=deepseek-v3", [{"heads": 16}], "heads=16"),
        ("mla_gen_pre", f"{V3} --quick", V3, [{}], "other sizes"),
    ],
)
def test_a_borrowed_key_says_from_what(tune, show, op, tuned, asked, lenders, text):
    tune(f"{op} {tuned}")

    [card] = show(f"{op} {asked} --json").json()

    assert [(key["status"], key["lenders"]) for key in card["keys"]] == [("borrowed", lenders)]
    assert f"  from {text}\n" in show(f"{op} {asked}").stdout


@pytest.mark.parametrize("op", ["mla_decode", "layer_step"])
def test_only_a_card_with_the_same_chip_borrows(tune, show, op):
    tune(f"{op} {V3}")
    tune(f"mla_gen_pre {V3}", H200)
    tune(f"mla_gen_pre {V3}", A100)

    cards = show(f"{op} {V3} --json").json()

    assert [(card["gpu"], key["status"], key["lenders"]) for card in cards for key in card["keys"]] == [
        ("a100-sxm4-80gb", "fallback", []),
        ("h100-sxm", "tuned", []),
        ("h200", "borrowed", [{"gpu": "h100-sxm"}]),
    ]
    assert show(f"{op} {V3} --gpu=h200 --json").json() == cards[2:]


def test_a_switch_is_no_row_for_a_step_of_several_tokens(tune, show):
    tune(f"layer_step {V3}")
    [one], [three] = (show(f"layer_step {V3} --q-len={n} --json").json()[0]["keys"] for n in (1, 3))

    assert (three["status"], three["lenders"], three["tuned"]) == ("fallback", [], one["shapes"])


def test_rows_whose_edges_were_not_measured_are_left_to_tune(tune, show, results):
    tune(f"qkv_a_gemm {V3}")
    [table] = results.glob("*/*.json")
    table.write_text(table.read_text().replace('"edges_measured": true', '"edges_measured": false', 2))

    text = show(f"qkv_a_gemm {V3}").stdout

    assert "edges not measured for 2" in text and "tilefit tune qkv_a_gemm" in text


def test_other_heads_that_give_the_same_row_are_no_lender(tune, show):
    tune("mla_decode --shape=heads=8,q_len=2,batch=1,kv_len=1024")

    [card] = show(f"mla_decode {V3} --page-size=16 --json").json()

    assert {"page_size": 64} in card["keys"][0]["lenders"]


def test_an_edge_is_no_searched_row(show, results):
    write_results(results, [row(8), row(16, edge=True), row(16384)])

    [key] = show(f"qkv_a_gemm {V3} --json").json()[0]["keys"]

    assert (key["status"], key["tuned"]) == ("borrowed", 2)


@pytest.mark.parametrize(("variant", "reason"), [("tiny", "needs `many_tokens`"), ("deleted", "kernel is gone")])
def test_a_row_that_cannot_serve_is_a_fallback_for_emit_too(show, cli, results, tmp_path, variant, reason):
    space = write_space(tmp_path, constraints={"many_tokens": "m > 8"})
    write_results(results, [row(16384, variant, {"tile": 8})])

    line = show(f"qkv_a_gemm {V3} --space={space}").stdout.splitlines()[2]
    emitted = cli("emit", "qkv_a_gemm", *V3.split(), "--space", space, "--results", results, "--out", tmp_path / "out")

    assert line.split()[2] == "fallback" and reason in line
    assert "--missing" not in show(f"qkv_a_gemm {V3} --space={space}").stdout
    assert reason in next(text for text in emitted.stderr.splitlines() if "no row of qkv_a_gemm serves" in text)


def test_16_bit_projections_that_cublas_serves_are_no_gap(tune, show):
    tune(f"qkv_a_gemm {V3}")

    [card] = show(f"{V3} --weights=bf16 --json").json()

    gemms = [(key["op"], key["key"]["n"], key["status"]) for key in card["keys"] if key["op"].endswith("gemm")]
    assert gemms == [("qkv_a_gemm", 2112, "tuned")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--tp=8", "--tp fits a model to a deployment. Add one"),
        ("--shape=m=8,n=8,k=8 --weights=fp8", "--weights fits a model"),
        (f"{V3} --shape=m=8,n=8,k=8", "Give only one"),
        ("--model=deepseek-v3 --tp=3", "does not divide the 128 heads"),
        (f"{V3} --kv-dtype=int8", "has no int8 cache"),
        (f"sparse_mla {V3}", "has no index_topk. Name no operation"),
        (f"{V3} --gpu=h100", "there are no tables for the GPU 'h100'"),
        (V3, "there is no table, and so no card. Run `tilefit tune`"),
    ],
)
def test_bad_input_is_refused(show, arguments, message):
    assert_refused(show(arguments), message)


@pytest.mark.parametrize(
    ("op", "model", "call"),
    [
        ("mla_decode", V3, "heads=16,batch=1"),
        ("paged_indexer_logits", "--model=glm-5", "heads=32,batch=1"),
        ("layer_step", V3, "q_len=1,batch=1,n=2112,k=7168,heads=16,nope=128,value=128,weights=fp8"),
        ("qsa_scores", "--model=qwen4-exp", "batch=1"),
    ],
)
def test_a_row_that_was_timed_on_mixed_lengths_is_for_any_length(tune, show, op, model, call):
    tune(f"{op} {model}")
    explain = f"{op} --shape={call},kv_len=163840"

    table, (head, *why) = show(op).stdout, show(explain).stdout.splitlines()

    assert "kv_len=any length" in table and "kv_len=131072" not in table
    assert re.search(r"kv_len=\d{4,5}\b", table)
    assert "kv_len=163840" in head and "kv_len=163840" in why[0]
    assert "kv_len=any length" in why[0] and "kv_len=any length" in why[-1]
    assert "any length" not in show(f"{op} --json").stdout + show(f"{explain} --json").stdout


def test_a_top_row_that_was_timed_full_keeps_its_length(tune, show):
    tune("qsa_scores --shape=batch=1,kv_len=131072")

    assert "q_len=1,batch=1,kv_len=131072," in show("qsa_scores").stdout
    assert "any length" not in show("qsa_scores --shape=batch=1,kv_len=163840").stdout
