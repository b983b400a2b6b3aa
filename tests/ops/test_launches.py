"""What every kernel owes the work around it: streams, graphs, dependent launch and offsets beyond 32 bits.

Each contract asks for the bits of a plain call, from every public function and a sample of each variant's configs.
"""

import functools
from typing import NamedTuple

import pytest
import torch

from autotune.measure.pinned import pinned
from autotune.runtime.launcher import describe_gpu
from tests.covering import covering, space_of
from tests.late import late_copier
from tests.ops.examples import PUBLIC, agree, declaration, example, junk_of, larger
from tests.ops.far import FAR_BYTES, LARGE, unreached, unreached_in_the_interpreter
from tests.ops.mla_decode import sample as decode
from tests.ops.mla_gen import sample as absorb
from tests.ops.qkv_a_gemm import sample as gemm
from tests.ops.qsa import sample as qsa

PACKAGE = "package"
DELAY = 2_000_000  # cycles; far more than the host needs for a call


def sampled(op, variant, gpu):
    """(candidate, form, sizes) of the kernels that the operation's own cases build, and of any fallbacks."""
    space = space_of(op)
    usual = [form for form in space.op.forms if form.get("dtype") == "bf16"]
    if op == "qkv_a_gemm" and variant in gemm.GENERATED:
        return [(c, usual[0], {}) for c in gemm.covering(variant, gpu, pairs=True)]
    if op == "mla_gen_pre":
        return [(c, form, {"k": absorb.width(c)}) for c in absorb.SAMPLE[variant] for form in usual]
    if op == "mla_decode":
        return [(c, form, {}) for c, form in decode.sampled(variant, gpu)]
    if op == "qsa_scores":
        own = (c for c in (*qsa.CANDIDATES, *qsa.FOR_DECODE) if c.variant == variant)
        return [(c, usual[0], {}) for c in own]
    if space.op.signature.tuned and not space.vendors():
        return [(c, form, {}) for c, form in covering(op, variant, gpu)]
    return [(c, form, {}) for form in usual for c in space.fallbacks_for(form, gpu.arch) if c.variant == variant]


@functools.cache
def junk(reference, op, form, full, seed, sizes):
    outcome = example(op, dict(form), full, seed, **dict(sizes)).run(reference)
    return {name: mask.cuda() for name, mask in junk_of(outcome).items()}


class Subject(NamedTuple):
    name: str
    function: object
    op: str
    form: dict
    full: bool
    sizes: dict
    reference: object

    def example(self, seed=0, **sizes):
        return example(self.op, self.form, self.full, seed, **self.sizes | sizes).copy("cuda")

    def judge(self, seed=0):
        """From an outcome of that example to whether it is that of a plain call."""
        wanted = self.example(seed).run(self.function)
        masks = junk(self.reference, self.op, tuple(self.form.items()), self.full, seed, tuple(self.sizes.items()))
        return lambda found: agree(found, wanted, masks)


def variants_of(op):
    space = space_of(op)
    if op == "mla_gen_post" or space.op.signature.calls:  # those are another's kernels, or do not run alone
        return [PACKAGE]
    return [PACKAGE, *(space.variants if space.op.signature.tuned else [c.variant for c in space.fallbacks[1:]])]


@pytest.fixture(params=[(op, variant) for op in PUBLIC for variant in variants_of(op)], ids="-".join)
def subjects(request, builder, kernels):
    """Gives them with scratch that is poisoned first, unless that launch would be in the way."""
    (op, variant), gpu = request.param, describe_gpu(0)
    public, forms = getattr(kernels, op), declaration(op).forms
    if variant == PACKAGE:
        kinds = (forms[0], False), (forms[-1], True)
        return lambda **_: [Subject(str(form), public, op, form, full, {}, public) for form, full in kinds]
    builds = [
        (c, form, sizes, builder.build(space_of(op), c, form, gpu.arch)) for c, form, sizes in sampled(op, variant, gpu)
    ]
    if not builds:
        pytest.skip(f"{variant} does not run on {gpu.name}")
    return lambda dirty=True: [
        Subject(f"{c} {form}", pinned(op, build.result().folder, dirty_scratch=dirty), op, form, True, sizes, public)
        for c, form, sizes, build in builds
    ]


def require_all(verdicts):
    assert verdicts and [label for label, is_right in verdicts if not is_right] == []


def blank(one):
    """Zeros are harmless to any kernel that reads too early."""
    return one.map(torch.zeros_like)


def fill(target, source):
    for name, tensor in target.tensors.items():
        tensor.copy_(source.arguments[name])


