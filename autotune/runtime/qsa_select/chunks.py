"""Cuts a call into chunks of rows, so that the scores of a long prefill never exist all at once."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..arguments import checked_shape
from ..dispatch import Dispatcher
from ..qsa.inputs import checked_count
from ..qsa.sizes import BUDGET, RATIO
from ..signature import Shape

CHUNK_BYTES = 132 << 20  # 1024 rows of a 131072 context. A single row may take more.
WHOLE_TILES = 32  # rows


class Buffers(NamedTuple):
    scores: Tensor
    ends: Tensor
    lengths: Tensor
    blocks: Tensor


def buffers_for(q: Tensor, rows: int, columns: int, k: int) -> Buffers:
    ends, lengths, blocks = (q.new_empty(shape, dtype=torch.int32) for shape in (rows, rows, (rows, k)))
    return Buffers(q.new_empty((rows, columns), dtype=torch.float32), ends, lengths, blocks)


def row_bytes(columns: int, k: int) -> int:
    return 4 * (columns + 2 + k)


def chunks(tokens: int, columns: int, k: int) -> list[range]:
    most = max(CHUNK_BYTES // row_bytes(columns, k), 1)
    step = most // WHOLE_TILES * WHOLE_TILES or most
    return [range(first, min(first + step, tokens)) for first in range(0, tokens, step)]


def checked_sizes(budget: object, ratio: object) -> tuple[int, int]:
    budget, ratio = checked_count("budget", budget), checked_count("ratio", ratio)
    if budget % ratio:
        raise ValueError(f"budget must be a multiple of ratio, {ratio}, but it is {budget}. It counts tokens.")
    return budget, ratio


def scratch_bytes(own: Dispatcher, scoring: Dispatcher, topk: Dispatcher, shape: Shape) -> int:
    """One chunk's buffers, and the most that a step takes beside them."""
    sizes = checked_shape(own.signature, {name: value for name, value in shape.items() if name != "dtype"})
    budget, ratio = checked_sizes(sizes.get("budget", BUDGET), sizes.get("ratio", RATIO))
    columns, k, batch = sizes["kv_len"] // ratio, budget // ratio, max(sizes.get("batch", 1), 1)
    scored = {name: shape[name] for name in ("kv_len", "heads", "head_dim", "dtype") if name in shape}

    def needed(rows: int) -> int:
        steps = (
            scoring.scratch_bytes({**scored, "batch": batch, "q_len": -(-rows // batch)}),
            topk.scratch_bytes({"tokens": rows, "kv_len": columns, "k": k}),
            own.scratch_bytes({**sizes, "tokens": rows}),
        )
        return rows * row_bytes(columns, k) + max(steps)

    return max(map(needed, set(map(len, chunks(sizes["tokens"], columns, k)))), default=0)
