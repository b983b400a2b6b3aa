"""What every public function makes of its arguments, on CPU tensors. Each bad call follows a good one."""

import itertools
import re

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from autotune.measure import gate
from autotune.runtime.arguments import In, Real, Scale, Size
from autotune.runtime.tensors import ACTIVATIONS
from tests.ops.examples import (
    BATCHED,
    PUBLIC,
    SIZES,
    agree,
    both_examples,
    declaration,
    has_any_last_stride,
    junk_of,
    on_every_operation,
    resized,
)
from tests.tensors import DEVICES, zeros


def test_every_public_function_has_examples_with_all_its_tensors(kernels):
    assert set(PUBLIC) == set(SIZES) and all(name in kernels.__all__ for name in PUBLIC)
    for op in PUBLIC:
        given = {name.partition("[")[0] for one in both_examples(op) for name in one.tensors}
        declared = {name for name, one in declaration(op).arguments.items() if isinstance(one, In | Scale)}
        assert given == declared, op


@pytest.fixture
def examples(kernels, op):
    for one in (found := both_examples(op)):
        one.copy().run(getattr(kernels, op))
    return found


@pytest.fixture
def refused(kernels, op):
    def require(one, changes, error, message):
        with pytest.raises(error, match=re.escape(message).replace(r"\.\.\.", ".*")):
            one.changed(changes).run(getattr(kernels, op))

    return require


def each_tensor(examples):
    return [(one, name, tensor) for one in examples for name, tensor in one.tensors.items()]


@on_every_operation
def test_a_wrong_type_dtype_or_device_is_named(examples, refused):
    for one, name, tensor in each_tensor(examples):
        kind = "float" if isinstance(one.declared(name), Scale) else "torch.Tensor"
        whole, label = name.partition("[")[0], name.removesuffix("[0]")
        for wrong in ([1], *[None] * (one.declared(name).default is not None)):
            refused(one, {name: wrong}, TypeError, f"{whole} must be a {kind}")
        dtypes, before = {torch.float64, torch.int64, torch.float8_e5m2}, [*one.tensors][: [*one.tensors].index(name)]
        if tensor.dtype in ACTIVATIONS and any(one.tensors[other].dtype == tensor.dtype for other in before):
            dtypes |= set(ACTIVATIONS) - {tensor.dtype}
        for dtype in dtypes:
            refused(one, {name: zeros(*tensor.shape, dtype=dtype)}, TypeError, f"{name} must be torch...not {dtype}")
        refused(one, {name: tensor.to("meta")}, ValueError, f"{label} must be on the CPU or a CUDA device")
        refused(one, {name: AsyncCollectiveTensor(tensor)}, TypeError, f"{label} is of type ... no memory of its own")


@pytest.mark.gpu
@on_every_operation
def test_a_tensor_that_was_left_on_the_cpu_is_named(examples, refused):
    for one in examples:
        for name, tensor in [*one.tensors.items()][1:]:
            refused(one.copy("cuda"), {name: tensor}, ValueError, f"{name.removesuffix('[0]')} is on cpu, but")


@on_every_operation
def test_a_wrong_rank_or_size_is_named(examples, refused, op):
    """A size is wrong if an earlier argument has settled it, or no call can choose it."""
    for one in examples:
        free = {*SIZES[op], *declaration(op).compiled}
        for name, tensor in one.arguments.items():
            if not torch.is_tensor(tensor):
                free.discard(name)
            elif isinstance(argument := one.declared(name), Scale):
                refused(one, {name: tensor.repeat(2)}, ValueError, f"{name} must hold one number")
            else:
                words = [word.lstrip("*").removesuffix("+1") for word in argument.ranks[0]]
                words[:1] *= tensor.dim() - len(words) + 1
                if not (argument.dims[0] == "*" and words[0] in free):
                    refused(one, {name: tensor[None, None, None]}, ValueError, f"{name} must have ... dimension")
                for axis, word in enumerate(words):
                    if word not in free:
                        longer = tensor.new_empty([size + (i == axis) for i, size in enumerate(tensor.shape)])
                        refused(one, {name: longer}, ValueError, f"{name} must ")
                free -= set(words)


def with_gaps(tensor, axis):
    """Every other index of that axis, and poison between."""
    shape = [size * (1 + (i == axis)) for i, size in enumerate(tensor.shape)]
    order = sorted(range(tensor.dim()), key=lambda i: -tensor.stride(i))
    whole = gate.poison(torch.empty_permuted(shape, order, dtype=tensor.dtype))
    return whole[*[slice(None)] * axis, ::2].copy_(tensor)


@on_every_operation
def test_any_stride_is_honoured_but_that_of_a_dimension_which_must_be_contiguous(kernels, op, examples, refused):
    for one in examples:
        rows = {name: with_gaps(x, axis) for name, x in one.tensors.items() for axis in range(x.dim() - 1)[:1]}
        wanted = one.copy().run(getattr(kernels, op))
        assert agree(one.copy().changed(rows).run(getattr(kernels, op)), wanted, junk_of(wanted))
    for one, name, tensor in each_tensor(examples):
        argument = one.declared(name)
        if isinstance(argument, In) and not has_any_last_stride(argument, tensor):
            refused(one, {name: with_gaps(tensor, tensor.dim() - 1)}, ValueError, f"{name} must be contiguous")


