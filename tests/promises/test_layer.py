"""The layer's promises: on the CPU, in the interpreter, and on a GPU with and without its fused kernels."""

import functools

import pytest
import torch

from autotune.runtime import layer as names
from autotune.runtime.launcher import describe_gpu
from tests.layer.models import checkpoint, config_of
from tests.layer_tuning.test_gpu_layer import FUSIONS, MODELS, arranged, folders_for, shape_of
from tests.packages import untuned_package
from tests.promises.cases import Trial
from tests.promises.interpreted import FP16, run_layer_case
from tests.promises.layer_cases import CASES, Scene

DENSE = config_of("deepseek-v3", num_attention_heads=2)
SPARSE = config_of("deepseek-v3.2", num_attention_heads=2, index_n_heads=2, index_topk=4, model_type="deepseek_v32")
SCENES = {
    "decode": (DENSE, 1, {}),
    "absorbed": (DENSE, 2, {"form": "absorbed"}),
    "whole": (DENSE, 2, {"form": "expanded"}),
    "chunks": (DENSE, 2, {"form": "expanded", "chunk_size": 6, "max_total_len": 12}),
    "sparse decode": (SPARSE, 1, {}),
    "sparse prefill": (SPARSE, 2, {}),
}


@pytest.fixture(scope="module")
def kernels(builder):
    return untuned_package(builder, (*names.OPERATIONS, *names.SPARSE_OPERATIONS, *names.FUSED, *names.SPARSE_FUSED))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("scene", SCENES)
def test_in_a_package(kernels, scene, device):
    config, new_tokens, options = SCENES[scene]
    layer = kernels.MLALayer.from_state_dict(config, checkpoint(config, device=device))
    for case in CASES:
        case(Scene(Trial(kernels, device, FP16, is_reference=device == "cpu"), layer, new_tokens, **options))


@pytest.mark.parametrize(("turn", "scene"), list(enumerate(SCENES)))
def test_in_the_interpreter(process, tmp_path, turn, scene):
    """It is slow, so each scene has the bad page, and they take turns at what voids a whole call."""
    for case in (CASES[4], CASES[[3, 0, 5, 1, 2, 0][turn]]):
        process.call(120, run_layer_case, case, *SCENES[scene], tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize(("q_len", "steps"), FUSIONS, ids=str)
@pytest.mark.parametrize("kv_dtype", [None, torch.float8_e4m3fn])
def test_with_fused_kernels(builder, kernels, q_len, steps, kv_dtype):
    if describe_gpu(0).arch != 90:
        pytest.skip("only Hopper has the fused kernels")
    config = MODELS["v3"][0]
    layer = kernels.MLALayer.from_state_dict(config, checkpoint(config, device="cuda"), tp=2)
    shape = shape_of(config, False, kv_dtype, q_len)
    folders = folders_for(builder, shape, steps)
    for case in CASES:
        scene = Scene(Trial(kernels, "cuda", shape), layer, q_len, form="absorbed")
        scene.layer = functools.partial(arranged(kernels, shape, folders), layer)
        case(scene)
