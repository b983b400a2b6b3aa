"""Real vLLM, with an emitted package installed beside it. Without a GPU, benchmarks/serving/no_gpu pretends one.

A test that takes `device`, or a fixture that does, runs on the CPU and again, marked `gpu`, on CUDA.
"""

import contextlib
import functools
import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from autotune.emit.folder import write_package
from autotune.emit.package import DEFAULT_NAME, package_files, visible_archs
from autotune.ops import operations
from autotune.spaces.space import load_space
from autotune.tables.catalog import Listing, package_listings
from autotune.tables.overlay import Overlay
from benchmarks.serving import checkpoints
from benchmarks.serving.children import Parent
from benchmarks.serving.environment import BACKEND, has_vllm, install
from tests.vllm_plugin.engine import Engine
from tests.vllm_plugin.judging import Judge, Served
from tests.vllm_plugin.models import engine_sizes, small_config

HABIT = 4  # about half of the tokens then follow their predecessor


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if not has_vllm():
        pytest.skip("needs vLLM, which `make engines` puts into .venv/engines")
    if request.param == "cpu" and not (sys.platform == "linux" and shutil.which("cc")):
        pytest.skip("needs Linux and a C compiler, to load vLLM's extensions with no CUDA driver")
    return request.param


@pytest.fixture(scope="session")
def package(builder, device, tmp_path_factory):
    """The folder that `tilefit emit` writes. A GPU gets the shipped tables, and the CPU none."""
    if device == "cuda":
        parts = [(load_space(op), Overlay.to_read(None).layers(op)) for op in operations(None)]
        listings = package_listings(parts, visible_archs(), builder)
    else:
        listings = [Listing(load_space(op), {}, []) for op in operations(None)]
    folder = tmp_path_factory.mktemp("package")
    write_package(folder, DEFAULT_NAME, *package_files(listings, builder, print))
    return folder


@pytest.fixture(scope="session")
def parent(package, device, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    install(package, folder / "site")
    parent = Parent(folder / "site", folder, device)
    yield parent
    parent.stop()


@pytest.fixture(scope="session")
def model(device, tmp_path_factory):
    """model("kimi-k2", fp8=True) is the folder of a small checkpoint. Other keywords change its config.json."""

    @functools.cache
    def written(config, seed):
        folder = tmp_path_factory.mktemp("model") / "model"
        return checkpoints.write(folder, json.loads(config), device, seed=seed, habit=HABIT)

    return lambda name, seed=0, **changes: written(json.dumps(small_config(name, device, **changes)), seed)


class Launcher(contextlib.ExitStack):
    """Stops what it has started."""

    def __init__(self, parent, device):
        super().__init__()
        self.parent, self.device = parent, device

    def child(self, **variables):
        """A process in which vLLM has loaded no plug-in yet."""
        self.callback((child := self.parent.fork(**variables)).stop)
        return child

    def engine(self, model, child=None, **settings):
        """An Engine, by default with our backend. If it cannot start, ChildError says why."""
        settings = {"attention_backend": BACKEND} | engine_sizes(self.device) | settings
        return (child or self.child()).become(Engine, model, self.device, **settings)

    def served(self, model, with_stock=False, **settings):
        """Stock always runs beside ours on a GPU."""
        if self.device == "cuda" and settings.get("tensor_parallel_size", 1) > torch.cuda.device_count():
            pytest.skip("needs more GPUs")
        backends = [BACKEND, None][: 1 + (with_stock or self.device == "cuda")]
        with ThreadPoolExecutor() as pool:
            start = functools.partial(pool.submit, self.engine, model, **settings)
            engines = [start(self.child(), attention_backend=backend) for backend in backends]
            judge = Judge(model, self.device, fp8_cache=settings.get("kv_cache_dtype") == "fp8")
            return Served(judge, self.device, *(engine.result() for engine in engines))


@pytest.fixture
def launch(parent, device):
    with Launcher(parent, device) as launcher:
        yield launcher


@pytest.fixture(scope="module")
def launch_for_module(parent, device):
    with Launcher(parent, device) as launcher:
        yield launcher
