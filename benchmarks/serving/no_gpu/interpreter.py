"""Makes Triton's interpreter fit for vLLM's kernels: rounding as a GPU does, captured by graphs, and quicker."""

import dataclasses
from typing import Any

import numpy as np
import torch

from .graphs import kernel

FLOATS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn}


def converted(values: np.ndarray, source: Any, target: Any, rounding: Any) -> np.ndarray:
    """To the nearest even, where the interpreter truncates or drops the carry."""
    raw = torch.from_numpy(np.array(values).reshape(-1).view(np.uint8)).view(FLOATS[source.name]).float()
    raw = raw.clamp(-448, 448) if target.name == "fp8e4nv" else raw
    bits = raw.to(FLOATS[target.name]).view(torch.uint8).numpy()
    return bits.view(f"uint{target.primitive_bitwidth}").reshape(values.shape)


def adapt() -> None:
    from triton.runtime import interpreter

    patch, run, scopes = interpreter._patch_lang, interpreter.InterpretedFunction.run, {}
    find, dtypes, builder = interpreter._get_np_dtype, {}, interpreter.interpreter_builder

    class Lasting:
        def restore(self) -> None:
            """Nothing is compiled in this process, so the language may stay patched."""

    def patch_once(function: Any) -> Lasting:
        if (module := function.__globals__["__name__"]) not in scopes:
            scopes[module] = patch(function)
        return Lasting()

    def numpy_dtype(dtype: Any) -> Any:
        if (name := dtype.scalar.name) not in dtypes:
            dtypes[name] = find(dtype)
        return dtypes[name]

    interpreter._patch_lang, interpreter._get_np_dtype = patch_once, numpy_dtype
    interpreter._convert_float = converted
    interpreter.InterpretedFunction.run = kernel(run)
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