@pytest.mark.gpu
def test_calls_keep_to_their_streams_share_nothing_and_never_wait(subjects):
    """Each stream has its own inputs, which only come after a delay. So the calls queue up, and then run together."""
    streams, verdicts = [torch.cuda.Stream() for _ in range(3)], []
    for subject in subjects():
        judges, sources = zip(*((subject.judge(seed), subject.example(seed)) for seed in range(3)), strict=True)
        calls, outcomes = [blank(one) for one in sources], []
        torch.cuda.synchronize()
        torch.cuda.set_sync_debug_mode("error")
        try:
            for stream, call, source in zip(streams, calls, sources, strict=True):
                with torch.cuda.stream(stream):
                    torch.cuda._sleep(DELAY)
                    fill(call, source)
            for stream, call in zip(streams, calls, strict=True):
                with torch.cuda.stream(stream):
                    outcomes.append(call.run(subject.function))
        finally:
            torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
        verdicts += [(subject.name, judge(found)) for judge, found in zip(judges, outcomes, strict=True)]
    require_all(verdicts)


def captured(function, one, stream):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        try:
            return graph, one, one.run(function)
        finally:
            graph.capture_end()


@pytest.mark.gpu
def test_graphs_of_first_calls_follow_their_inputs_after_larger_calls_and_share_nothing(subjects):
    """One graph allocates its outputs. Each replay gets new values, lengths and scales included."""
    streams, runs, verdicts = [torch.cuda.Stream() for _ in "ab"], [], []
    for subject in subjects():
        calls = blank(subject.example()).without_outputs(), blank(subject.example())
        torch.cuda.synchronize()
        runs.append((subject, [captured(subject.function, *pair) for pair in zip(calls, streams, strict=True)]))
        subject.example(**larger(subject.op, 9)).run(subject.function)
    torch.cuda.empty_cache()
    for subject, graphs in runs:
        turns = [(subject.example(seed), subject.judge(seed)) for seed in range(2)]
        for own in (turns, turns[::-1]):
            torch.cuda.synchronize()
            for stream, (graph, call, _), (source, _) in zip(streams, graphs, own, strict=True):
                with torch.cuda.stream(stream):
                    fill(call, source)
                    graph.replay()
            torch.cuda.synchronize()
            verdicts += [(subject.name, judge(found)) for (*_, found), (_, judge) in zip(graphs, own, strict=True)]
    require_all(verdicts)


@pytest.mark.gpu
def test_nothing_is_read_or_written_before_the_previous_kernel_ends(subjects, builder):
    """That kernel writes each tensor in turn. With `static_weight`, that may be any but the weight."""
    late_copy, verdicts = late_copier(builder), []
    for subject in subjects(dirty=False):
        judge, plain = subject.judge(), subject.example()
        for source in (plain, *[plain.changed({"static_weight": True})] * ("static_weight" in plain.arguments)):
            source.copy().run(subject.function)  # binds it, so that later launches are prompt
            for name, tensor in source.tensors.items():
                if not (name == "weight" and source.arguments.get("static_weight")):
                    call = source.copy().changed({name: torch.zeros_like(tensor)})
                    late_copy(call.arguments[name].data_ptr(), tensor.data_ptr(), tensor.nbytes // 2, DELAY)
                    verdicts.append((f"{name} of {subject.name}", judge(call.run(subject.function))))
    require_all(verdicts)


@LARGE
@pytest.mark.gpu
def test_offsets_beyond_32_bits_are_reached(subjects, roomy):
    memory = torch.empty(FAR_BYTES, dtype=torch.uint8, device="cuda")
    found = {one.name: unreached(one.function, one.example(), one.judge(), memory) for one in subjects()}
    assert not any(found.values()), found


@pytest.mark.parametrize(
    "op", [op for op in PUBLIC if not (space_of(op).op.signature.tuned or space_of(op).op.signature.calls)]
)
def test_offsets_beyond_32_bits_are_reached_in_the_interpreter(process, tmp_path, op):
    """The tuned operations would take it minutes."""
    assert process.call(120, unreached_in_the_interpreter, op, tmp_path) == []


@pytest.mark.gpu
def test_a_launch_that_fails_raises(builder):
    with pytest.raises(RuntimeError, match="launching late_copy failed with CUDA_ERROR_INVALID_VALUE"):
        late_copier(builder, threads=2048)(0, 0, 0, 0)
    with pytest.raises(RuntimeError, match=r"late_copy has parameters of \[8, 8, 4, 8\] bytes"):
        late_copier(builder)(0, 0)
