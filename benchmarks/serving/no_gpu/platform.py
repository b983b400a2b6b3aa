"""vLLM's CUDA platform, with the answers of an H100 and the tensors of a CPU."""

from typing import Any

import torch
from vllm.platforms.cuda import NonNvmlCudaPlatform

from .runtime import returning


class PretendH100(NonNvmlCudaPlatform):
    device_type, dispatch_key, dist_backend, simple_compile_backend = "cpu", "CPU", "gloo", "eager"

    device_count = staticmethod(returning(8))
    set_device = manual_seed_all = staticmethod(returning())
    is_pin_memory_available = use_custom_allreduce = is_arch_support_pdl = staticmethod(returning(False))
    get_device_communicator_cls = staticmethod(returning(f"{__package__}.worker.Communicator"))

    def __getattr__(self, name: str) -> Any:
        """vLLM looks for what a platform lacks in torch's module for its device."""
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(torch.cuda, name, None)

    @classmethod
    def device_id_to_physical_device_id(cls, device_id: int) -> int:
        return device_id

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        """vLLM inspects a model in a new process, which imports everything again, only to keep CUDA out of this one."""
        from vllm.model_executor.models import registry

        registry._run_in_subprocess = lambda function: function()

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        vllm_config.parallel_config.worker_cls = f"{__package__}.worker.Worker"
        super().check_and_update_config(vllm_config)
