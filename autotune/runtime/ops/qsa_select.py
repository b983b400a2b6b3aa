"""For each chunk of rows: qsa_scores, topk_indices, and then its own kernel, which turns blocks into tokens.

So the scores of a long prefill never exist all at once.
"""

from typing import Any

from ..declare import ACTIVATIONS, Described, In, Op, Out, Size, cdiv, most
from ..scalars import require_between
from ..signature import Shape
from ..symbols import Number, cuts, either
from ..views import padded
from . import _qsa as qsa
from . import qsa_scores

CHUNK_BYTES = 132 << 20  # 1024 rows of a 131072 context. A single row may take more.
WHOLE_TILES = 32  # rows
SIZES = dict(_picks=lambda c: c.budget // c.ratio, _listed=lambda c: c.budget + c.ratio - 1)


def row_bytes(columns: Number, k: Number) -> Number:
    return 4 * (columns + 2 + k)


def chunks(tokens: Number, columns: Number, k: Number) -> list[slice]:
    rows = most(CHUNK_BYTES // row_bytes(columns, k), 1)
    return cuts(tokens, either(rows < WHOLE_TILES, rows, rows - rows % WHOLE_TILES))


def check_budget(budget: Number, ratio: Number) -> None:
    for name, size in (("ratio", ratio), ("budget", budget)):
        require_between(name, size, 1, qsa.MAX_SIZE)
    if budget % ratio:
        raise ValueError(f"budget must be a multiple of ratio, {ratio}, but it is {budget}. It counts tokens.")


def check(c: Described) -> None:
    qsa.check_tables(c)
    check_budget(c.budget, c.ratio)


def in_chunks(program: Any, c: Described) -> None:
    """Every chunk uses the buffers of the first, which is the largest."""
    if not (parts := chunks(c.tokens, c._columns, c._picks)):
        return
    inputs, buffer = {name: c[name] for name in qsa_scores.INPUTS}, program.temporary
    wide = buffer("fp32", [parts[0].stop, c._columns]), buffer("int32", [parts[0].stop, c._picks])
    narrow = buffer("int32", [parts[0].stop]), buffer("int32", [parts[0].stop])
    for rows in parts:
        count = rows.stop - rows.start
        scores, blocks, ends, lengths = (whole[:count] for whole in (*wide, *narrow))
        program.call("qsa_scores", **inputs, first_row=rows.start, rows=count, out=scores, ends=ends, lengths=lengths)
        program.call("topk_indices", logits=scores, ends=ends, k=c._picks, out=blocks)
        tensors = dict(blocks=blocks, lengths=lengths, out=c.out[rows])
        program.launch(program.describe(OP, dict(tensors, budget=c.budget, ratio=c.ratio)))


def scratch(dispatchers: Any, shape: Shape) -> int:
    """The first chunk's buffers, and the most that the steps take beside them."""
    sizes: Shape = {**OP.defaults, **shape}
    check_budget(sizes["budget"], sizes["ratio"])
    OP.dense_call(**sizes)  # which names what the shape lacks
    columns, k, batch = sizes["kv_len"] // sizes["ratio"], sizes["budget"] // sizes["ratio"], max(sizes["batch"], 1)
    scored = {name: sizes[name] for name in ("kv_len", "heads", "head_dim", "dtype") if name in sizes}

    def needed(rows: int) -> int:
        scoring = dispatchers["qsa_scores"].scratch_bytes({**scored, "batch": batch, "q_len": cdiv(rows, batch)})
        choosing = dispatchers["topk_indices"].scratch_bytes({"tokens": rows, "kv_len": columns, "k": k})
        return int(padded(scoring) + padded(choosing))

    counts = {rows.stop - rows.start for rows in chunks(sizes["tokens"], columns, k)} or {0}
    return int(sum(padded(4 * max(counts) * width) for width in (columns, 1, 1, k)) + max(map(needed, counts)))


FUNCTION = Op(
    "qsa_select",
    doc="""For the packed raw q [T, heads, D], the positions that each token attends to: [T, budget + ratio - 1].

    A row has the tokens of its best budget / ratio finished blocks in ascending order, then those of its unfinished
    block, then -1. Ties go to the lower block. Call `qsa_compress` first, with the same lengths.
    """,
    arguments=dict(qsa_scores.INPUTS, budget=Size(qsa.BUDGET), out=Out("int32", "tokens _listed", "out_stride")),
    positional=qsa_scores.OP.positional,
    derived={**qsa_scores.OP.derived, **SIZES},
    limits=qsa_scores.OP.limits,
    check=check,
    forms=ACTIVATIONS,
    promises=qsa.SCORING,
    steps=in_chunks,
)
OP = Op(
    "qsa_select",
    front=FUNCTION,
    arguments=dict(
        budget=Size(),
        ratio=Size(),
        blocks=In("int32", "tokens _picks"),
        lengths=In("int32", "tokens"),
        out=Out("int32", "tokens _listed", "out_stride"),
    ),
    derived=SIZES,
    keys=("budget", "ratio"),
    axes=("tokens",),
    sizes=("tokens", "kv_len", "batch", "heads", "head_dim"),
    defaults=dict(budget=qsa.BUDGET, ratio=qsa.RATIO, batch=1, heads=qsa.HEADS, head_dim=qsa.HEAD_DIM),
    tuned=False,
    calls=("qsa_scores", "topk_indices"),
    scratch=scratch,
    reference="qsa.expand",
)
