"""Compares a few tokens of the whole layer with a float32 answer, before it is timed."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..ops.problem import Function, Tensors
from ..workloads.layer import LayerCall
from .gate import Wrong, poison, relative_error
from .layer_caches import read_index_keys, read_keys, slots_of
from .layer_picks import Ranking, rankings
from .torch_layer import TorchLayer

# Relative L2 of one token's output. A wrong scale, position or page gives over 0.3.
MOST_ERROR, MOST_FP8_ERROR = 0.03, 0.15


class _Sample:
    """Some new tokens of one sequence. Of the caches, it reads only the rows that were there before the call."""

    def __init__(self, call: LayerCall, layer: TorchLayer, tensors: Tensors, sequence: int, tokens: list[int]) -> None:
        self.rows = [sequence * call.q_len + token for token in tokens]
        self.names = [f"new token {token} of sequence {sequence}" for token in tokens]
        x = tensors["hidden"][sequence * call.q_len :][: call.q_len].float()
        positions = torch.arange(int(tensors["seq_lens"][sequence]), device=x.device)
        slots = slots_of(tensors["block_table"][sequence], positions, call.deployment.page_size)
        cached, new, q_a = slots[: -call.q_len], positions[-call.q_len :], layer.q_a(x[tokens])
        self._keys = torch.cat([read_keys(tensors["kv_cache"], cached, x.dtype), layer.keys(x, new)])
        self._queries, self._later = layer.queries(q_a, new[tokens]), positions > new[tokens, None]
        self._layer, self._rankings = layer, list[Ranking]()
        if call.is_sparse:
            keys = torch.cat([read_index_keys(tensors["index_cache"], cached, x.dtype), layer.index_keys(x, new)])
            queries = layer.index_queries(x[tokens], q_a, new[tokens])
            self._rankings = rankings(*queries, keys, slots, self._later, call.deployment.fp8_weights)

    def expected(self, selection: Tensor | None) -> Tensor:
        """A sparse layer's tokens attend to the keys in `selection`, once those have passed. Raises Wrong."""
        unseen = self._later
        if selection is not None:
            tokens = zip(self._rankings, selection[self.rows], self.names, strict=True)
            unseen = ~torch.stack([ranking.checked(picks, name) for ranking, picks, name in tokens])
        return self._layer.outputs(self._layer.attended(self._queries, self._keys, unseen))


def sanity_check(call: LayerCall, weights: Tensors, tensors: Tensors) -> Callable[[Function], float]:
    """It runs a function on `tensors`, and gives the largest error of a token's output or raises Wrong.

    The tokens are the first, middle and last new one of the first and last sequence.
    """
    tokens, selection = sorted({0, call.q_len // 2, call.q_len - 1}), tensors.get("selection")

    def samples() -> list[_Sample]:
        layer = TorchLayer(call.deployment, weights, torch.float32)
        return [_Sample(call, layer, tensors, sequence, tokens) for sequence in {0, call.batch - 1}]

    def answers_of(samples: list[_Sample]) -> dict[str, tuple[int, Tensor]]:
        return {
            name: (row, answer)
            for sample in samples
            for name, row, answer in zip(sample.names, sample.rows, sample.expected(selection), strict=True)
        }

    # A dense layer's answers follow from its inputs, so their float32 weights and keys need not be kept.
    waiting, known = (samples(), {}) if call.is_sparse else ([], answers_of(samples()))

    def check(function: Function) -> float:
        if selection is not None:
            poison(selection)  # or an earlier function's picks could pass for this one's
        out = function(**tensors)
        assert isinstance(out, Tensor)
        if not out.isfinite().all():
            raise Wrong("its output is not finite")
        errors = {
            name: relative_error(out[row], answer) for name, (row, answer) in (known or answers_of(waiting)).items()
        }
        name, error = max(errors.items(), key=lambda item: item[1])
        if not error <= (MOST_FP8_ERROR if "fp8" in call.shape.values() else MOST_ERROR):
            raise Wrong(f"{name} has a relative error of {error:.2g}")
        return error

    return check
