"""vLLM's GPU worker, with no device to open, and gloo in place of NCCL."""

import gc
import sys
from typing import Any

import torch
from torch import Tensor
from vllm.distributed.device_communicators.xpu_communicator import XpuCommunicator
from vllm.model_executor.layers.fused_moe.experts import triton_moe
from vllm.utils import torch_utils
from vllm.utils.mem_utils import MemorySnapshot
from vllm.v1.sample.ops import topk_topp_sampler, topk_topp_triton
from vllm.v1.worker import gpu_worker

from . import attention, operators, sparse_attention  # noqa: F401  they register their kernels
from .graphs import kernel
from .runtime import returning


class Communicator(XpuCommunicator):
    """Of the two classes that vLLM lets into a graph, that one needs only torch.distributed. gloo lacks some of it."""

    all_gather = kernel(XpuCommunicator.all_gather)

    @kernel
    def all_reduce(self, tensor: Tensor) -> Any:
        torch.distributed.all_reduce(total := tensor.clone(), group=self.cpu_group)
        return total

    def reduce_scatter(self, tensor: Tensor, dim: int = -1) -> Any:
        return self.all_reduce(tensor).chunk(self.world_size, dim)[self.rank_in_group].contiguous()

    def reduce_scatterv(self, tensor: Tensor, dim: int = -1, sizes: list[int] | None = None) -> Any:
        return self.all_reduce(tensor).split(sizes or tensor.shape[dim] // self.world_size, dim)[self.rank_in_group]

    @kernel
    def all_gatherv(self, tensors: Tensor | list[Tensor], dim: int = 0, sizes: list[int] | None = None) -> Any:
        if isinstance(tensors, list):
            return [self.all_gatherv(tensor, dim, sizes) for tensor in tensors]
        parts: list[Any] = [None] * self.world_size
        torch.distributed.all_gather_object(parts, tensors.clone(), self.cpu_group)
        return torch.cat(parts, dim)


def launch_references_as_kernels() -> None:
    """On the CPU an emitted package runs a reference where a GPU would launch a kernel."""
    for name, module in list(sys.modules.items()):
        if name.endswith(".runtime.program"):

            def reference_call(*args: Any, find: Any = module.reference_call) -> Any:
                function, values = find(*args)
                return kernel(function), values

            vars(module).update(reference_call=reference_call)


class Worker(gpu_worker.Worker):
    def init_device(self) -> None:
        gc.collect = returning(0)  # vLLM collects to free a GPU's memory, which takes seconds of each start
        topk_topp_triton.apply_top_k_top_p_triton = topk_topp_sampler.apply_top_k_top_p_pytorch
        torch_utils.prev_set_stream, torch.cuda.set_stream = returning(), torch_utils._patched_set_stream
        triton_moe.invoke_fused_moe_triton_kernel = kernel(operators.experts_product)
        self.device = torch.device("cpu")
        gpu_worker.init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        self.init_snapshot = MemorySnapshot(device=self.device)
        self.requested_memory = gpu_worker.request_memory(self.init_snapshot, self.cache_config)
        self._init_workspace_and_model_runner()
        self.model_runner.jit_warmup_registry.warmup = returning()  # the interpreter compiles nothing

    def load_model(self, **options: Any) -> None:
        super().load_model(**options)
        launch_references_as_kernels()
