"""vLLM's choice of a backend, with no engine started. These run in a child process."""

import sys
from pathlib import Path

from benchmarks.serving.engine import settings_for


def chosen_backend(model, device, *, is_draft=False, **settings):
    """Its name, and whether the config still asks for one. A draft's layer here has no MLA."""
    from vllm.config import set_current_vllm_config
    from vllm.config.utils import replace
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.attention.selector import get_attn_backend

    config = served = EngineArgs(str(model), **settings_for(device, settings)).create_engine_config()
    if is_draft and (draft := served.speculative_config):
        config = replace(served, model_config=draft.draft_model_config)
    is_sparse = not is_draft and hasattr(config.model_config.hf_text_config, "index_topk")
    layer = 128 if is_draft else 576, config.model_config.dtype, config.cache_config.cache_dtype
    with set_current_vllm_config(config):
        backend = get_attn_backend(*layer, use_mla=not is_draft, use_sparse=is_sparse)
    return backend.get_name(), served.attention_config.backend is not None


def pretend_version(version):
    import vllm

    vllm.__version__ = version


def add_a_second_package(folder):
    """Only its entry point, with another name."""
    (record := Path(folder, "other_kernels-0.dist-info")).mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: other_kernels\nVersion: 0\n")
    (record / "entry_points.txt").write_text(
        "[vllm.general_plugins]\nother_kernels = mla_kernels.runtime.vllm_plugin:register\n"
    )
    sys.path.append(str(folder))


def traces_of_the_plugin():
    """Its modules that have been imported, and the hooks that it has put into torch."""
    from torch.nn.modules.module import _global_module_registration_hooks as hooks

    modules = [name for name in sys.modules if name.startswith("mla_kernels.runtime.vllm_plugin.")]
    return modules + [hook.__name__ for hook in hooks.values()]
