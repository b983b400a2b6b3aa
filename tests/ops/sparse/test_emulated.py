"""Top-k's CUDA kernels on the CPU, where one block takes a row. A child runs them, as a wild access ends it."""

import shutil

import pytest
import torch

from autotune.ops.topk_indices.problem import KINDS
from autotune.process import Child
from autotune.spaces.space import Candidate
from tests.covering import covering
from tests.emulator import Emulator
from tests.interpreter import Interpreted
from tests.ops.sparse.cases import CASES
from tests.samples import A100
from tests.tensors import ints

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")

OP = "topk_indices"
RADIX = Candidate("radix", (("threads", 512), ("items", 32), ("blocks", 1), ("segments", 1)))
SIEVES = [candidate for candidate, _ in covering(OP, "sieve", A100)]


@pytest.fixture(scope="module")
def child():
    child = Child()
    yield child
    child.stop()


def run_case(case, candidate, folder):
    case(Interpreted(folder, candidate, card=Emulator).topk_indices, "cpu", {})


def reads_of_each_score(candidate, kind, length, k, folder, rows=32):
    torch.manual_seed(0)
    package = Interpreted(folder, candidate, card=Emulator)
    package.topk_indices(KINDS[kind](torch.randn(rows, length)), ints("cpu", *[length] * rows), k)
    return package.card.words_loaded / (rows * length)


@pytest.mark.parametrize("candidate", [RADIX, *SIEVES], ids=str)
@pytest.mark.parametrize("case", [case for op, case in CASES if op == OP])
def test_the_hard_cases(child, tmp_path, case, candidate):
    child.call(120, run_case, case, candidate, tmp_path)


@pytest.mark.parametrize(("length", "k"), [(33_000, 2048), (131_072, 2048), (65_536, 512)])
def test_the_sieve_reads_a_long_row_once_where_radix_reads_it_three_times(child, tmp_path, length, k):
    reads = [
        child.call(120, reads_of_each_score, one, "the indexer's", length, k, tmp_path) for one in (RADIX, *SIEVES)
    ]

    assert reads[0] >= 3
    assert 1 <= min(reads[1:]) <= max(reads[1:]) < 1.15
