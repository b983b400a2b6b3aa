"""All that is changed in vLLM on a GPU, so that it runs on torch 2.11 and without the CuTe DSL."""

import functools
import importlib.util
import inspect
import os
import sys
import types


def _without_cute_dsl() -> None:
    """DeepSeek-V3.2 imports the first module on every card, and uses it from sm_100 on. GLM routes by the other."""
    modules = {
        "vllm.models.deepseek_v32.nvidia.ops.fused_q_cutedsl": {
            "fused_q_cutedsl": None,
            "is_fused_q_cutedsl_supported": lambda *args, **kwargs: False,
        },
        "vllm.model_executor.layers.fused_moe.router.bf16x3_router_gemm_sm90": {
            "bf16x3_router_gemm": lambda x, weight: x.float() @ weight.T,
            "_SM90_BF16X3_ROUTER_GEMM_KERNEL": types.SimpleNamespace(register_warmup=lambda **sizes: None),
        },
    }
    for name, contents in modules.items():
        vars(sys.modules.setdefault(name, types.ModuleType(name))).update(contents)


@functools.cache
def platform() -> str | None:
    """vLLM calls this first in each process, as a platform plug-in. None leaves the choice of platform to it."""
    from torch.fx.passes import split_module as fx

    split = fx.split_module
    if "tuple_return" not in inspect.signature(split).parameters:  # vLLM copes with either kind of result
        fx.split_module = lambda *args, tuple_return=None, **kwargs: split(*args, **kwargs)
    if not importlib.util.find_spec("cutlass"):
        _without_cute_dsl()
    if not os.environ.get("TILEFIT_PRETEND_GPU"):
        return None
    from .no_gpu import runtime

    runtime.pretend()
    return f"{__package__}.no_gpu.platform.PretendH100"
