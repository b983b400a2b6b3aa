"""examples/own_kernel, from a folder outside the checkout."""

import shutil
from pathlib import Path

import pytest

from autotune.measure import gate
from autotune.measure.pinned import pinned
from autotune.ops.problem import problem
from autotune.runtime.launcher import describe_gpu
from autotune.spaces.space import load_space
from tests.fake_gpu.card import KEY
from tests.samples import OP, shape

EXAMPLE = Path(__file__).parents[2] / "examples/own_kernel"


def test_it_competes_is_emitted_and_is_checked(card, tmp_path):
    space = shutil.copytree(EXAMPLE, tmp_path / "mine") / "space.yaml"
    card.script({1: {"us": 10.0}, "dot.warps4.unroll8": {"us": 9.0}})

    card.tune("--space", space, sizes=[1])
    emitted = card.run("emit", OP.name, "--space", space, "--out", tmp_path / "package")

    assert (card.rows()[0].shape, card.rows()[0].config) == ({"m": 1, **KEY}, {"warps": 4, "unroll": 8})
    assert emitted.status == 0 and list(tmp_path.glob("package/**/dot.warps4.unroll8.bf16/multiply.cubin"))
    assert card.run("check", "--space", space).status == 0
    without = card.run("emit", OP.name, "--out", tmp_path / "other")
    assert without.status == 0 and "no variant 'dot'; if it is your own, pass its --space" in without.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_it_passes_the_gate(builder, dtype):
    space, sizes = load_space(OP, [EXAMPLE / "space.yaml"]), shape(3, 584, 2056, dtype)
    build = builder.build(space, space.candidate("dot", {"warps": 8, "unroll": 8}), sizes, describe_gpu(0).arch)
    assert gate.verify(problem(OP.name), pinned(OP.name, build.result().folder), sizes, "cuda", gaps=True) < 0.01
