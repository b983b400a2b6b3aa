"""A scripted GPU on which every operation of the layer has only toy kernels."""

import json

import pytest
import yaml

from autotune.ops import operation
from autotune.runtime import layer
from tests.fake_gpu.card import TEMPLATE

KEY = "n=2112,k=7168,heads=16,nope=128,value=128"
DECODE, SWITCH = f"--shape=q_len=1,batch=8,kv_len=1024,{KEY}", f"--shape=q_len=1024,batch=1,kv_len=2048,{KEY}"


class Company:
    def __init__(self, card, cli, folder):
        self.card, self._cli, self._folder, self._versions = card, cli, folder, 0
        self.table = card.table.with_name("layer_step.json")
        self.write_spaces()

    def write_spaces(self, value=0, usual=()):
        """Alone, kernel i takes 50 + i microseconds. `value` is compiled into those of layer_attend."""
        self._versions += 1
        self.spaces = []
        for name in (*layer.OPERATIONS, *layer.FUSED):
            folder = self._folder / f"spaces{self._versions}" / name
            folder.mkdir(parents=True)
            launch = {"entry": "multiply", "grid": [1], "args": [next(iter(operation(name).signature.tensors))]}
            toy = {"template": "toy.cu.j2", "knobs": {"id": [1, 2, 3, 4]}, "launches": [launch]}
            fallbacks = [] if name in layer.FUSED and name not in usual else [{"variant": "toy", "config": {"id": 1}}]
            file = {"op": name, "only": True, "variants": {"toy": toy}, "fallbacks": fallbacks}
            (folder / "space.yaml").write_text(yaml.safe_dump(file))
            (folder / "toy.cu.j2").write_text(TEMPLATE)
            (folder / "value.cuh").write_text(f"constexpr int kValue = {value * (name == 'layer_attend')};\n")
            self.spaces.append(f"--space={folder / 'space.yaml'}")

    def script(self, kernels=None, **whole):
        self.card.script({i: {"us": 50.0 + i} | (kernels or {}).get(i, {}) for i in (1, 2, 3, 4)}, layer=whole)

    def run(self, command, *more):
        self.card.clear_log()
        return self._cli(command, *self.spaces, f"--results={self.card.results}", *more)

    def tune(self, *more):
        outcome = self.run("tune", "layer_step", *more)
        assert outcome.status == 0, outcome.stderr
        return outcome

    def rows(self):
        return json.loads(self.table.read_text())["rows"]

    def chosen(self):
        """The id of each step's kernel, in the first row."""
        return {step: kernel["config"]["id"] for step, kernel in self.rows()[0].get("steps", {}).items()}


@pytest.fixture
def company(card, cli, tmp_path):
    return Company(card, cli, tmp_path)
