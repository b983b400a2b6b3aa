"""The hard cases of mla_prefill. The CPU reference, the interpreted kernels and the GPU must all pass them.

Most have known answers. Their numbers are exact in e4m3, so that every form gets the same ones.
"""

import itertools
import math
from typing import NamedTuple

import torch

from autotune.measure import gate
from autotune.ops.problem import problem
from autotune.runtime.tensors import DTYPES

INF, NAN = torch.inf, torch.nan
PROBLEM = problem("mla_prefill")
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def offsets(lengths, first=0):
    return torch.tensor(list(itertools.accumulate(lengths, initial=first)), dtype=torch.int32)


class Trial(NamedTuple):
    function: object
    device: str
    form: dict

    @property
    def is_fp8(self):
        return self.form["kv_dtype"] == "fp8"

    def zeros(self, queries, keys, heads=1):
        """q, k and v in float32."""
        width, value = self.form["head_dim"], self.form["v_head_dim"]
        return torch.zeros(queries, heads, width), torch.zeros(keys, heads, width), torch.zeros(keys, heads, value)

    def put(self, tensor):
        return tensor.to(DTYPES[self.form["kv_dtype"]]).to(self.device)

    def call(self, q, k, v, cu_q, cu_k, scale=1.0, **options):
        """For tensors that are on the device already. Gives float32 on the CPU."""
        scales = dict.fromkeys(("q_scale", "k_scale", "v_scale"), 1.0) if self.is_fp8 else {}
        options = {"max_seqlen_q": int(cu_q.diff().max()), **scales, **options}
        found = self.function(q, k, v, cu_q.to(self.device), cu_k.to(self.device), softmax_scale=scale, **options)
        return [result.cpu().float() for result in found]

    def attend(self, q, k, v, *rest, **options):
        return self.call(*map(self.put, (q, k, v)), *rest, **options)


def require(found, out, lse):
    """`out` has one value for each row. It may be off by a rounding of the weights and one of the result."""
    out, lse = (torch.as_tensor(value, dtype=torch.float32) for value in (out, lse))
    torch.testing.assert_close(found[0], out[..., None].expand_as(found[0]), rtol=2**-7, atol=0)
    torch.testing.assert_close(found[1], lse.expand_as(found[1]), rtol=2e-6, atol=2e-5)


def flat_answers(values, lengths, causal):
    """The mean of the values that each row sees, and the log of their count."""
    out, lse = [], []
    for (queries, keys), own in zip(lengths, values.split([keys for _, keys in lengths]), strict=True):
        for later in reversed(range(queries)):
            seen = max(keys - causal * later, 0)
            out.append(own[:seen].mean(0) if seen else torch.zeros(values.shape[1]))
            lse.append([math.log(seen) if seen else -INF])
    return torch.stack(out), lse


@case
def each_row_sees_exactly_its_own_prefix(trial):
    """With equal scores the LSE counts the keys. Some rows have earlier keys, some too few, and some none."""
    lengths = [(1, 1), (130, 130), (0, 5), (3, 0), (70, 257), (131, 60), (64, 128)]
    queries, keys = zip(*lengths, strict=True)
    q, k, v = trial.zeros(sum(queries), sum(keys))
    values = torch.randint(1, 16, (len(v), 1)).float()
    for causal in (True, False):
        found = trial.attend(q, k, v + values[..., None], offsets(queries), offsets(keys), causal=causal)
        require(found, *flat_answers(values, lengths, causal))


@case
def nan_outside_a_sequence_never_enters_it(trial):
    """Its neighbours are NaN, and so are rows of no sequence, whose outputs stay as they were."""
    for length in (2, 129):
        q, k, v = (tensor.fill_(NAN) for tensor in trial.zeros(length + 9, length + 12))
        q[4 : 4 + length], k[5 : 5 + length], v[5 : 5 + length] = 0, 0, 3
        out = torch.full(q.shape[:2] + v.shape[2:], 7, dtype=DTYPES[trial.form["dtype"]], device=trial.device)
        given = {"out": out, "lse": torch.full(q.shape[:2], 7.0, device=trial.device)}

        found = trial.attend(q, k, v, offsets([3, length, 2], 1), offsets([3, length, 4], 2), **given)

        require([result[4 : 4 + length] for result in found], 3, torch.arange(1.0, length + 1).log()[:, None])
        require([result[[0, -3, -2, -1]] for result in found], 7, 7)


@case
def huge_scores_of_either_sign_are_right(trial):
    """Far beyond fp16. The keys tie, but for one in the middle whose score is half or twice theirs."""
    q, k, v = trial.zeros(4, 300)
    q[:2], q[2:], k[:], v[:] = 256, -256, 256, 1
    k[150], v[150] = 128, 9
    for scale in (2.0**-11, 1.37, 300.0):
        tie = 65536 * trial.form["head_dim"] * scale
        found = trial.attend(q, k, v, offsets([4]), offsets([300]), scale, causal=False)
        require(found, [[1], [1], [9], [9]], [[tie + math.log(299)]] * 2 + [[-tie / 2]] * 2)


