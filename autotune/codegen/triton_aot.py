"""Compiles Triton ahead of time. Needs no GPU. It changes Triton's settings, so it runs in a compile process."""

import contextlib
import io
import os
import runpy
import tempfile
from pathlib import Path
from typing import Any

from ..files import writing
from .nvrtc import resources
from .recipe import Compiled, CompileError, Entry, Recipe

# e4m3 comes as bytes, because Triton has no such type before sm_89.
_POINTERS = {"bf16": "*bf16", "fp16": "*fp16", "fp32": "*fp32", "fp8": "*u8", "int8": "*i8", "int32": "*i32"}
ROOM_BYTES = 8 << 20  # more than the files of a compilation that Triton deletes as it fails


def compile_triton(recipe: Recipe) -> dict[str, Compiled]:
    with writing(Path(tempfile.gettempdir())), tempfile.TemporaryDirectory() as folder:
        os.environ.update(TRITON_DISABLE_LINE_INFO="1", TRITON_DUMP_PTXAS_LOG="1", TRITON_CACHE_DIR=folder)
        source = Path(folder, "kernel.py")
        source.write_text(recipe.source, encoding="utf-8")
        try:
            functions = runpy.run_path(str(source))
            return {entry.name: _compile(functions[entry.name], entry, recipe.arch) for entry in recipe.entries}
        except Exception as error:  # the source is Python, and can raise anything
            # A failure is held against a kernel for good, so a full disk must not pass for one.
            Path(folder, "room").write_bytes(bytes(ROOM_BYTES))
            raise CompileError(f"{type(error).__name__}: {str(error).strip()[-400:]}") from None


def _compile(function: Any, entry: Entry, arch: int) -> Compiled:
    import triton
    from triton.backends.compiler import GPUTarget

    types = {i: _POINTERS[dtype] for i, dtype in entry.pointers.items()} | dict.fromkeys(entry.floats, "fp32")
    signature = {
        parameter.name: types.get(i) or parameter.annotation_type or "i32"
        for i, parameter in enumerate(function.params)
    }
    attributes = {(i,): [["tt.divisibility", divisor]] for i, divisor in entry.divisors.items()}
    options = {"num_warps": entry.warps, "num_stages": entry.stages, "maxnreg": entry.registers or None}
    with contextlib.redirect_stdout(io.StringIO()) as log:
        kernel = triton.compile(
            triton.compiler.ASTSource(function, signature, attrs=attributes),
            target=GPUTarget("cuda", arch, 32),
            options={**options, "enable_fp_fusion": True},
        )
    facts = kernel.metadata
    if facts.global_scratch_size:
        raise ValueError("the kernel needs Triton's global scratch; declare scratch in the search space instead")
    return Compiled(
        kernel.asm["cubin"],
        *resources(log.getvalue(), entry.name),
        threads=32 * facts.num_warps,
        shared=facts.shared,
        # Triton takes tensor memory before the kernel waits for the one before it, which may yet need that memory.
        chainable=not facts.tmem_size,
    )
