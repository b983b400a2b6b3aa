"""Top-k's CUDA kernel on the CPU. A child runs it, as a wild access ends it."""

import itertools
import shutil

import pytest
import torch

from autotune.ops.mla_decode.lengths import TURNS
from autotune.ops.topk_indices.problem import KINDS
from autotune.process import Child
from autotune.runtime.reference.topk import topk
from autotune.spaces.space import Candidate
from tests.covering import covering
from tests.emulator import Emulator
from tests.interpreter import Interpreted
from tests.ops.sparse.cases import CASES
from tests.samples import H100
from tests.tensors import ints

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")

OP = "topk_indices"
GRADED = [candidate for candidate, _ in covering(OP, "graded", H100)]


def graded(threads, blocks):
    """With the least room and the shortest shared row, so that short rows reach every path."""
    knobs = dict(threads=threads, vectors=2, run_length=32, blocks=blocks, alone=4096, held=32768, early=1, once=0)
    return Candidate("graded", tuple(knobs.items()))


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


@pytest.mark.parametrize("candidate", GRADED, ids=str)
@pytest.mark.parametrize("case", [case for op, case in CASES if op == OP])
def test_the_hard_cases(child, tmp_path, case, candidate):
    child.call(120, run_case, case, candidate, tmp_path)


@pytest.mark.parametrize("blocks", [1, 4])
@pytest.mark.parametrize("kind", list(KINDS)[:TURNS])
def test_graded_reads_a_row_once(child, tmp_path, kind, blocks):
    for length, k in [(2100, 2048), (3000, 2048), (5000, 2048), (8192, 2048), (32768, 2048), (32768, 512)]:
        reads = child.call(120, reads_of_each_score, graded(256, blocks), kind, length, k, tmp_path, 16)

        ends, samples = 256 * blocks, 128 * (blocks if length > 4096 else 1)
        assert round(16 * reads * length) == 16 * (length + ends + samples), (length, k)


def differences_from_the_reference(candidate, lengths, k, page_size, folder):
    """Every length with every kind of score. The starts and the odd stride give every alignment, and junk would win."""
    torch.manual_seed(0)
    rows, width = list(itertools.product(lengths, KINDS)), max(lengths) + 7
    logits = torch.full((len(rows), width | 1), torch.inf)[:, :width]
    starts = torch.randint(8, (len(rows),), dtype=torch.int32)
    for scores, start, (length, kind) in zip(logits, starts, rows, strict=True):
        scores[start : start + length] = KINDS[kind](torch.randn(1, length))
    ends = starts + ints("cpu", *(length for length, _ in rows))
    table = torch.randint(-1, 999, (len(rows), width // page_size + 1), dtype=torch.int32) if page_size else None
    out, expected = torch.full((2, len(rows), k + 3), -7, dtype=torch.int32)
    topk(logits, ends, starts, table, None, expected[:, :k], page_size or 1)

    function = Interpreted(folder, candidate, card=Emulator).topk_indices
    function(logits, ends, k, starts=starts, block_table=table, page_size=page_size or 1, out=out[:, :k])

    return [row for row, differs in zip(rows, (out != expected).any(1), strict=True) if differs]


@pytest.mark.parametrize("candidate", GRADED, ids=str)
@pytest.mark.parametrize(("k", "page_size"), [(1, 3), (2048, None), (4096, 48)])
def test_graded_is_exact_near_k_and_where_a_cluster_starts_to_share(child, tmp_path, candidate, k, page_size):
    alone = dict(candidate.settings)["alone"]
    lengths = [k, k + 1, k + 2, k + 5, k + 513, alone, alone + 1, 16385]

    assert not child.call(300, differences_from_the_reference, candidate, lengths, k, page_size, tmp_path)


@pytest.mark.parametrize("blocks", [1, 2])
def test_graded_is_exact_where_a_row_outgrows_the_room(child, tmp_path, blocks):
    lengths = [blocks * length for length in (32797, 32800, 32801, 32805, 65600, 70001)]

    assert not child.call(300, differences_from_the_reference, graded(256, blocks), lengths, 2047, 64, tmp_path)
