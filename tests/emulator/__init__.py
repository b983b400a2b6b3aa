"""Runs a CUDA kernel on the CPU, through its real launch plan. cuda.h says which kernels it can take."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

from tests.interpreter import HostCard

HERE = Path(__file__).parent
COMPILE = ["g++", "-std=c++20", "-O1", "-w", "-shared", "-fPIC", "-U_FORTIFY_SOURCE", "-fno-strict-aliasing"]
LAUNCHER = """
extern "C" bool launch_{0}(const int64_t* arguments, int blocks, int threads, int shared) {{
  return emulator::launch({0}, arguments, blocks, threads, shared);
}}
"""


@functools.cache
def library_of(source, headers):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for header, text in {**dict(headers), "common/copy.cuh": (HERE / "copy.cuh").read_text()}.items():
            (folder / header).parent.mkdir(exist_ok=True)
            (folder / header).write_text(text.replace("extern __shared__", "extern"))
        command = [*COMPILE, "-include", HERE / "cuda.h", "-I", folder, "-x", "c++", "-", "-o", folder / "kernel.so"]
        subprocess.run(command, input=source, text=True, check=True)
        return ctypes.CDLL(folder / "kernel.so")


class Emulator(HostCard):
    words_loaded = 0  # by load_word, in the last launch

    def launch(self, cubin, grid, threads, shared, **_):
        recipe = self.recipes[cubin.parent]
        source = recipe.source + "".join(LAUNCHER.format(entry.name) for entry in recipe.entries)
        library = library_of(source, tuple(recipe.headers.items()))
        launch, loaded = library[f"launch_{cubin.stem}"], ctypes.c_int64.in_dll(library, "words_loaded")
        launch.restype = ctypes.c_bool

        def run(grid, *arguments):
            kept_the_rules = launch((ctypes.c_int64 * len(arguments))(*arguments), *grid, threads, shared)
            assert kept_the_rules, "Some threads missed a barrier, or wrote past their shared memory."
            self.words_loaded, loaded.value = loaded.value, 0

        return self.launcher(run, grid)
