"""Every function's promises: on the CPU, in the interpreter, and in each variant on a GPU."""

import functools
from types import SimpleNamespace

import pytest
import torch

from autotune.codegen.plan import Resolved
from autotune.measure.gate import Wrong
from autotune.measure.pinned import pinned
from autotune.ops import operations
from autotune.runtime.launcher import describe_gpu
from autotune.runtime.promises import check_promises
from tests.covering import covering, space_of
from tests.packages import untuned_package
from tests.promises.cases import CASES, Trial
from tests.promises.interpreted import run_case

TUNED = [name for name in CASES if space_of(name).op.signature.tuned]


@pytest.fixture(scope="module")
def kernels(builder):
    return untuned_package(builder, list(CASES))


def form_of(name):
    """In fp16, which the interpreter multiplies rightly, and as narrow as it gets."""
    forms = [{"dtype": "fp16", "kv_dtype": "fp16", **form} for form in space_of(name).op.forms]
    return min((one for one in forms if one["dtype"] == one["kv_dtype"] == "fp16"), key=lambda f: f.get("head_dim", 0))


def test_every_public_function_with_a_promise_has_a_case():
    promising = {op.name for op in operations(None) if op.signature.promises and not op.name.startswith("layer_")}
    assert promising - {"decode_groups"} | {"mla_decode_ragged"} == set(CASES)  # the first checks for the second


def test_every_variant_reports_each_promise_of_its_operation():
    for op in operations(None):
        space = space_of(op.name)
        for variant in space.variants.values() if op.signature.promises else ():
            candidate = space.candidate(variant.name, next(variant.configs()))
            passed = set().union(*Resolved(variant, candidate, op.forms[0], 90).arguments.values())
            assert set(op.signature.reports) - passed <= {"total_too_long"} and passed & set(op.signature.reports)


@pytest.mark.parametrize("name", CASES)
def test_on_the_cpu(kernels, name):
    CASES[name](Trial(kernels, "cpu", form_of(name), is_reference=True))


@pytest.mark.parametrize("name", CASES)
def test_in_the_interpreter(process, tmp_path, name):
    process.call(120, run_case, CASES[name], form_of(name), tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_in_a_package_on_a_gpu(kernels, name):
    CASES[name](Trial(kernels, "cuda", form_of(name)))


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "variant"), [(name, one) for name in TUNED for one in space_of(name).variants])
def test_in_each_variant_on_a_gpu(builder, name, variant):
    gpu, space, taken = describe_gpu(0), space_of(name), 0
    builds = [(builder.build(space, one, form, gpu.arch), form) for one, form in covering(name, variant, gpu)]
    cases = [CASES[name], *([functools.partial(CASES[name], heads=72)] if name == "mla_decode" else [])]
    for (build, form), case in ((one, case) for one in builds for case in cases):
        own = SimpleNamespace(**{name: pinned(name, build.result().folder)}, check_promises=check_promises)
        try:
            case(Trial(own, "cuda", {"dtype": "bf16", **form}))
            taken += 1
        except Wrong as refusal:
            assert "breaks its constraint" in str(refusal)
    if not taken:
        pytest.skip("no search offers it on this card")


@pytest.mark.gpu
def test_the_next_call_raises_once_and_launches_nothing(kernels):
    rows, cache = torch.ones(1, 576, dtype=torch.float16, device="cuda"), torch.zeros(1, 4, 576).half().cuda()
    slots = torch.zeros(1, dtype=torch.int32, device="cuda")
    append = functools.partial(kernels.append_mla, rows[:, :512], rows[:, 512:], cache, slots)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        append()
    slots.fill_(4)
    graph.replay()
    slots.fill_(2)
    torch.cuda.synchronize()
    with pytest.raises(kernels.BrokenPromiseError, match=r"earlier call .* would need 5 slots"):
        append()
    assert not cache.any()
    append()
    assert cache[0].sum(1).tolist() == [0, 0, 576, 0]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_bound_of_zero_is_a_promise_too(kernels, device):
    trial = Trial(kernels, device, form_of("mla_decode"))
    tensors = trial.normal(2, 1, 3, 576), trial.normal(1, 4, 576), trial.ints([[0], [0]]), trial.ints([0, 2])
    call = functools.partial(kernels.mla_decode, *tensors, softmax_scale=1.0, max_seq_len=0)
    if device == "cpu":
        with pytest.raises(kernels.BrokenPromiseError):
            call()
    else:
        out, lse = call()
        assert not out[0].any() and lse[0].isneginf().all() and out[1].isnan().all() and lse[1].isnan().all()
