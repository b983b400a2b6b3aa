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


def remembering(interpreter: Any) -> dict[str, Any]:
    """Stand-ins for two of its functions. It would patch the language at each call, and list dtypes for each value."""
    patch, find, scopes, dtypes = interpreter._patch_lang, interpreter._get_np_dtype, {}, {}

    def patch_once(function: Any) -> Any:
        if (module := id(function.__globals__)) not in scopes:
            scopes[module] = patch(function)
        return scopes[module]

    def numpy_dtype(dtype: Any) -> Any:
        if (name := dtype.scalar.name) not in dtypes:
            dtypes[name] = find(dtype)
        return dtypes[name]

    return {"_patch_lang": patch_once, "_get_np_dtype": numpy_dtype}


def adapt() -> None:
    from triton.runtime import interpreter

    quick, builder = remembering(interpreter), interpreter.interpreter_builder

    class Lasting:
        def __init__(self, function: Any) -> None:
            quick["_patch_lang"](function)

        def restore(self) -> None:
            """Nothing is compiled in this process, so the language may stay patched."""

    vars(interpreter).update(quick, _patch_lang=Lasting, _convert_float=converted)
    interpreter.InterpretedFunction.run = kernel(interpreter.InterpretedFunction.run)
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
