"""Runs a CUDA kernel on the CPU, through its real launch plan. cuda.h says which kernels it can take."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

from tests.interpreter import HostCard
from tests.samples import H100

HERE = Path(__file__).parent
COMPILE = ["g++", "-std=c++20", "-O1", "-w", "-shared", "-fPIC", "-U_FORTIFY_SOURCE", "-fno-strict-aliasing"]
TRAP_MISALIGNED = ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
ALL_PTX = ("common/copy.cuh", "common/cluster.cuh", "topk_indices/access.cuh")
LAUNCHER = """
extern "C" bool launch_{0}(const int64_t* arguments, int blocks, int cluster, int threads, int shared) {{
  return emulator::launch({0}, arguments, blocks, cluster, threads, shared);
}}
"""


@functools.cache
def library_of(source, headers):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        stand_ins = {header: (HERE / Path(header).name).read_text() for header in ALL_PTX}
        for header, text in (dict(headers) | stand_ins).items():
            (folder / header).parent.mkdir(exist_ok=True)
            (folder / header).write_text(text.replace("extern __shared__", "extern"))
        files = ["-include", HERE / "cuda.h", "-I", folder, "-x", "c++", "-", "-o", folder / "kernel.so"]
        command = [*COMPILE, *TRAP_MISALIGNED, *files]
        subprocess.run(command, input=source, text=True, check=True)
        return ctypes.CDLL(folder / "kernel.so")


class Emulator(HostCard):
    gpu = H100
    words_loaded = 0  # by load_word and reload_vector, in the last launch

    def launch(self, cubin, grid, threads, shared, cluster=1, **_):
        recipe = self.recipes[cubin.parent]
        source = recipe.source + "".join(LAUNCHER.format(entry.name) for entry in recipe.entries)
        library = library_of(source, tuple(recipe.headers.items()))
        launch, loaded = library[f"launch_{cubin.stem}"], ctypes.c_int64.in_dll(library, "words_loaded")
        launch.restype = ctypes.c_bool

        def run(sizes, *arguments):
            kept_the_rules = launch((ctypes.c_int64 * len(arguments))(*arguments), *sizes)
            assert kept_the_rules, "Threads missed a barrier, hung, or wrote outside the shared memory in use."
            self.words_loaded, loaded.value = loaded.value, 0

        return self.launcher(run, (*grid, cluster, threads, shared))
