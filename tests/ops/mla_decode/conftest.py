"""`kernels` runs a test on the CPU reference, and on a sample of each variant's configs where there is a GPU."""

import functools
from typing import NamedTuple

import pytest

from autotune.measure.gate import Wrong
from autotune.measure.pinned import pinned
from autotune.runtime.launcher import describe_gpu
from tests.ops.mla_decode.known import counting
from tests.ops.mla_decode.sample import OP, SPACE, builds_for


class Kernels(NamedTuple):
    device: str
    form: dict
    functions: dict

    def counting(self, lengths, **options):
        return counting(lengths, self.form, self.device, **options)

    def taking(self, inputs):
        """The functions whose constraints accept this call, each after a first run of it."""
        taken, refusals = {}, set()
        for name, function in self.functions.items():
            try:
                function(**inputs)
                taken[name] = function
            except Wrong as refusal:
                refusals.add(str(refusal))
        if not taken:
            pytest.skip("; ".join(sorted(refusals)))
        return taken

    def check(self, case):
        """Gives every kernel outputs that hold NaN, unless the case has its own."""
        inputs = {"out": case.out.to(case.dtype, copy=True), "lse": case.lse.clone(), **case.inputs}
        for name, function in self.taking(inputs).items():
            inputs["out"].fill_(float("nan"))
            inputs["lse"].fill_(float("nan"))
            function(**inputs)
            case.check(inputs["out"], inputs["lse"], name)


@pytest.fixture(scope="session")
def mla_decode(every_operation):
    return every_operation.mla_decode


@pytest.fixture(scope="session")
def gpu_builds(builder):
    """Starts every compile at once."""
    return {name: builds_for(builder, name, describe_gpu(0)) for name in SPACE.variants}


@functools.cache
def _function(folder):
    return pinned(OP.name, folder, dirty_scratch=True)


@pytest.fixture(params=[5, 72], ids="{} heads".format)
def heads(request):
    return request.param


@pytest.fixture(params=OP.forms, ids=lambda form: "-".join(form.values()))
def form(request):
    return request.param


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.gpu) for name in SPACE.variants])
def gpu_kernels(request, form):
    return _built(request, form)


@pytest.fixture(params=["reference", *(pytest.param(name, marks=pytest.mark.gpu) for name in SPACE.variants)])
def kernels(request, form, mla_decode):
    return Kernels("cpu", form, {"reference": mla_decode}) if request.param == "reference" else _built(request, form)


def _built(request, form):
    builds = request.getfixturevalue("gpu_builds")[request.param].items()
    folders = {str(key[0]): build.result().folder for key, build in builds if key[1:] == tuple(form.values())}
    if not folders:
        pytest.skip(f"{request.param} has no kernel for {form} on {describe_gpu(0).name}")
    return Kernels("cuda", form, {name: _function(folder) for name, folder in folders.items()})
