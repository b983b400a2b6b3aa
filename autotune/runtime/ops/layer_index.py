"""The sparse layer's step from the indexer's products to its keys and queries.

paged_indexer_logits takes sequences with equally many tokens. So the new tokens are cut into groups of `span` rows, as
decode_groups.py explains, and each group is scored as a sequence of its own. With a span of 1, row t is token t. With
any other, one more group follows, and is empty.
"""

from ..declare import ACTIVATIONS, Described, Flag, In, Op, Out, Size, cdiv, least, most
from ..formats import INDEX, MLA, PAGE_SIZE
from ..symbols import Number, either
from .decode_groups import group_count
from .layer_prepare import BATCH

MAX_SPAN = 64  # the kernel plans a group in one step
SPAN_STEP = 4  # the most tokens that share a key's load in paged_indexer_logits


def span_of(c: Described) -> Number:
    """At most the mean of the new tokens, so at most half the rows are spare."""
    span = most(least(least(c.q_len, c.tokens // c.batch), MAX_SPAN), 1)
    return either(span > SPAN_STEP, span - span % SPAN_STEP, span)


OP = Op(
    "layer_index",
    arguments=dict(
        q=In("dtype", f"tokens heads {INDEX.width}"),  # the product with wq_b
        kw=In("dtype", "tokens _kw_width"),  # those with wk and weights_proj
        norm=In("fp32", f"2 {INDEX.width}"),  # k_norm's weight and its bias
        turns=In("fp32", f"tokens {MLA.rope}"),  # these three, and q_len and kv_len, are layer_prepare's
        places=In("int32", "tokens"),
        lengths=In("int32", "batch"),
        cu_seqlens=BATCH["cu_seqlens"],
        block_table=BATCH["block_table"],
        q_len=Size(1),
        kv_len=Size(1),
        page_size=Size(PAGE_SIZE),
        interleaved=Flag(),
        hadamard=Flag(True),
        ue8m0=Flag(),
        keys=Out("dtype", f"tokens {INDEX.width}"),  # for append_indexer_k. Those of padding hold junk.
        slots=Out("int32", "tokens"),  # with -1 for padding
        rows=Out("int32", "tokens"),  # each token's row among the groups'. Padding gets the last.
        codes=Out("fp8", f"groups span heads {INDEX.width}"),  # a row with no token holds junk, here and in `weights`
        weights=Out("fp32", "groups span heads"),  # with the queries' scales in them
        group_table=Out("int32", "groups table_width"),  # as far as each length needs it
        group_lengths=Out("int32", "groups"),
        ends=Out("int32", "groups span"),  # the keys that each row sees, which for a row with no token are none
        seq_ids=Out("int32", "groups span"),  # its row of group_table
    ),
    derived=dict(
        _kw_width=lambda c: INDEX.width + c.heads,
        span=span_of,
        groups=lambda c: group_count(c.tokens, c.batch, c.span) + (c.span > 1),
        table_width=lambda c: cdiv(c.kv_len, c.page_size),
    ),
    floats=dict(weight_factor=lambda c: (c.heads * INDEX.width) ** -0.5),
    forms=ACTIVATIONS,
    keys=("dtype",),
    axes=("heads", "tokens"),
    tuned=False,
    reference="layer_index.index",
)
