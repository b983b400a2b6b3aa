"""vLLM with its own attention and with an emitted package's, on single steps and on a trace of requests.

    tilefit emit --out package
    python benchmarks/vllm_serving.py package out [bf16] [fp8] [speculative] [sparse] [whole]

Weights are random. `whole` is DeepSeek-V2-Lite with its experts, and takes 31 GB of disk. The others are one rank of
eight of DeepSeek-V3 or V3.2, whose MLPs are tiny: a real model gains their milliseconds, and not their ratios.

A variant's two engines start side by side and then take turns on the GPU, which must have 80 GB. Their caches' sizes
are then given, so the memory left for one is an estimate from torch's allocator. With --alone, and for `whole`, they
run one after the other, and vLLM sizes each cache itself. The engine's core is in the caller's process, with no HTTP.

OUT gets each engine's log, results.json after every measurement, and report.txt. The status is 1 if any is missing.
vLLM must be on PYTHONPATH, or where `make engines` puts it. Nothing is downloaded.
"""

import argparse
import json
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch

from benchmarks.serving import checkpoints
from benchmarks.serving.children import Child, ChildError, Parent
from benchmarks.serving.comparison import Results, job_name, table
from benchmarks.serving.environment import BACKEND, has_vllm, install
from benchmarks.serving.timing import Timed
from benchmarks.serving.workloads import TRIAL, VARIANTS, Sizes, engine_settings, model_config

ENGINES = "ours", "stock"  # the first to start finds the coldest disk cache


class Run:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options, self.scratch = options, scratch
        self.device, self.sizes = ("cpu", TRIAL) if options.trial else ("cuda", Sizes())
        self.card = "the CPU, so the times mean nothing" if options.trial else torch.cuda.get_device_name()
        self.results: dict[str, dict[str, Results]] = {}
        self.failures: list[str] = []
        install(options.package, scratch / "site")
        self.parent = Parent(scratch / "site", scratch, self.device)

    def save(self) -> None:
        head = {"card": self.card, "layers": self.options.layers, "seed": self.options.seed, "failures": self.failures}
        (draft := self.options.out / "results.part").write_text(json.dumps(head | {"variants": self.results}))
        draft.replace(self.options.out / "results.json")

    def fail(self, what: str, error: object) -> None:
        self.failures.append(what)
        print(f"{what} failed: {error}", file=sys.stderr, flush=True)

    def child(self, variant: str, name: str) -> Child:
        """Neither engine gains from what the other has compiled."""
        caches = (self.options.caches or self.scratch).resolve() / name
        folders = {key: str(caches / key) for key in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "VLLM_CACHE_ROOT")}
        return self.parent.fork(self.options.out / f"{variant}-{name}.log", **folders)

    def start(self, child: Child, variant: str, name: str, model: Path, settings: dict[str, Any]) -> bool:
        deadline = time.monotonic() + self.options.patience
        settings = settings | {"attention_backend": BACKEND if name == "ours" else self.options.stock}
        try:
            child.patience = self.options.patience
            started = child.become(Timed, model, self.device, self.sizes, self.options.seed, settings).started()
            if (started["backends"] == [BACKEND]) != (name == "ours"):
                said = "\n".join(line for line in child.log.splitlines() if "keeps vLLM" in line)
                raise ChildError(f"its backends are {started['backends']}.\n{said}")
            self.results[variant][name]["started"] = started
            child.patience = max(deadline - time.monotonic(), 0)
            child.warm_up()
        except ChildError as error:
            self.fail(f"{variant} {name} start", error)
            child.stop()
            return False
        return True

    def measure(self, variant: str, names: tuple[str, ...], model: Path, settings: dict[str, Any]) -> None:
        sizes, children = self.sizes, {name: self.child(variant, name) for name in names}
        jobs: list[tuple[Any, ...]] = [("answers",), *(("decode", *shape) for shape in sizes.decodes)]
        jobs += [("mixed", *sizes.decodes[-1], sizes.joining), *(("prefill", length) for length in sizes.prefills)]
        jobs += [*(("trace", *shape) for shape in sizes.traces), *[("spare_bytes",)] * (len(names) > 1)]
        try:
            with ThreadPoolExecutor() as pool:
                starts = {
                    name: pool.submit(self.start, children[name], variant, name, model, settings) for name in names
                }
            left = {name: self.options.limit for name, start in starts.items() if start.result()}
            for method, *arguments in jobs:
                self.save()
                for name, child in children.items():
                    if name not in left:
                        continue
                    began, child.patience, job = time.monotonic(), max(left[name], 0), job_name(method, *arguments)
                    try:
                        self.results[variant][name][job] = getattr(child, method)(*arguments)
                        left[name] -= time.monotonic() - began
                    except ChildError as error:
                        self.fail(f"{variant} {name} {job}", error)
                        del left[name]
                        child.stop()
        finally:
            self.save()
            for child in children.values():
                child.stop()

    def wait_for_memory(self) -> None:
        """The driver takes some seconds to free that of an engine that has ended."""
        deadline = time.monotonic() + 30
        if self.device == "cuda":
            torch.cuda.empty_cache()
            while time.monotonic() < deadline and (memory := torch.cuda.mem_get_info())[0] < 0.95 * memory[1]:
                time.sleep(0.2)

    def add_errors(self, variant: str, model: Path) -> None:
        if answered := [results for results in self.results[variant].values() if "answers" in results]:
            reference = checkpoints.Reference(model, self.device)
            for results in answered:
                differences = [reference.differences(*pair) for pair in results["answers"]]
                results["error"] = checkpoints.rms(torch.cat(differences))
                del results["answers"]

    def compare(self, name: str) -> str:
        variant, options = VARIANTS[name], self.options
        config, is_alone = model_config(variant, options.layers, options.trial), options.alone or variant.is_whole
        model = checkpoints.write(self.scratch / name, config, self.device, seed=options.seed)
        settings = engine_settings(variant, config, self.sizes, shares_card=not is_alone)
        if options.trial:
            settings |= {"cudagraph_capture_sizes": [4], "kernel_config": {"enable_jit_warmup": False}}
            settings |= {"gpu_memory_utilization": 0.02, "max_num_seqs": 4}
        results = self.results[name] = {engine: {} for engine in ENGINES}
        for names in [(engine,) for engine in ENGINES] if is_alone else [ENGINES]:
            self.wait_for_memory()
            self.measure(name, names, model, settings)
        self.wait_for_memory()
        try:
            self.add_errors(name, model)
        except torch.OutOfMemoryError as error:
            self.fail(f"{name} reference", error)
        self.save()
        shutil.rmtree(model)
        title = f"== {variant.title}, {config['num_hidden_layers']} layers, on {self.card}"
        return f"{title}\n{table(name, self.sizes, results['stock'], results['ours'])}\n"


