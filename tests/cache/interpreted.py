"""The two kernels in Triton's interpreter, behind the public functions' arguments."""

import tempfile
from pathlib import Path

import torch

from autotune.ops import operation
from autotune.runtime.append_mla import function as append
from autotune.runtime.cache.checks import scale_parts
from autotune.runtime.gather_mla import function as gather
from autotune.spaces.space import load_space
from tests.kernels.interpreter import Interpreter


class Interpreted:
    def __init__(self, folder):
        self.folder = folder

    def append_mla(self, latent, k_rope, kv_cache, slots, kv_scale=None):
        scale, factor = scale_parts(kv_scale)
        call = append.describe_call(latent, k_rope, kv_cache, scale)
        self.run("append_mla", call, latent, k_rope, kv_cache, slots, scale, factor)

    def gather_mla(self, kv_cache, block_table, cu_seqlens, out, starts=None, kv_scale=None):
        scale, factor = scale_parts(kv_scale)
        call = gather.describe_call(kv_cache, block_table, starts, scale, out)
        self.run("gather_mla", call, kv_cache, block_table, cu_seqlens, starts, scale, out, factor)
        return out

    def run(self, op, call, *arguments):
        space, folder = load_space(operation(op)), Path(tempfile.mkdtemp(dir=self.folder))
        candidate = space.fallbacks[0 if call.aligned else 1]
        call = call._make(int(value) if isinstance(value, bool) else value for value in call)  # as a launch packs them
        Interpreter(space, candidate, space.op.form(call._asdict()), folder).run(call, *arguments)


def run_case(case, folder):
    """In fp16, as the interpreter does not round to bf16 as a GPU does."""
    case(Interpreted(folder), "cpu", torch.float16)
