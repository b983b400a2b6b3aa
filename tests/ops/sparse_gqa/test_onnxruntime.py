"""The functions and the manual's recipes against ONNX Runtime's INT8 GroupQueryAttention, on the CPU."""

import re
from pathlib import Path

import pytest
import torch

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")

MANUAL = (Path(__file__).parents[3] / "docs/gqa.md").read_text()
RECIPES = {}
exec(re.search(r"```python\n(import torch\n.*?)```", MANUAL, re.DOTALL)[1], RECIPES)

HEADS, KV_HEADS, WIDTH, PAST, WINDOW, SCALE = 24, 2, 64, 40, 7, 0.125
INPUTS = (
    "query", "key", "value", "past_key", "past_value", "seqlens_k", "total_sequence_length", "cos_cache", "sin_cache",
    "position_ids", "attention_bias", "head_sink", "k_scale", "v_scale",
)  # fmt: skip


class Step:
    """Our cache after `tokens` new ones. Some of their quotients are exact halves, and some out of range."""

    def __init__(self, kernels, tokens, dtype=torch.float16, near_halves=False):
        torch.manual_seed(tokens)
        self.kernels, self.tokens, self.length = kernels, tokens, PAST + tokens
        self.q = torch.randn(1, tokens, HEADS, WIDTH).to(dtype)
        self.new = torch.randn(2, 1, tokens, KV_HEADS, WIDTH).to(dtype)
        scales = torch.empty(2, KV_HEADS, WIDTH).uniform_(0.002, 0.05)
        scales[..., :8], self.new[..., :8] = 1 / 32, (torch.arange(-4, 4) + 0.5) / 32
        if near_halves:
            scales[..., 8:40] = self.new[:, 0, 0, :, 8:40].abs() / (torch.arange(32, 64) + 0.5)
        self.scales = {"k_scale": scales[0], "v_scale": scales[1]}
        self.past = torch.randint(-128, 128, (2, 1, KV_HEADS, PAST, WIDTH), dtype=torch.int8)
        self.caches = torch.nn.functional.pad(self.past, (0, 0, 0, tokens))
        self.seq_lens = torch.tensor([self.length], dtype=torch.int32)
        kernels.append_kv_int8(*self.new, *self.caches, self.seq_lens, **self.scales)

    def ours(self, indices, causal=True):
        lengths = self.seq_lens if causal else None
        return self.kernels.sparse_gqa(
            self.q, *self.caches, indices, softmax_scale=SCALE, seq_lens=lengths, **self.scales
        )

    def selected(self, below):
        return torch.rand(1, self.tokens, below).topk(12).indices.int()

    def theirs(self, indices=None, sink=None, **attributes):
        """Their output and caches, with a mask that keeps `indices`."""
        rows = [tensor.float().flatten(2) for tensor in (self.q, *self.new)]
        given = dict(zip(INPUTS, (*rows, *self.past, self.seq_lens - 1, self.seq_lens[0]), strict=False))
        given |= {name: scale.flatten() for name, scale in self.scales.items()}
        if indices is not None:
            hidden = torch.full((1, self.tokens, self.length), -torch.inf)
            given["attention_bias"] = hidden.scatter(2, indices.long(), 0)[:, None]
        if sink is not None:
            given["head_sink"] = sink
        feeds, make, outputs = {name: x.numpy() for name, x in given.items()}, onnx.helper, ("out", "keys", "values")
        node = make.make_node(
            "GroupQueryAttention", [name if name in feeds else "" for name in INPUTS], outputs, domain="com.microsoft",
            num_heads=HEADS, kv_num_heads=KV_HEADS, scale=SCALE,
            kv_cache_bit_width=8, k_quant_type="PER_CHANNEL", v_quant_type="PER_CHANNEL", **attributes,
        )  # fmt: skip
        types = [
            make.make_tensor_value_info(n, make.np_dtype_to_tensor_dtype(x.dtype), x.shape) for n, x in feeds.items()
        ]
        graph = make.make_graph([node], "step", types, list(map(make.make_empty_tensor_value_info, outputs)))
        opsets = [make.make_opsetid("", 21), make.make_opsetid("com.microsoft", 1)]
        model = make.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
        session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
        out, *caches = map(torch.from_numpy, session.run(None, feeds))
        return out.view(self.q.shape), torch.stack(caches)


