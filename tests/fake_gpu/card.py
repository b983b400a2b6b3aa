"""Sets up a tiny search space, a private cache and a scripted GPU for one test. Everything but the GPU is real."""

import contextlib
import copy
import functools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import yaml

from autotune.files import write_atomically
from autotune.measure import worker
from autotune.ops import operation
from autotune.tables.store import Results
from tests.fake_gpu.rig import FOLDER, GPU
from tests.fake_gpu.worker import REAL_WORKER, on_rig

ROOT = Path(__file__).parents[2]
OP = operation("qkv_a_gemm")
KEY = {"n": 64, "k": 128, "dtype": "bf16"}
TOP = 16384
TEMPLATE = """#include "value.cuh"
{% if id == 99 %}
this is not C++
{% endif %}
extern "C" __global__ void multiply(int* out) { *out = kValue + {{ id }}; }
"""


class Card:
    def __init__(self, tmp_path, monkeypatch, cli):
        self._tmp, self._patch, self._cli = tmp_path, monkeypatch, cli
        self._spaces = 0
        self._move_into(tmp_path)
        monkeypatch.setenv("TILEFIT_CACHE", str(self.cache))
        monkeypatch.setenv(FOLDER, str(tmp_path))
        self.use_rig("rig")
        self.script({})
        self.write_space()

    def _move_into(self, folder):
        self.results, self.cache = folder / "results", folder / "cache"
        self.table = self.results / "fake-card" / "qkv_a_gemm.json"
        kernels = self._tmp.parent / "fake-gpu-kernels"  # tests share cubins, but no trials
        kernels.mkdir(exist_ok=True)
        self.cache.mkdir(parents=True)
        (self.cache / "kernels").symlink_to(kernels)

    def use_rig(self, name, limit_s=30):
        self._patch.setattr(worker, "Worker", functools.partial(on_rig, name, limit_s=limit_s))

    def script_bench(self):
        """Sends what `bench` asks of the GPU process to the script too."""
        real = REAL_WORKER._call

        def call(self, kernels, module, *arguments, **options):
            module = "tests.fake_gpu.rig" if module.startswith("autotune.bench.") else module
            return real(self, kernels, module, *arguments, **options)

        self._patch.setattr(REAL_WORKER, "_call", call)

    def use_real_rig(self):
        self._patch.setattr(worker, "Worker", REAL_WORKER)

    def script(self, kernels, **facts):
        """Kernels go by their id or name. "cublas" takes 20 us unless it is listed. `rig` explains the entries."""
        named = {key if isinstance(key, str) else f"toy.id{key}": entry for key, entry in kernels.items()}
        write_atomically(self._tmp / "script.json", json.dumps({"kernels": {"cublas": {"us": 20.0}} | named, **facts}))

    def write_space(self, ids=(1, 2, 3), *, vendor=True, template=TEMPLATE, value=0, op=OP.name, **keys):
        """Each goes in a new folder, because one process reads a folder's templates only once."""
        self._spaces += 1
        self.space = self._tmp / f"space{self._spaces}" / "space.yaml"
        self.space.parent.mkdir()
        launch = {"entry": "multiply", "grid": [1], "args": ["out"]}
        variants = {"toy": {"template": "toy.cu.j2", "knobs": {"id": list(ids)}, "launches": [launch], **keys}}
        variants |= {"cublas": {"vendor": True}} if vendor else {}
        fallbacks = [{"variant": "cublas"} if op == OP.name else {"variant": "toy", "config": {"id": ids[0]}}]
        file = {"op": op, "only": True, "variants": variants, "fallbacks": fallbacks}
        self.space.write_text(yaml.safe_dump(file))
        self.space.with_name("toy.cu.j2").write_text(template)
        self.space.with_name("value.cuh").write_text(f"constexpr int kValue = {value};\n")

    def arguments(self, command, *more, sizes=()):
        shapes = [f"--shape=m={m},n={KEY['n']},k={KEY['k']}" for m in sizes]
        return [command, f"--space={self.space}", f"--results={self.results}", *shapes, *map(str, more)]

    def run(self, command, *more, sizes=()):
        """Runs `tilefit` in this process. The log then holds only what this run asked of the GPU."""
        self.clear_log()
        return self._cli(*self.arguments(command, *more, sizes=sizes))

    def tune(self, *more, sizes=(TOP,)):
        """The top row is always tuned, whatever `sizes` are."""
        outcome = self.run("tune", *more, sizes=sizes)
        assert outcome.status == 0, outcome.stderr
        return outcome

    @contextlib.contextmanager
    def tune_apart(self, *more, sizes=(TOP,), launcher=(), **environment):
        """In a process of its own, which is killed at the end."""
        command = [*launcher, sys.executable, "-m", "tests.fake_gpu.tilefit"]
        pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
        command += self.arguments("tune", *more, sizes=sizes)
        environment = os.environ | {"TILEFIT_CACHE": str(self.cache)} | environment
        with subprocess.Popen(command, cwd=ROOT, env=environment, **pipes) as process:
            try:
                yield process
            finally:
                process.kill()

    def other_host(self, name):
        """It has the same script and log, and its own trials and results."""
        host = copy.copy(self)
        host._move_into(self._tmp / name)
        return host

    def table_of_a_lone_worker(self, sizes):
        alone = self.other_host("alone")
        with alone.tune_apart(sizes=sizes) as process:
            assert process.wait() == 0
        return alone.table.read_text()

    def rows(self, name=GPU.name):
        return Results(self.results).table(OP, GPU._replace(name=name)).rows

    def winners(self, name=GPU.name):
        """Each row's m, with its kernel's id or "cublas"."""
        return {row.shape["m"]: row.config.get("id", row.variant) for row in self.rows(name)}

    def clear_log(self):
        (self._tmp / "log").write_text("")

    def log(self, event):
        lines = (self._tmp / "log").read_text().splitlines(keepends=True)
        entries = (json.loads(line) for line in lines if line.endswith("\n"))
        return [entry for entry in entries if entry["event"] == event]

    def trials(self):
        """The m and the id of each trial of a generated kernel, sorted, with repeats."""
        entries = (entry for entry in self.log("trial") if entry["kernel"] != "cublas")
        return sorted((entry["m"], int(entry["kernel"].removeprefix("toy.id"))) for entry in entries)

    def tried(self):
        """The ids of the generated kernels that got a trial, sorted, with repeats."""
        names = (entry["kernel"] for entry in self.log("trial"))
        return sorted(int(name.removeprefix("toy.id")) for name in names if name != "cublas")


def wait_until(condition, limit_s=60):
    deadline = time.monotonic() + limit_s
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def children(parent):
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            if int(stat.read_text().rpartition(")")[2].split()[1]) == parent:
                found.append(int(stat.parent.name))
        except (FileNotFoundError, ProcessLookupError):
            continue
    return found
