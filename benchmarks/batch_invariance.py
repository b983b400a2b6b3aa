"""What `batch_invariant=True` costs DeepSeek-V3 at tensor-parallel size 8. Needs a GPU.

    python benchmarks/batch_invariance.py [--results DIR] [--space FILE.yaml]... [OP...]

Times are serial medians on cold inputs, with both calls interleaved. To try other kernels, give a --space file that
holds an `op` and its own `invariant` list. The OP `layer` is a decode step of MLALayer, on the built-in kernels.
"""

import argparse
import functools
import statistics
from pathlib import Path
from types import ModuleType

from layer_peers import MODEL, SIZES

import autotune
from autotune.cli.output import print_columns, say
from autotune.codegen.builder import Builder
from autotune.emit.cached import cached_package, import_package
from autotune.emit.package import visible_archs
from autotune.measure import timer
from autotune.measure.layer_on_gpu import Stage, as_emitted
from autotune.ops import operation
from autotune.ops.problem import problem
from autotune.runtime.launcher import describe_gpu
from autotune.runtime.signature import Shape, describe
from autotune.spaces.space import load_space
from autotune.tables.catalog import Listing
from autotune.tables.narrowing import narrowed
from autotune.tables.store import Results
from autotune.workloads.layer import LAYER, LayerCall
from autotune.workloads.models import deploy

QKV_A, O_PROJ, HEADS = {"n": 2112, "k": 7168}, {"n": 7168, "k": 2048}, {"heads": 16}
PROJECTIONS = [{"m": 1, **QKV_A}, {"m": 32, **QKV_A}, {"m": 1024, **QKV_A}, {"m": 8, **O_PROJ}]
DECODES = [(1, 8192), (1, 32768), (8, 8192), (32, 8192), (256, 1024), (32, 131072)]  # the last has mixed lengths
SHAPES: dict[str, list[Shape]] = {
    "qkv_a_gemm": [*PROJECTIONS],
    "fp8_block_gemm": [*PROJECTIONS],
    "mla_gen_pre": [{**HEADS, "tokens": tokens} for tokens in (1, 128)],
    "mla_gen_post": [{**HEADS, "tokens": tokens} for tokens in (1, 128)],
    "mla_decode": [{**HEADS, "batch": batch, "kv_len": kv_len} for batch, kv_len in DECODES],
    LAYER: [{"batch": batch, "kv_len": kv_len} for batch, kv_len in SIZES],
}
LEAST_CALLS, TURNS = 24, 15


def package(name: str, results: Results, spaces: list[Path]) -> ModuleType:
    op, model = operation(name), [deploy("deepseek-v3", 8)]
    tables = {slug: narrowed(op, table, model) for slug, table in results.tables(op).items()}
    with Builder() as builder:
        return import_package(cached_package([Listing(load_space(op, spaces), tables, visible_archs())], builder, say))


def times(kernels: ModuleType, name: str, given: Shape) -> list[float]:
    """Microseconds without the flag, and with it."""
    case = problem(name)
    sets = timer.rotation(case, operation(name).checked_shape(given, name))
    functions = (functools.partial(getattr(kernels, name), batch_invariant=flag) for flag in (False, True))
    replays = [timer.Replay(case.as_served(function), sets, -(-LEAST_CALLS // len(sets))) for function in functions]
    return [statistics.median(samples) for samples in timer.interleave(replays, TURNS)]


def layer_times(kernels: ModuleType, given: Shape) -> list[float]:
    """As `times`. Each side is first compared with a float32 answer."""
    stage = Stage(LayerCall("deepseek-v3", MODEL, int(given["batch"]), 1, int(given["kv_len"])), kernels.MLALayer)
    sides = [functools.partial(as_emitted, batch_invariant=flag) for flag in (False, True)]
    for side in sides:
        stage.error(side)
    return [timing.time_us for timing in stage.timings(sides)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ops", nargs="*", metavar="OP", help=f"of {', '.join(SHAPES)}; by default all")
    parser.add_argument("--results", metavar="DIR")
    parser.add_argument("--space", metavar="FILE.yaml", type=Path, action="append", default=[])
    options = parser.parse_args()
    names = options.ops or list(SHAPES)
    if unknown := set(names) - SHAPES.keys():
        parser.error(f"{unknown.pop()} has no batch_invariant. Choose from: {', '.join(SHAPES)}.")
    results, lines = Results.to_read(options.results), []
    for name in names:
        kernels = autotune.load(options.results) if name == LAYER else package(name, results, options.space)
        for given in SHAPES[name]:
            tuned, invariant = layer_times(kernels, given) if name == LAYER else times(kernels, name, given)
            lines.append([name, describe(given), tuned, invariant, invariant / tuned])
    print_columns(["op", "shape", "tuned us", "invariant us", "ratio"], lines)
    print(describe_gpu(0).name)


if __name__ == "__main__":
    main()
