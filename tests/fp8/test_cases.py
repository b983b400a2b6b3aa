"""Every hard case on the CPU reference, on the Triton kernels in the interpreter, and on each variant on a GPU."""

import pytest
import torch

from autotune.measure import gate
from autotune.measure.pinned import pinned
from autotune.runtime.reference.codes import quantized
from tests.covering import space_of
from tests.fp8 import cases
from tests.fp8.cases import CASES, OP, PROBLEM, Trial, odd_sizes_addresses_and_strides_are_honoured, whole_numbers
from tests.fp8.interpreted import run_case
from tests.kernels.test_gpu_kernels import late_copier

SPACE = space_of(OP)
FORMS = SPACE.op.forms
WITH_MISALIGNED = [*CASES, odd_sizes_addresses_and_strides_are_honoured]
QUANTISING_INSIDE = SPACE.candidate("portable", {"tile_m": 32, "tile_n": 128, "apart": 0, "warps": 4, "stages": 3})


@pytest.mark.parametrize("case", WITH_MISALIGNED)
def test_the_reference(kernels, case):
    for form in FORMS:
        case(Trial(kernels.fp8_block_gemm, "cpu", form))


@pytest.mark.parametrize("case", WITH_MISALIGNED)
def test_in_the_interpreter(process, tmp_path, case):
    """It does not round to bf16 as a GPU does, so it gets the fp16 forms. With no candidate, the fallbacks run."""
    runs = [(None, FORMS[3]), (None, FORMS[1]), (QUANTISING_INSIDE, FORMS[1])]
    if case is cases.each_scale_counts_once_along_a_k_that_goes_round_every_ring:
        del runs[1:]  # it is slow, and all three have the same loop
    for candidate, form in runs if case in CASES else runs[:2]:
        process.call(120, run_case, case, candidate, form, tmp_path)


def real_sizes_pass_the_gate(trial):
    """The second has several tiles for each SM, and several bands."""
    for m, n, k in [(16, 2112, 7168), (4300, 2112, 1296)]:
        gate.verify(PROBLEM, trial.function, {"m": m, "n": n, "k": k} | trial.form, trial.device)


def offsets_beyond_32_bits_reach_the_far_rows(trial):
    """All the tensors are columns of one buffer. The weight's two rows of scales are its first and its last."""
    buffer = torch.empty(144, 2**25 + 16, dtype=torch.uint8, device=trial.device)
    starts = {"x": 0, "weight": 512, "out": 1024, "x_scale": 1536, "weight_scale": 2048}

    def far(name, tensor):
        columns = buffer[:: 143 if name == "weight_scale" else 1, starts[name] :].view(tensor.dtype)
        return columns[:, : tensor.shape[1]].copy_(tensor)

    trial.require_exact(whole_numbers(144, 144, 256), far)


def calls_on_several_streams_share_nothing(trial):
    operands, streams = [whole_numbers(16, 272, 4096) for _ in range(4)], [torch.cuda.Stream() for _ in range(4)]
    calls = [trial.put(own) for own in operands]
    torch.cuda.synchronize()
    for stream, given in zip(streams, calls, strict=True):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(5_000_000)  # so that the calls queue up, and then run together
            trial.function(**given)
    torch.cuda.synchronize()
    for own, given in zip(operands, calls, strict=True):
        trial.require(given["out"], own.product())


def a_graph_still_replays_after_a_larger_call_and_its_capture(trial):
    small, large = (trial.put(whole_numbers(m, 64, 1024)) for m in (8, 300))
    graphs, later = [torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()], whole_numbers(8, 64, 1024)
    for graph, given in zip(graphs, (small, large), strict=True):
        trial.function(**given)
        with torch.cuda.graph(graph):
            trial.function(**given)
    for name, tensor in trial.put(later).items():
        small[name].copy_(tensor)

    graphs[1].replay(), graphs[0].replay()

    trial.require(small["out"], later.product())


@pytest.fixture
def trials(gpu_kernels, variant):
    def each():
        for folder, form in gpu_kernels(OP, variant) or pytest.skip("not for this card"):
            print(folder.joinpath("plan.py").read_text().splitlines()[0], form)  # shown on a failure
            yield Trial(pinned(OP, folder, dirty_scratch=True), "cuda", form)

    return each()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        *CASES,
        real_sizes_pass_the_gate,
        offsets_beyond_32_bits_reach_the_far_rows,
        calls_on_several_streams_share_nothing,
        a_graph_still_replays_after_a_larger_call_and_its_capture,
    ],
)
@pytest.mark.parametrize("variant", SPACE.variants)
def test_on_a_gpu(trials, variant, case):
    for trial in trials:
        if (variant, case) == ("wgmma", cases.a_last_tile_of_eight_rows_is_computed):
            with pytest.raises(gate.Wrong, match="rows_in_sixteens"):
                case(trial)
        else:
            case(trial)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", SPACE.variants)
def test_nothing_is_read_or_written_before_the_previous_kernel_ends(trials, builder):
    """Each tensor in turn is written late. Even a static weight's scales may be."""
    late_copy, operands = late_copier(builder), whole_numbers(8, 64, 512)
    for trial in trials:
        given = trial.put(operands)
        for name, target in given.items():
            source, static_weight = trial.put(operands)[name], name != "weight"
            trial.function(**given, static_weight=static_weight)  # binds it, so that the launch below is prompt
            gate.poison(target)
            late_copy(target.data_ptr(), source.data_ptr(), source.nbytes // 2, 2_000_000)
            trial.require(trial.function(**given, static_weight=static_weight), operands.product())


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.* is not tuned for")
def test_the_package_serves_misaligned_tensors_and_more_tiles_than_a_grid_axis_holds(kernels):
    for trial in (Trial(kernels.fp8_block_gemm, "cuda", form) for form in FORMS):
        odd_sizes_addresses_and_strides_are_honoured(trial)
        trial.require_exact(whole_numbers(65536 * 64 + 1, 8, 16))


@pytest.mark.gpu
def test_the_gates_answer_rounds_x_on_a_gpu_as_on_the_cpu():
    x = torch.randn(64, 7168).bfloat16()
    for there, here in zip(quantized(x.cuda(), ue8m0=False), quantized(x, ue8m0=False), strict=True):
        assert gate.same_bits(there.cpu(), here)