@case
def scores_that_rise_or_fall_all_along_keep_every_weight(trial):
    """A top that is raised late must not lose what came before it, or overflow a weight."""
    q, k, v = trial.zeros(4, 450)
    steps, slopes = torch.arange(450) // 30, torch.tensor([0.125, 1, 8, -1])
    q[:, 0, -1], k[:, 0, -1], v[:] = slopes, steps, steps[:, None, None] % 3 + 1
    scores = slopes[:, None].double() * steps

    found = trial.attend(q, k, v, offsets([4]), offsets([450]), causal=False)

    require(found, scores.softmax(1) @ v[:, :, 0].double(), scores.logsumexp(1, keepdim=True))


@case
def every_head_and_channel_is_its_own_in_an_engines_layout(trial):
    """K and V are slices of kv_b's output, the RoPE part one of QKV-A's, and the LSE is [heads, tokens]."""
    heads, tokens, nope = 5, 40, trial.form["head_dim"] - 64
    q, k, v = (torch.randint(-2, 3, like.shape).float() for like in trial.zeros(tokens, tokens, heads))
    k[..., nope:] = k[:, :1, nope:].clone()
    expanded, projected = trial.put(torch.cat([k[..., :nope], v], -1)), trial.put(k[:, 0].repeat(1, 2))
    by_head = trial.put(q.transpose(0, 1).contiguous()).transpose(0, 1)
    lse, cu = torch.empty(heads, tokens, device=trial.device).T, offsets([tokens])
    joined = trial.attend(q, k, v, cu, cu, 0.05)
    options = {"lse": lse, "max_seqlen_q": 16384}  # so loose a bound makes Triton take the heads in sections

    for rope in (projected[:, -64:], projected[:, None, -64:]):
        found = trial.call(by_head, (expanded[..., :nope], rope), expanded[..., nope:], cu, cu, 0.05, **options)
        assert all(map(torch.equal, found, joined))
    scores = torch.einsum("thc,shc->hts", q, k) * 0.05 + torch.full((tokens, tokens), -INF).triu(1)
    torch.testing.assert_close(joined[0], torch.einsum("hts,shc->thc", scores.softmax(-1), v), rtol=0, atol=0.02)
    torch.testing.assert_close(joined[1], scores.logsumexp(-1).T)


@case
def many_sequences_are_right_whatever_the_bound_says(trial):
    queries = [(7 * i) % 4 for i in range(70)] + [150]
    q, k, v = trial.zeros(sum(queries), sum(queries))
    values = torch.randint(1, 16, (len(v), 1)).float()

    found = trial.attend(q, k, v + values[..., None], offsets(queries), offsets(queries), max_seqlen_q=1)

    require(found, *flat_answers(values, list(zip(queries, queries, strict=True)), True))


@case
def scales_from_the_host_and_the_device_each_count_once(trial):
    if not trial.is_fp8:
        return
    q, k, v = (tensor + 1 for tensor in trial.zeros(1, 1))
    for on_device in itertools.product((False, True), repeat=3):
        named = zip(("q_scale", "k_scale", "v_scale"), (2.0, 3.0, 5.0), on_device, strict=True)
        scales = {name: torch.tensor(scale, device=trial.device) if far else scale for name, scale, far in named}
        require(trial.attend(q, k, v, offsets([1]), offsets([1]), 0.5, **scales), 5, 3 * trial.form["head_dim"])


@case
def the_gate_is_passed(trial):
    sizes = {"heads": 2, "batch": 2, "q_len": 150, "kv_len": 170, "tokens": 260}
    gate.verify(PROBLEM, trial.function, sizes | trial.form, trial.device, gaps=True)


@case
def offsets_cut_to_a_few_rows_or_to_none_leave_the_others(trial):
    """As the passes of a mixed layer call have them. Over a warp of sequences at each end have no rows."""
    queries, keys = [1] * 40 + [3, 2, 70] + [1] * 40, [0] * 40 + [5, 0, 9] + [0] * 40
    q, k, v = (tensor.fill_(NAN) for tensor in trial.zeros(sum(queries), 200))
    q[40:43], q[45:115], k[:14], v[:14] = 0, 0, 0, 3
    for first, end in [(40, 115), (0, 0)]:
        out = torch.full(q.shape[:2] + v.shape[2:], 7, dtype=DTYPES[trial.form["dtype"]], device=trial.device)
        given = {"out": out, "lse": torch.full(q.shape[:2], 7.0, device=trial.device), "max_seqlen_q": 70}

        found = trial.attend(q, k, v, offsets(queries).clamp(first, end), offsets(keys), causal=False, **given)

        wanted = torch.full((2, len(q), 1), 7.0)
        if end:
            wanted[0, 40:115], wanted[1, 40:43], wanted[1, 45:115] = 3, math.log(5), math.log(9)
            wanted[0, 43:45], wanted[1, 43:45] = 0, -INF
        require(found, *wanted)


def odd_addresses_and_strides_are_honoured(trial):
    """Only the last fallback takes them."""
    q, k, v = (torch.randint(-2, 3, (20, 3, like.shape[2] + 1)).float() for like in trial.zeros(0, 0))
    cu, odd = offsets([20]), [trial.put(tensor)[..., 1:] for tensor in (q, k, v)]

    found = trial.call(*odd, cu, cu, 0.05)

    expected = trial.attend(*(tensor[..., 1:].contiguous() for tensor in (q, k, v)), cu, cu, 0.05)
    torch.testing.assert_close(found[0], expected[0], rtol=0, atol=0.02)
    torch.testing.assert_close(found[1], expected[1])
