"""What DeepSeek-V3's layer launches on an H100, by the shipped tables. No kernel runs."""

import random
import re

import pytest
import torch

from autotune.runtime.dispatch import Dispatcher
from autotune.runtime.layer import FUSED, OPERATIONS
from autotune.runtime.layer.kernels import Kernels
from autotune.runtime.layer.module import Layer
from autotune.runtime.layer.rows import DecodeRow, LayerRows, SwitchRow
from autotune.runtime.selection import GONE, Group, Row, UntunedWarning
from tests.layer.models import checkpoint, config_of, quantized
from tests.layer.recorded import Unbacked, shipped_dispatchers
from tests.samples import H100

CONFIG = config_of("deepseek-v3", num_attention_heads=16)
KEY = dict(n=704, k=192, heads=16, nope=128, value=128, weights="bf16", dtype="bf16", kv_dtype="bf16")
SWITCHES = {H100: [LayerRows(KEY, switches=[SwitchRow(2048, 256), SwitchRow(32768, 384)])]}

START, PASS = "product layer_prepare product layer_rows", "gather_mla product mla_prefill"
ABSORBED = f"{START} product mla_decode product layer_rows product"
LOOSE_PASS, DECODES = "layer_expand mla_prefill", "layer_absorb mla_decode layer_absorb product"


@pytest.fixture(scope="module")
def dispatchers(tmp_path_factory):
    return shipped_dispatchers(OPERATIONS, tmp_path_factory)