@on_every_operation
def test_a_wrong_number_is_named(examples, refused):
    for one in examples:
        for name, value in one.arguments.items():
            if isinstance(argument := one.declared(name), Size):
                refused(one, {name: -1}, ValueError, f"{name} must not be negative")
                for wrong in (4.0, True, torch.tensor(4), [4]):
                    refused(one, {name: wrong}, TypeError, f"{name} must be an int")
            elif isinstance(argument, Real | Scale) and value is not None:
                for wrong in (-1.0, torch.nan, torch.inf, *[0, 1e39] * name.endswith("scale")):
                    refused(one, {name: wrong}, ValueError, f"{name} must be ...finite")
                for wrong in ("1", [1.0], *[None] * isinstance(argument, Real)):
                    refused(one, {name: wrong}, TypeError, f"{name} must be a float")


@on_every_operation
def test_a_scale_goes_with_8_bit_codes_and_with_nothing_else(examples, refused):
    plain, full = examples
    for name, scale in full.tensors.items():
        if isinstance(argument := full.declared(name), Scale) or argument.scales:
            refused(full, {name: None}, ValueError, f"so the call needs {name}")
            refused(plain, {name: scale}, ValueError, f"{name} is only for 8-bit codes")


def placed(memory, start, tensor):
    return memory[start:].view(tensor.dtype).as_strided(tensor.shape, tensor.stride()).copy_(tensor)


def room(tensor):
    return -(-tensor.nbytes // 16) * 16


@on_every_operation
def test_what_is_written_overlaps_neither_itself_nor_another_tensor(kernels, op, examples, refused):
    """It starts on the other's first or last 16 bytes, or ends on its first. Only addresses differ from a good call."""
    one = examples[-1]
    for name in one.written:
        out, may_be = one.arguments[name], getattr(one.declared(name), "may_be", "").split()
        fault = "overlap" if out.dim() > 1 else "must be contiguous"
        refused(one, {name: out[:1].expand_as(out)}, ValueError, f"{name} {fault}")
        for other in one.tensors.keys() - {name}:
            start, tensor = room(out), one.arguments[other]
            memory = torch.zeros(2 * start + room(tensor), dtype=torch.uint8)
            for at in (16, start + room(tensor) - 16, *[start] * (other not in may_be)):
                shared = {other: placed(memory, start, tensor), name: placed(memory, at, out)}
                with pytest.raises(ValueError, match="shares memory with") as told:
                    one.changed(shared).run(getattr(kernels, op))
                assert {name, other.removesuffix("[0]")} <= set(re.split(r"[ .]", str(told.value)))


@on_every_operation
def test_tensors_may_lie_end_to_end(kernels, op):
    one = both_examples(op)[-1]
    *starts, end = itertools.accumulate(map(room, one.tensors.values()), initial=0)
    memory, wanted = torch.zeros(end, dtype=torch.uint8), one.copy().run(getattr(kernels, op))
    packed = {name: placed(memory, at, x) for at, (name, x) in zip(starts, one.tensors.items(), strict=True)}

    assert agree(one.changed(packed).run(getattr(kernels, op)), wanted, junk_of(wanted))


@on_every_operation
def test_outputs_are_returned_or_allocated_and_no_input_changes(kernels, op):
    for one in both_examples(op):
        given, bare = one.copy(), one.copy().without_outputs()
        wanted = given.run(getattr(kernels, op))
        changed = [name for name, tensor in one.tensors.items() if not gate.same_bits(tensor, given.arguments[name])]

        assert changed == one.written and all(wanted[name] is given.arguments[name] for name in wanted)
        assert agree(bare.run(getattr(kernels, op)), wanted, junk_of(wanted))


@on_every_operation
def test_no_gradient_is_recorded_and_autocast_changes_nothing(kernels, op):
    for one, other_dtype in zip(both_examples(op), (torch.float16, torch.bfloat16), strict=True):
        wanted = one.copy().run(getattr(kernels, op))
        learnt = {name: torch.nn.Parameter(x) for name, x in one.tensors.items() if x.is_floating_point()}
        with torch.autocast("cpu", other_dtype):
            found = one.changed(learnt).without_outputs().run(getattr(kernels, op))

        assert agree(found, wanted, junk_of(wanted))
        assert not any(x.requires_grad for name, x in found.items() if x is not learnt.get(name))


@pytest.mark.parametrize("device", DEVICES)
@on_every_operation
def test_a_step_with_no_rows_gives_empty_results_and_writes_nothing(kernels, op, device):
    none = {name: resized(size, lambda _: 0) for name, size in SIZES[op].items() if name in BATCHED}
    for one in (one.copy(device) for one in both_examples(op, **none)):
        found = one.copy().without_outputs().run(getattr(kernels, op))

        assert agree(found, {name: one.arguments[name] for name in one.written}, {})
