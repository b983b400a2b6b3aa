"""The adapters' own logic, against small CPU stand-ins with the peers' interfaces. On a GPU, the installed peers."""

import sys
from types import SimpleNamespace

import pytest
import torch

from autotune.bench.peers import Peer, peers_for
from autotune.ops.problem import problem, timing_inputs

PEERS = {peer.name: peer for op in ("mla_decode", "qkv_a_gemm") for peer in peers_for(op)}
E4M3 = torch.float8_e4m3fn


def peer_of(op, name):
    return next(peer for peer in peers_for(op) if peer.name == name)


def test_an_operation_that_no_peer_has_gets_none():
    assert peers_for("append_mla") == []


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (None, "not installed"),
        ("import a_part_of_it", "ModuleNotFoundError: No module named 'a_part_of_it'"),
        ("raise OSError('undefined symbol\\nand advice')", "OSError: undefined symbol"),
        ("", None),
    ],
)
def test_a_peer_says_why_it_cannot_be_imported(tmp_path, monkeypatch, source, reason):
    if source is not None:
        (tmp_path / "some_peer.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)

    assert Peer("some", "some-peer", lambda: None, "some_peer").missing() == reason
    sys.modules.pop("some_peer", None)


@pytest.mark.parametrize(
    ("m", "n", "dtype", "served"),
    [(16, 2112, torch.bfloat16, True), (17, 2112, torch.bfloat16, False), (1, 576, torch.bfloat16, False),
     (1, 2112, torch.float16, False)],
)  # fmt: skip
def test_the_fused_gemm_is_called_only_at_its_one_shape(monkeypatch, m, n, dtype, served):
    library = SimpleNamespace(dsv3_fused_a_gemm=lambda x, weight, out: out.fill_(len(weight)))
    monkeypatch.setitem(sys.modules, "sgl_kernel", library)
    monkeypatch.setenv("TRTLLM_ENABLE_PDL", "0")

    call = PEERS["dsv3_fused_a_gemm"].prepare(x=torch.empty(m, 7168, dtype=dtype), weight=torch.empty(n, 7168), out=0)

    assert torch.equal(call(), torch.full((m, n), 7168, dtype=dtype)) if served else call is None


def step(table=(0, 1), lengths=(5, 7), page_size=64, **more):
    tensors = {"q": torch.randn(2, 1, 4, 576).bfloat16(), "kv_cache": torch.zeros(2, page_size, 576).bfloat16()}
    indices = {"block_table": torch.tensor(table).int()[:, None], "seq_lens": torch.tensor(lengths).int()}
    return tensors | indices | {"softmax_scale": 0.1} | more


def test_flashinfer_plans_once_for_equal_tables_and_lengths_and_has_one_scratch(monkeypatch):
    scratches = []

    def wrapper(scratch, backend):
        scratches.append(scratch)
        return SimpleNamespace(plan=lambda *_, **__: None, run=lambda latent, *_: latent.clone())

    library = SimpleNamespace(mla=SimpleNamespace(BatchMLAPagedAttentionWrapper=wrapper))
    monkeypatch.setitem(sys.modules, "flashinfer", library)
    steps = [step(), step(), step(table=(1, 0)), step(lengths=(5, 8))]

    calls = [PEERS["FlashInfer"].prepare(**tensors) for tensors in steps]

    assert (len(scratches), len({scratch.data_ptr() for scratch in scratches})) == (3, 1)
    assert all(torch.equal(call(), tensors["q"][..., :512]) for call, tensors in zip(calls, steps, strict=True))
    del calls
    PEERS["FlashInfer"].prepare(**step())
    assert len(scratches) == 4


def test_flashinfer_is_given_only_the_pages_that_hold_keys(monkeypatch):
    planned = []
    wrapper = SimpleNamespace(plan=lambda *arguments, **_: planned.extend(arguments))
    library = SimpleNamespace(mla=SimpleNamespace(BatchMLAPagedAttentionWrapper=lambda *_, **__: wrapper))
    monkeypatch.setitem(sys.modules, "flashinfer", library)

    PEERS["FlashInfer"].prepare(**step(lengths=(64, 65), block_table=torch.arange(6).int().view(2, 3)))

    assert [one.tolist() for one in planned] == [[0, 1, 2], [0, 1, 3], [0, 3, 4], [64, 65]]


@pytest.mark.parametrize("kv_scale", [0.5, torch.tensor(0.5)], ids=["host", "device"])
def test_flash_mla_gets_an_e4m3_query_and_the_caches_scale(monkeypatch, kv_scale):
    def attend(q, cache, table, lengths, width, plan, descale_k, **_):
        return [(q.dtype, cache.dtype, cache.shape, plan.num_splits, descale_k.tolist())]

    library = SimpleNamespace(
        get_mla_metadata=lambda: (SimpleNamespace(), None),
        get_mla_decoding_metadata=lambda lengths, rows, *_, **__: (None, rows),
        flash_mla_with_kvcache=attend,
    )
    monkeypatch.setitem(sys.modules, "flash_mla", library)

    call = PEERS["FlashMLA"].prepare(**step(kv_cache=torch.zeros(2, 64, 576, dtype=torch.uint8), kv_scale=kv_scale))

    assert call() == (torch.float8_e4m3fn, torch.float8_e4m3fn, (2, 64, 1, 576), 4, [0.5])
    assert PEERS["FlashMLA"].prepare(**step(page_size=16)) is None


DECODE = {"heads": 16, "q_len": 2, "batch": 3, "kv_len": 512, "page_size": 64, "dtype": "bf16", "kv_dtype": "bf16"}
E4M3_DECODE = DECODE | {"heads": 8, "kv_dtype": "fp8"}
SPARSE = {"heads": 8, "tokens": 3, "k": 2048, "dtype": "bf16", "kv_dtype": "fp8"}


@pytest.fixture
def hoppers_flashinfer(monkeypatch):
    """Its kernels give the first 512 channels of their query, times the scale that they were told."""

    def wrapper(scratch, backend, fp8q_backend):
        def plan(*_, causal, q_data_type, kv_data_type, **__):
            assert (fp8q_backend, causal, q_data_type, kv_data_type) == ("specialized", True, E4M3, E4M3)

        def run(latent, rope, keys, rope_keys, ckv_scale, kpe_scale):
            assert (latent.dtype, keys.dtype, type(ckv_scale), kpe_scale) == (E4M3, E4M3, float, ckv_scale)
            return latent.float() * ckv_scale

        return SimpleNamespace(plan=plan, run=run)

    def sparse(q, kv, indices, lengths, scratch, sm_scale, backend):
        assert (kv.dtype, indices.shape, lengths.shape, backend) == (torch.uint8, (3, 1, 2048), (3,), "specialized")
        return q[..., :512] * sm_scale

    kernels = SimpleNamespace(BatchMLAPagedAttentionWrapper=wrapper, sparse_mla_decode_sm90=sparse)
    monkeypatch.setitem(sys.modules, "flashinfer", SimpleNamespace(mla=kernels))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))