class Rig:
    def __init__(self, dispatchers, fp8=False):
        self.card, self.traces = Unbacked(), []
        weights = checkpoint(CONFIG, torch.bfloat16)
        self.layer = Layer.from_state_dict(CONFIG, quantized(weights)[0] if fp8 else weights)
        self.layer.kernels = Kernels(dispatchers, SWITCHES, lambda device: self.traces.append(device) or self.card)
        self.folders = {one.kernels: op for op, one in dispatchers.items()}

    def operations(self, counts, positions=163840, **options):
        """In order, with one word for all of an operation's launches. Projections and absorb products are alike."""
        self.card.launches.clear()
        hidden, cache = (torch.empty(size, dtype=torch.bfloat16) for size in ((sum(counts), 192), (8, 64, 576)))
        sizes = (len(counts), positions // 64), len(counts) + 1, len(counts)
        indices = (torch.empty(size, dtype=torch.int32) for size in sizes)
        self.layer(hidden, cache, *indices, **{"max_seqlen_q": max(counts), **options})
        kernels = (kernel for _, kernel, *_ in self.card.launches)
        firsts = (one for one in kernels if one == "cublas" or not self._follows(one))
        names = ("gemm" if one == "cublas" else self._operation(one) for one in firsts)
        return " ".join("product" if "gemm" in name or "mla_gen" in name else name for name in names)

    def _operation(self, cubin):
        return next(self.folders[folder] for folder in cubin.parents if folder in self.folders)

    def _follows(self, cubin):
        is_merge = cubin.stem.startswith("merge") and self._operation(cubin) != "merge_states"
        return is_merge or cubin.stem == "sort_sequences"


@pytest.fixture
def rig(dispatchers):
    return Rig(dispatchers)


MIXED = [1] * 32 + [512]


def chunks(count):
    return f"{START} {PASS}{f' {PASS} merge_states' * count} product"


@pytest.mark.parametrize(
    ("counts", "options", "wanted"),
    [
        ([1] * 32, {}, ABSORBED),
        ([1] * 3 + [0] * 29, {}, ABSORBED),
        ([4] * 32, {}, ABSORBED),
        ([8] * 3 + [0] * 29, {}, ABSORBED),
        ([128], {"max_seq_len": 32768}, ABSORBED),
        ([512] * 8, {"max_seq_len": 512}, chunks(0)),
        ([512] * 8, {"max_total_len": 4096}, chunks(0)),
        ([512] * 8, {"positions": 512}, chunks(0)),
        ([900, 3, 40], {"max_total_len": 943}, chunks(0)),
        ([2048], {"max_seq_len": 32768}, chunks(0)),
        ([2048, 1500], {"max_seq_len": 65536}, chunks(2)),
        ([2048] * 4, {"max_seq_len": 131072}, chunks(8)),
        (MIXED, {"form": "expanded", "max_total_len": 135168}, chunks(3)),
        (MIXED, {"form": "absorbed"}, ABSORBED),
        ([1, 1, 9], {"batch_invariant": True}, ABSORBED),
    ],
)
def test_a_batch_of_one_kind_pays_nothing_for_the_other(rig, counts, options, wanted):
    assert rig.operations(counts, **options) == wanted


@pytest.fixture(scope="module")
def fusing(dispatchers, tmp_path_factory):
    return dispatchers | shipped_dispatchers(FUSED, tmp_path_factory)


@pytest.mark.filterwarnings("ignore:fp8_block_gemm at .* is not tuned")
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("counts", [[1], [5], [1] * 33, [2, 0, 1] * 20, [8] * 64])
def test_a_step_with_no_row_launches_nothing_only_to_move_or_quantize(fusing, counts, fp8):
    rig = Rig(fusing, fp8)
    wanted = "product layer_q_norm product layer_gen_pre mla_decode layer_gen_post product"

    found = rig.operations(counts)

    quantizes_hidden = rig.card.launches[0][1] != "cublas" and rig.card.launches[0][1].stem == "quantize"
    assert found == "product " * quantizes_hidden + wanted


@pytest.mark.parametrize(
    ("counts", "options"), [([1] * 4, {"batch_invariant": True}), ([3] * 171, {"form": "absorbed"})]
)
def test_an_invariant_call_and_a_very_large_one_fuse_nothing(fusing, counts, options):
    assert Rig(fusing).operations(counts, **options) == ABSORBED


def test_a_projection_whose_own_kernel_takes_only_16_bits_gets_those(fusing):
    product, key = fusing["fp8_block_gemm"], {"n": 192, "k": 2048, "dtype": "bf16", "x_dtype": "fp8"}
    own = product.catalog._replace(own={H100: [Group(key, [Row({"m": 64}, GONE)])]})
    rig = Rig(fusing | {"fp8_block_gemm": Dispatcher(product.op, own, product.kernels)}, fp8=True)

    with pytest.warns(UntunedWarning) as warned:
        rig.operations([1] * 40)

    forms = {re.search(r"n=(\d+),.*x_dtype=(\w+)", str(one.message)).groups() for one in warned}
    assert forms == {("704", "bf16"), ("3072", "fp8"), ("192", "bf16")}


@pytest.mark.parametrize("rows", [[], [DecodeRow(1, 64, 1 << 20, {"pre": "", "post": ""})]])
def test_a_buffer_that_is_not_dense_is_served_without_fusion(fusing, rows):
    rig = Rig(fusing)
    rig.layer.kernels.catalog = {H100: [LayerRows(KEY, rows)]}
    assert "layer_gen_pre" in rig.operations([1] * 40)
    rig.layer.kv_b = rig.layer.kv_b.new_empty(len(rig.layer.kv_b), 520)[:, :512]
    assert rig.operations([1] * 40) == ABSORBED


@pytest.mark.parametrize(
    ("counts", "decode_len", "prefills", "wanted", "launches"),
    [
        (MIXED, 1, 4096, f"{START} {PASS} {DECODES}", 14),
        ([4] * 32 + [200], 4, 200, f"{START} {PASS} {DECODES}", 13),
        ([1] * 32 + [40], 1, 4000, f"{START} decode_groups {DECODES}", 10),
        ([1] * 32 + [8], 1, 8, f"{START} {PASS} {DECODES}", 13),
        ([1, 200, 200], 1, 400, f"{START} {PASS} {DECODES}", 12),  # its prefill's kernel sorts nothing
        ([1] * 32, 1, 0, ABSORBED, 10),
        ([512, 300], 0, 5000, chunks(0), 9),
        ([4096], 1, 4096, chunks(0), 9),
    ],
)
def test_a_call_that_is_told_its_split_has_tight_sizes(rig, counts, decode_len, prefills, wanted, launches):
    assert rig.operations(counts, max_seq_len=4096, decode_seqlen_q=decode_len, max_prefill_total=prefills) == wanted
    assert len(rig.card.launches) == launches and max(rig.card.allocations) < 100 << 20


def test_a_mixed_batch_makes_room_only_for_what_can_be_a_long_chunk(rig):
    found = rig.operations(MIXED, max_seq_len=6144, max_total_len=135168)
    assert (
        found == f"{START} {LOOSE_PASS} decode_groups {DECODES}"
        and max(rig.card.allocations) < (3 * 6144 + 2048) * 8192 + (13 << 20)  # with prefill's parts
    )
    assert any("few_rows" in str(kernel) for _, kernel, *_ in rig.card.launches)  # its decodes are not padded


def test_a_weight_that_is_not_aligned_is_served_too(rig):
    rig.layer.kv_b = rig.layer.kv_b.new_empty(rig.layer.kv_b.numel() + 1)[1:].view_as(rig.layer.kv_b)
    assert rig.operations(MIXED, max_seq_len=1024) == chunks(0)


@pytest.mark.parametrize("positions", [1 << 15, 163840, 1 << 20])
def test_the_launches_do_not_grow_with_the_table(rig, positions):
    idle = f" {LOOSE_PASS} merge_states" * 4
    assert rig.operations([512] * 8, positions) == f"{START} {PASS}{idle} decode_groups {DECODES}"
    assert rig.operations([512], positions) == f"{START} {LOOSE_PASS} decode_groups {DECODES}"


@pytest.mark.parametrize("is_told", [True, False])
def test_the_steps_of_a_server_need_few_traces(rig, is_told):
    draw = random.Random(0)
    for _ in range(400):
        chunks = [draw.choice([draw.randint(2, 300), draw.randint(2, 4000)]) for _ in range(draw.randint(1, 3))]
        lengths = [count + draw.choice([0, draw.randint(0, 8000)]) for count in chunks]
        told = dict(decode_seqlen_q=1, max_prefill_total=sum(lengths)) if is_told else {}
        rig.operations([1] * draw.randint(0, 128) + chunks, max_seq_len=max(*lengths, draw.randint(1, 9000)), **told)
    assert len(rig.traces) <= (12 if is_told else 20)  # with no bound on the prefills, the passes vary too
