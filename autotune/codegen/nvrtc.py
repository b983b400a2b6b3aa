"""Compiles CUDA C++ with NVRTC. Needs no GPU, driver or toolkit."""

import ctypes
import functools
import importlib.metadata
import re
from ctypes import byref, c_char_p, c_size_t, c_void_p
from typing import Any

from .recipe import COMPILERS, Compiled, CompileError, Recipe

# No line information, so that a comment does not change the cubin. NVRTC's own cache would drop ptxas's report.
FLAGS = ("-std=c++20", "--ptxas-options=-v", "--no-cache")


@functools.cache
def _library() -> Any:
    """The one whose version a row records. Beside a CUDA 12 build of torch, cuda-bindings would load NVRTC 12."""
    files = importlib.metadata.files(COMPILERS["cuda"].distribution) or []
    _, library = (
        ctypes.CDLL(str(next(file for file in files if file.match(name)).locate()))
        for name in ("libnvrtc-builtins.so.*", "libnvrtc.so.*")  # the second looks for the first by name alone
    )
    library.nvrtcGetErrorString.restype = c_char_p
    return library


def _check(status: int, message: str = "") -> None:
    if status:
        raise CompileError(message or _library().nvrtcGetErrorString(status).decode())


def _strings(*texts: str) -> Any:
    return (c_char_p * len(texts))(*(text.encode() for text in texts))


def _fetch(program: c_void_p, part: str) -> bytes:
    size = c_size_t()
    _check(getattr(_library(), f"nvrtcGet{part}Size")(program, byref(size)))
    buffer = ctypes.create_string_buffer(size.value)
    _check(getattr(_library(), f"nvrtcGet{part}")(program, buffer))
    return buffer.raw


def compile_cuda(recipe: Recipe) -> dict[str, Compiled]:
    nvrtc, program = _library(), c_void_p()
    suffix = "a" if recipe.arch == 90 or (recipe.arch_specific and recipe.arch > 90) else ""
    options = _strings(f"-arch=sm_{recipe.arch}{suffix}", *FLAGS)
    names, texts = _strings(*recipe.headers), _strings(*recipe.headers.values())
    _check(nvrtc.nvrtcCreateProgram(byref(program), recipe.source.encode(), b"kernel.cu", len(names), texts, names))
    try:
        status = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _fetch(program, "ProgramLog").decode(errors="replace")
        _check(status, "\n".join([line for line in log.splitlines() if "error" in line][:3]))
        cubin = _fetch(program, "CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))
    return {entry.name: Compiled(cubin, *resources(log, entry.name)) for entry in recipe.entries}


def resources(log: str, entry: str) -> tuple[int, int]:
    """Registers and spilled bytes, from ptxas's report."""
    found = re.search(rf"properties for {entry}\n.*?(\d+) bytes spill stores.*?Used (\d+) registers", log, re.S)
    if not found:
        raise CompileError(f'the source has no extern "C" __global__ function named {entry}')
    return int(found[2]), int(found[1])