@pytest.mark.parametrize("q_len", [1, 6])
def test_flashinfer_gets_an_e4m3_query_and_a_scale_on_the_host(hoppers_flashinfer, q_len):
    given = timing_inputs(problem("mla_decode"), E4M3_DECODE | {"q_len": q_len}, "cpu", 0)

    out = PEERS["FlashInfer e4m3"].prepare(**given)()

    assert torch.equal(out, given["q"][..., :512].to(E4M3).float() * given["kv_scale"])


def test_flashinfers_sparse_kernel_gets_each_token_as_a_sequence(hoppers_flashinfer):
    given = timing_inputs(problem("sparse_mla"), SPARSE, "cpu", 0)

    out = peer_of("sparse_mla", "FlashInfer").prepare(**given)()

    assert torch.equal(out, given["q"][..., :512] * given["softmax_scale"])


@pytest.mark.parametrize(
    ("op", "name", "shape", "changes"),
    [
        ("mla_decode", "FlashInfer e4m3", E4M3_DECODE, dict(q_len=7, batch=129, kv_len=1, page_size=32)),
        ("sparse_mla", "FlashInfer", SPARSE, dict(tokens=65, k=1024)),
    ],
)
def test_flashinfers_kernels_for_hopper_decline_all_else(hoppers_flashinfer, monkeypatch, op, name, shape, changes):
    def prepared(**change):
        return peer_of(op, name).prepare(**timing_inputs(problem(op), shape | change, "cpu", 0))

    for key, value in (changes | {"heads": 16, "dtype": "fp16", "kv_dtype": "bf16"}).items():
        assert prepared(**{key: value}) is None, key
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (10, 0))
    assert prepared() is None


GPU_CASES = [
    *(
        ("qkv_a_gemm", peer.name, {"m": 8, "n": 2112, "k": 7168, "dtype": "bf16"}, 0.01)
        for peer in peers_for("qkv_a_gemm")
    ),
    *(("mla_decode", peer.name, DECODE, 0.01) for peer in peers_for("mla_decode") if "e4m3" not in peer.name),
    ("mla_decode", "FlashMLA", DECODE | {"kv_dtype": "fp8"}, 0.1),  # its query and its weights have 4 bits
    ("mla_decode", "FlashInfer e4m3", E4M3_DECODE, 0.1),
    ("sparse_mla", "FlashInfer", SPARSE, 0.01),
]


@pytest.mark.gpu
@pytest.mark.parametrize(("op", "name", "shape", "most_error"), GPU_CASES)
def test_an_installed_peer_computes_what_we_do(op, name, shape, most_error):
    if reason := (peer := peer_of(op, name)).missing():
        pytest.skip(f"{name}: {reason}")
    inputs = timing_inputs(problem(op), shape, "cuda", 0)

    out, answer = peer.prepare(**inputs)(), problem(op).expected(inputs)["out"].value

    assert (out.float() - answer).norm() < most_error * answer.norm()
