"""What every test may rely on: a private cache, the `gpu` mark and the fixtures here."""

import json
import os
from typing import NamedTuple

import pytest

from autotune.cli import main
from autotune.codegen.builder import Builder
from autotune.process import Child
from autotune.tables import store
from tests.fake_gpu.card import Card


class Outcome(NamedTuple):
    status: int
    stdout: str
    stderr: str

    def json(self):
        return json.loads(self.stdout)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps the suite out of the user's cache. Set TILEFIT_CACHE to reuse cubins between runs."""
    with pytest.MonkeyPatch.context() as patch:
        if not os.environ.get("TILEFIT_CACHE"):
            patch.setenv("TILEFIT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def builder():
    with Builder() as builder:
        yield builder


@pytest.fixture(scope="session")
def process():
    """One that has not imported Triton, for the interpreter."""
    child = Child()
    yield child
    child.stop()


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("slow") and "slow" not in config.option.markexpr:
            item.add_marker(pytest.mark.skip(reason="takes minutes; run it with -m slow"))
    marked = [item for item in items if item.get_closest_marker("gpu")]
    if not marked:
        return
    import torch

    if not torch.cuda.is_available():
        for item in marked:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU, and torch finds none"))


@pytest.fixture
def cli(capsys):
    """Runs `tilefit` in this process: cli("show", "--results", folder) gives its status, stdout and stderr."""

    def run(*arguments):
        capsys.readouterr()
        try:
            main([str(argument) for argument in arguments])
            status = 0
        except SystemExit as stop:
            status = stop.code or 0
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture
def shipped(tmp_path, monkeypatch):
    """An empty folder in place of the shipped tables, whose kernels would take minutes to compile."""
    monkeypatch.setattr(store, "SHIPPED_RESULTS", tmp_path / "shipped")
    return tmp_path / "shipped"


@pytest.fixture
def card(tmp_path, monkeypatch, cli, shipped):
    return Card(tmp_path, monkeypatch, cli)
