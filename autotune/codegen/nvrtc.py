"""Compiles CUDA C++ with NVRTC. Needs no GPU, driver or toolkit."""

import re
from typing import Any

from cuda.bindings import nvrtc

from .recipe import Compiled, CompileError, Recipe

# No line information, so that a comment does not change the cubin. NVRTC's own cache would drop ptxas's report.
FLAGS = ("-std=c++20", "--ptxas-options=-v", "--no-cache")


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status:
        raise CompileError(status.name)
    return values[0] if values else None


def _fetch(program: Any, size: Any, contents: Any) -> bytes:
    buffer = bytearray(_checked(size(program)))
    _checked(contents(program, buffer))
    return bytes(buffer)


def compile_cuda(recipe: Recipe) -> dict[str, Compiled]:
    target = "sm_90a" if recipe.arch == 90 else f"sm_{recipe.arch}"
    options = [option.encode() for option in (f"-arch={target}", *FLAGS)]
    names, texts = ([text.encode() for text in column] for column in (recipe.headers, recipe.headers.values()))
    program = _checked(nvrtc.nvrtcCreateProgram(recipe.source.encode(), b"kernel.cu", len(names), texts, names))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode(errors="replace")
        if status:
            raise CompileError("\n".join([line for line in log.splitlines() if "error" in line][:3]) or status.name)
        cubin = _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return {entry.name: Compiled(cubin, *resources(log, entry.name)) for entry in recipe.entries}


def resources(log: str, entry: str) -> tuple[int, int]:
    """Registers and spilled bytes, from ptxas's report."""
    found = re.search(rf"properties for {entry}\n.*?(\d+) bytes spill stores.*?Used (\d+) registers", log, re.S)
    if not found:
        raise CompileError(f'the source has no extern "C" __global__ function named {entry}')
    return int(found[2]), int(found[1])
