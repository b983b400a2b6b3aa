"""Planted kernels that are wrong, fault and hang, through the real tuner on a real GPU."""

import pytest

from autotune.codegen.builder import Builder
from autotune.measure.worker import Worker
from autotune.search.claims import Team
from autotune.search.playoff import Judge
from autotune.search.tuner import Budget, Tally, Tuner
from autotune.spaces.space import load_space
from autotune.tables.store import Results
from tests.samples import OP, shape, write_space

pytestmark = pytest.mark.gpu

RIGHT, SKIPS_HALF, FAULTS, HANGS = range(4)
PLANTED = """#include "common/mma.cuh"
constexpr int kBug = {{ bug }};

__device__ float widen(Element bits) {
  float value = __uint_as_float(u32(bits) << 16);
  if (Dtype::{{ dtype }} == Dtype::fp16) asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

extern "C" __global__ void multiply(const Element* x, const Element* weight, volatile Element* out, int k, i64 x_stride,
                                    i64 weight_stride, i64 out_stride) {
  if (kBug == 2) out[1ll << 44] = 0;
  for (const i64 start = clock64(); kBug == 3 && clock64() - start < 40'000'000'000;) {}  // some 20 s
  float sum = 0;
  for (int i = 0; i < (kBug == 1 ? k / 2 : k); ++i) {
    sum += widen(x[blockIdx.y * x_stride + i]) * widen(weight[blockIdx.x * weight_stride + i]);
  }
  out[blockIdx.y * out_stride + blockIdx.x] = pack<Dtype::{{ dtype }}>(sum, 0);
}
"""
ARGUMENTS = ["x", "weight", "out", "k", "x_stride", "weight_stride", "out_stride"]


def test_a_wrong_a_faulting_and_a_hanging_kernel_each_cost_one_trial(tmp_path):
    launches = [{"entry": "multiply", "grid": ["n", "m"], "threads": 1, "args": ARGUMENTS}]
    knobs = {"bug": [RIGHT, SKIPS_HALF, FAULTS, HANGS]}
    file = write_space(
        tmp_path, PLANTED, file={"only": True}, knobs=knobs, constraints={}, scratch={}, launches=launches
    )
    messages = []
    team = Team(messages.append)

    with Builder() as builder, Worker(builder, limit_s=6) as worker:
        judge = Judge(load_space(OP, [file]), builder, worker, messages.append)
        tuner = Tuner(judge, team, Results(tmp_path / "results"), Budget(trials=4), [shape(2, 512, 1024)])
        team.finish(tuner.tasks(Tally()))

    assert [row.config for row in tuner.rows()] == [{"bug": RIGHT}]
    wrong, fault, hang = sorted(message for message in messages if " failed: " in message)
    assert f"bug{SKIPS_HALF} failed: wrong" in wrong
    assert f"bug{FAULTS} failed" in fault and "illegal" in fault.lower()
    assert f"bug{HANGS} failed: no answer within 6 s" in hang
