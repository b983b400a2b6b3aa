"""Small search spaces and tables for tests. Their times are made up, and their kernel is never launched."""

import importlib.metadata
import json
import re
from pathlib import Path

import yaml

from autotune.codegen.builder import Builder
from autotune.ops import operation
from autotune.runtime.selection import Gpu
from autotune.spaces.space import load_space
from autotune.tables.format import slug
from autotune.tables.rows import build_forms, fingerprint

OP = operation("qkv_a_gemm")
B200_TABLE = Path(__file__).parent / "data/mla_context_b200.csv"
H100 = Gpu("NVIDIA H100 80GB HBM3", 90, 132, 232448)
A100 = Gpu("NVIDIA A100-SXM4-80GB", 80, 108, 166912)
L4 = Gpu("NVIDIA L4", 89, 58, 101376)

TEMPLATE = """#include "./value.cuh"
extern "C" __global__ void fill(short* out) { out[threadIdx.x] = kValue * {{ tile }}; }
"""
HEADER = "constexpr short kValue = 3;\n"
LAUNCH = {"entry": "fill", "grid": ["cdiv(n, tile)"], "args": ["out"]}
TINY = {
    "template": "tiny.cu.j2",
    "knobs": {"tile": [8, 16]},
    "constraints": {"whole_tiles": "n % tile == 0"},
    "scratch": {"parts": {"dtype": "fp32", "shape": ["tile", "m", "n"]}},
    "launches": [LAUNCH],
}


def write_space(folder, template=TEMPLATE, header=HEADER, file=None, **changes):
    """A user's file with the variant `tiny`. `changes` replace keys of the variant, and `file` keys of the file."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tiny.cu.j2").write_text(template)
    (folder / "value.cuh").write_text(header)
    space = {"op": OP.name, "variants": {"tiny": TINY | changes}, "fallbacks": [{"variant": "cublas"}], **(file or {})}
    (folder / "space.yaml").write_text(yaml.safe_dump(space, sort_keys=False))
    return folder / "space.yaml"


def shape(m, n=2112, k=7168, dtype="bf16"):
    return {"m": m, "n": n, "k": k, "dtype": dtype}


def row(m, variant="cublas", config=None, *, n=2112, k=7168, dtype="bf16", **changes):
    backend = {"cublas": "vendor", "portable": "triton"}.get(variant, "cuda")
    kernel = {"shape": shape(m, n, k, dtype), "variant": variant, "backend": backend, "config": config or {}}
    return kernel | {"time_us": 10.0, "baseline_us": 12.5, "floor_us": 9.0} | changes


def fresh(rows, space_file=None, gpu=H100):
    """`rows` with the fingerprints that tuning would have stored."""
    space = load_space(OP, [space_file] if space_file else [])
    with Builder() as builder:
        for entry in rows:
            builds = build_forms(
                builder, space, space.candidate(entry["variant"], entry["config"]), entry["shape"], gpu.arch
            )
            kernels = [build.result() for build in builds]
            entry.update(fingerprint=fingerprint(kernels), compiler=kernels[0].compiler)
    return rows


def write_results(folder, rows, card=H100, **changes):
    """Gives `folder`. `changes` replace keys of the file."""
    path = table_path(folder, card)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"format": 1, "op": OP.name, "gpu": card._asdict(), "rows": rows} | changes, indent=1))
    return folder


def table_path(folder, card=H100):
    return folder / slug(card) / f"{OP.name}.json"


def contents(folder):
    """Every file under `folder`, by relative path."""
    files = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def link_server_environment(site):
    """Gives `site`, a folder from which only torch and cuda-bindings can be imported."""
    site.mkdir(exist_ok=True)
    for distribution in importlib.metadata.distributions():
        if re.fullmatch(r"torch|typing.extensions|cuda.(bindings|pathfinder)|nvidia.*", distribution.name):
            for top in {file.parts[0] for file in distribution.files} - {"..", *(p.name for p in site.iterdir())}:
                (site / top).symlink_to(distribution.locate_file(top))
    return site


def assert_refused(outcome, *phrases):
    """Status 2, nothing on stdout, and one error that holds each phrase."""
    assert (outcome.status, outcome.stdout) == (2, ""), outcome
    _, message = outcome.stderr.split("error: ", 1)
    assert "\nerror: " not in message
    for phrase in phrases:
        assert str(phrase) in message
