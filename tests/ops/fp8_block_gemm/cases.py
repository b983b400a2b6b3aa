"""The hard cases of fp8_block_gemm. The CPU reference, the interpreted kernels and the GPU must all pass them.

Most use small whole numbers under exact scales, which even Hopper's short e4m3 accumulator adds with no error.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from autotune.measure import gate
from autotune.ops.problem import problem
from autotune.runtime.tensors import DTYPES

OP, E4M3 = "fp8_block_gemm", torch.float8_e4m3fn
PROBLEM = problem(OP)
CASES = []


def case(function):
    CASES.append(function)
    return function


class Operands(NamedTuple):
    """In float32 on the CPU. `x` and `weight` are codes."""

    x: Tensor
    x_scale: Tensor
    weight: Tensor
    weight_scale: Tensor

    def real_x(self):
        return self.x * self.x_scale[:, torch.arange(self.x.shape[1]) // 128]

    def product(self):
        rows, columns = (torch.arange(size) // 128 for size in self.weight.shape)
        return self.real_x().double() @ (self.weight * self.weight_scale[rows][:, columns]).double().T


def whole_numbers(m, n, k):
    """Each block of x holds 448 and has a power of two for its scale, so quantising the real values gives it back."""
    x, blocks = 64.0 * torch.randint(-7, 8, (m, k)), -(-k // 128)
    x[:, ::128] = 448
    x_scale, weight_scale = 2.0 ** torch.randint(-10, -6, (m, blocks)), torch.randint(1, 8, (-(-n // 128), blocks)) / 8
    return Operands(x, x_scale, torch.randint(-2, 3, (n, k)).float(), weight_scale)


class Trial(NamedTuple):
    function: object
    device: str
    form: dict

    @property
    def dtype(self):
        return DTYPES[self.form["dtype"]]

    def put(self, operands):
        """The arguments of a call, with an output full of NaN."""
        given = operands._asdict() | {"x": operands.x.to(E4M3), "weight": operands.weight.to(E4M3)}
        if self.form["x_dtype"] != "fp8":
            given["x"] = operands.real_x().to(self.dtype)
            del given["x_scale"]
        given["out"] = torch.full((len(operands.x), len(operands.weight)), torch.nan, dtype=self.dtype)
        return {name: tensor.to(self.device, copy=True) for name, tensor in given.items()}

    def require(self, out, answer):
        torch.testing.assert_close(out.cpu(), answer.to(self.dtype), rtol=0, atol=0)

    def require_exact(self, operands, change=lambda name, tensor: tensor, **options):
        given = {name: change(name, tensor) for name, tensor in self.put(operands).items()}
        self.require(self.function(**given, **options), operands.product())


@case
def partial_blocks_are_computed_with_their_own_scales(trial):
    for sizes in [(1, 16, 16), (7, 272, 400), (65, 144, 144)]:
        trial.require_exact(whole_numbers(*sizes))


@case
def a_last_tile_of_eight_rows_is_computed(trial):
    """The wgmma variant refuses it."""
    trial.require_exact(whole_numbers(9, 136, 272))


@case
def each_scale_counts_once_along_a_k_that_goes_round_every_ring(trial):
    trial.require_exact(whole_numbers(3, 16, 16400), static_weight=True)


@case
def scales_may_have_any_strides_and_codes_may_be_bytes(trial):
    """Every third value of a transposed buffer of NaN, and then one value for all."""

    def scattered(name, tensor):
        if name.endswith("scale"):
            return tensor.new_full((*tensor.T.shape, 3), torch.nan)[..., 1].T.copy_(tensor)
        return tensor.view(torch.uint8) if tensor.dtype == E4M3 else tensor

    def broadcast(name, tensor):
        return tensor[0, 0].expand_as(tensor) if name.endswith("scale") else tensor

    operands = whole_numbers(10, 144, 272)
    trial.require_exact(operands, scattered)
    operands.x_scale.fill_(2**-8), operands.weight_scale.fill_(0.375)
    trial.require_exact(operands, broadcast)


@case
def a_16_bit_x_is_rounded_as_quantize_fp8_rounds_it(trial):
    """The weight is the identity, so each output is one code times its scale. Ties show a scale that is 1 ulp off."""
    if trial.form["x_dtype"] == "fp8":
        return
    sizes = torch.tensor([0, 1e-6, 1e-3, 1e4 if trial.dtype == torch.float16 else 1e37, *[1] * 20])
    x = (torch.randn(24, 144).clamp(-5, 5) * sizes[:, None]).to(trial.dtype)
    x[4, :128], x[5, :128] = torch.arange(128) * 3.5, torch.arange(128) - 15
    given = trial.put(Operands(x.float(), torch.ones(24, 2), torch.eye(144), torch.ones(2, 2)))
    for ue8m0 in (False, True):
        answer = []
        for block in x.float().split(128, 1):
            scale = block.abs().amax(1, keepdim=True).clamp(min=1e-4) / 448
            scale = scale.double().log2().ceil().exp2().float() if ue8m0 else scale
            answer.append((block / scale).to(E4M3).float() * scale)
        trial.require(trial.function(**given, ue8m0=ue8m0), torch.cat(answer, 1))


@case
def an_infinity_or_nan_stays_in_its_own_row_and_column(trial):
    operands = whole_numbers(11, 48, 272)
    answer = operands.product()
    operands.x[10, -1], operands.x_scale[9, 1], operands.weight[47, 0] = torch.nan, torch.inf, torch.nan

    out = trial.function(**trial.put(operands), ue8m0=True)

    trial.require(out[:9, :47], answer[:9, :47])
    assert not out[9:].isfinite().any() and out[:, 47].isnan().all()


@case
def sums_beyond_the_range_of_fp16_cancel(trial):
    x, weight = torch.zeros(1, 1024), torch.full((16, 1024), 448.0)
    x[0, :8], x[0, 500], x[0, -8:] = 448, 448, -448
    trial.require_exact(Operands(x, torch.full((1, 8), 0.25), weight, torch.ones(1, 8)))


@case
def the_gate_is_passed(trial):
    """It runs twice, on slices with NaN between their rows, into outputs that hold NaN and old data."""
    gate.verify(PROBLEM, trial.function, {"m": 19, "n": 208, "k": 656} | trial.form, trial.device, gaps=True)


def odd_sizes_addresses_and_strides_are_honoured(trial):
    """Only the last fallback takes them."""

    def shifted(_, tensor):
        return gate.poison(tensor.new_empty(len(tensor), tensor.shape[1] + 3))[:, 1:-2].copy_(tensor)

    trial.require_exact(whole_numbers(17, 131, 259), shifted)
    trial.require_exact(whole_numbers(2, 16, 128), shifted)