def require_near(ours, theirs, terms=None):
    """Within the rounding of the result, and that of any 16-bit `terms` that it was made from."""
    sizes = theirs.abs() + (0 if terms is None else sum(term.abs() for term in terms))
    assert ((ours - theirs).abs() <= torch.finfo(ours.dtype).eps / 2 * sizes + 2e-5).all()


@pytest.mark.parametrize(("tokens", "dtype"), [(1, torch.bfloat16), (8, torch.float16), (50, torch.bfloat16)])
def test_the_output_and_the_bytes_of_the_caches(kernels, tokens, dtype):
    step = Step(kernels, tokens, dtype)
    indices = step.selected(step.length)

    out, caches = step.theirs(indices)

    assert torch.equal(step.caches, caches) and {-128, 127} <= set(caches[..., PAST:, :].unique().tolist())
    require_near(step.ours(indices)[0], out)


def test_bytes_can_differ_only_within_two_ulps_of_a_half(kernels):
    """Their CPU kernel multiplies by the scale's reciprocal, where DynamicSparseAttention is specified to divide."""
    step = Step(kernels, 8, near_halves=True)
    quotients = step.new.transpose(2, 3).double().abs() / torch.stack([*step.scales.values()])[:, None, :, None]

    gaps = (step.caches.int() - step.theirs()[1])[..., PAST:, :].abs()

    assert (gaps <= ((quotients % 1 - 0.5).abs() <= 2**-22 * quotients)).all()


def test_a_sink(kernels):
    step, sink = Step(kernels, 5), torch.linspace(-2, 6, HEADS)
    indices = step.selected(step.length)

    out, _ = RECIPES["with_sink"](*step.ours(indices), sink)

    require_near(out, step.theirs(indices, sink)[0], [out])


@pytest.mark.parametrize("size", [1, WINDOW, PAST + 3])
def test_a_local_window(kernels, size):
    step = Step(kernels, 5)

    out, _ = step.ours(RECIPES["window"](step.seq_lens, 5, size))

    require_near(out, step.theirs(local_window_size=size)[0])


def test_a_window_with_selected_keys_and_a_sink(kernels):
    """The main cache stands in for the auxiliary one, as the selected keys lie before the window."""
    step, sink = Step(kernels, 5), torch.linspace(-2, 6, HEADS)
    local, selected = RECIPES["window"](step.seq_lens, 5, WINDOW), step.selected(PAST - WINDOW)
    near, far = step.ours(local), step.ours(selected, causal=False)

    out, _ = RECIPES["with_sink"](*RECIPES["merged"](*near, *far), sink)

    require_near(out, step.theirs(torch.cat([local, selected], 2), sink)[0], [out, near[0], far[0]])


def test_the_recipes_take_rows_with_no_key():
    empty, full = (torch.zeros(1, 2), torch.tensor([-torch.inf])), (torch.ones(1, 2), torch.tensor([3.0]))

    torch.testing.assert_close(RECIPES["merged"](*empty, *empty), empty)
    torch.testing.assert_close(RECIPES["merged"](*empty, *full), full)
    torch.testing.assert_close(RECIPES["with_sink"](*empty, full[1]), (empty[0], full[1]))


def test_the_manual_maps_all_of_their_operator():
    schemas = onnxruntime.capi._pybind_state.get_all_operator_schema()
    [schema] = [one for one in schemas if one.name == "DynamicSparseAttention"]
    first_column = " ".join(re.findall(r"(?m)^\| ([^|]*)", MANUAL.partition("## From ONNX Runtime")[2]))

    assert set(re.findall(r"`(\w+)`", first_column)) == {
        *schema.attributes,
        *(one.name for one in (*schema.inputs, *schema.outputs)),
    }
