"""The vLLM plug-in as a part of the package. tests/vllm_plugin runs it."""

import ast
import contextlib
import importlib
import re
import tomllib
from pathlib import Path

import pytest
import torch

from autotune.paths import PACKAGE
from autotune.runtime.layer import GLUE, OPERATIONS
from tests.packages import load_alone, untuned_package
from tests.samples import A100, H100, fresh, row, write_results

SOURCES = sorted((PACKAGE / "runtime" / "vllm_plugin").glob("*.py"))


def entry_points(kernels):
    project = tomllib.loads((Path(kernels.__file__).parents[1] / "pyproject.toml").read_text())["project"]
    return project.get("entry-points")


def test_a_package_with_the_layer_offers_the_plugin_under_its_own_name(builder):
    kernels = untuned_package(builder, OPERATIONS)
    name = kernels.__name__
    assert entry_points(kernels) == {"vllm.general_plugins": {name: f"{name}.runtime.vllm_plugin:register"}}
    assert importlib.import_module(f"{name}.runtime.vllm_plugin").package is kernels


def test_a_package_without_the_layer_offers_none(builder):
    kernels = untuned_package(builder, GLUE[:1])
    assert entry_points(kernels) is None and not any(Path(kernels.__file__).parent.rglob("vllm_plugin"))


def test_the_plugin_uses_only_public_names_of_the_package(builder):
    public = {*untuned_package(builder, OPERATIONS).__all__, "__name__", "__version__"}
    texts = [path.read_text() for path in SOURCES]
    levels = {node.level for text in texts for node in ast.walk(ast.parse(text)) if isinstance(node, ast.ImportFrom)}
    assert levels == {0, 1}
    assert {"MLALayer"} <= set(re.findall(r"\bpackage\.(\w+)", "".join(texts))) <= public
    assert not re.findall(r"(?:\blayer|MLALayer)\._\w+", "".join(texts))


@pytest.mark.parametrize(
    ("gpu", "tuned"), [(H100, ["qkv_a_gemm"]), (H100._replace(name="a twin"), ["qkv_a_gemm"]), (A100, [])]
)
def test_tuned_operations_are_those_with_rows_for_a_card_like_this(tmp_path, monkeypatch, gpu, tuned):
    kernels = load_alone(write_results(tmp_path, fresh([row(64)])))
    assert kernels.tuned_operations("cpu") == []
    pretended = {"is_available": lambda: True, "device": contextlib.nullcontext, "current_device": lambda: 0}
    for name, value in pretended.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(f"{kernels.__name__}.runtime.launcher.describe_gpu", lambda index: gpu)
    assert kernels.tuned_operations() == tuned