def options_of(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("package", type=Path, help="a folder that `tilefit emit` wrote")
    parser.add_argument("out", type=Path)
    parser.add_argument("variants", nargs="*", default=["bf16"], help=f"of {', '.join(VARIANTS)}; by default the first")
    parser.add_argument("--layers", type=int, default=61, help="the targets are for 61")
    parser.add_argument("--stock", metavar="BACKEND", help="the rival, by default the one that vLLM picks")
    parser.add_argument("--alone", action="store_true", help="one engine at a time, for vLLM's own size of the cache")
    parser.add_argument("--patience", type=float, default=300, help="seconds for an engine to start and warm up")
    parser.add_argument("--limit", type=float, default=120, help="seconds for all of an engine's measurements")
    parser.add_argument("--caches", type=Path, help="keeps what the engines compile, for the next run")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--trial", action="store_true", help="tiny sizes on the CPU, to try this script with no GPU")
    options = parser.parse_intermixed_args(arguments)
    if unknown := [name for name in options.variants if name not in VARIANTS]:
        parser.error(f"{unknown[0]} is no variant. Choose from {', '.join(VARIANTS)}.")
    if not (options.package / "pyproject.toml").exists():
        parser.error(f"{options.package} is not a package. Write one with `tilefit emit --out {options.package}`.")
    if not has_vllm():
        parser.error("vLLM is not installed. Run `make engines`, or put it on PYTHONPATH.")
    if not (options.trial or torch.cuda.is_available()):
        parser.error("torch finds no CUDA GPU. --trial runs without one.")
    return options


def main(arguments: list[str] | None = None) -> int:
    options = options_of(arguments)
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, (options.out / "report.txt").open("w") as report:
        run = Run(options, Path(scratch))
        try:
            for name in dict.fromkeys(options.variants):
                text = run.compare(name)
                for file in report, sys.stdout:
                    print(text, file=file, flush=True)
        finally:
            run.parent.stop()
    return int(bool(run.failures))


if __name__ == "__main__":
    sys.exit(main())
