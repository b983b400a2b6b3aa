from ..declare import ACTIVATIONS, Described, In, InOut, Op, least
from . import _qsa as qsa


def check(c: Described) -> None:
    qsa.check_tables(c)
    if c._slots < c.ratio - 1:
        raise ValueError(
            f"recent_keys holds {c._slots} keys of a request, but an unfinished block has up to {c.ratio - 1}. "
            f"Give it {c.ratio - 1} slots, and one more for each token that may be undone."
        )


OP = Op(
    "qsa_compress",
    doc="""Pools the packed raw_k [T, D] into block_keys [B, blocks, D]: the mean of `ratio` keys, normed and turned.

    `seq_lens` counts the new tokens too. recent_keys [B, R, D] keeps raw keys at position % R for the next call.
    With R >= S + ratio - 1, lowering a length by up to S undoes those tokens.
    """,
    arguments=dict(
        raw_k=In("dtype", "tokens head_dim", "raw_stride"),
        block_keys=InOut("dtype", *qsa.KEYS),
        **qsa.shared_arguments(aligned=False),
        recent_keys=InOut("dtype", "batch _slots head_dim", "ring_batch_stride ring_stride"),
    ),
    positional="raw_k block_keys recent_keys cu_seqlens seq_lens",
    derived=dict(qsa.DERIVED, slots=lambda c: least(c._slots, qsa.MAX_SIZE)),
    limits=qsa.LIMITS,
    check=check,
    forms=ACTIVATIONS,
    keys=("head_dim", "ratio", "dtype"),
    axes=("tokens", "batch"),
    defaults=dict(batch=1, head_dim=qsa.HEAD_DIM, ratio=qsa.RATIO),
    tuned=False,
    promises=qsa.COMPRESSING,
    needs="tokens batch",
    reference="qsa.compress",
)
