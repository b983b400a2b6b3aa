from typing import Any

from ..declare import CACHED, Cache, Described, Flag, In, Op, Out, Pair, Real, cdiv, least
from ..formats import MLA, MLA_SCALED, TOP_K
from ..signature import MAX_POSITIONS
from ..symbols import cuts


def in_pieces(program: Any, c: Described) -> None:
    """A batch-invariant call splits a list alike in any batch, so a large one runs in pieces to bound scratch."""
    if not (c.batch_invariant and program.launches(c)):
        program.launch(c)
        return
    largest = program.dispatchers[OP.name].invariant_piece(c.call(), program.card.gpu)
    for tokens in cuts(c.tokens, largest.tokens):
        own = {name: c[name][tokens] for name in ("q", "q_rope", "indices", "out", "lse")}
        program.launch(Described(OP, c.known | own | {"tokens": own["lse"].shape[0]}))


OP = Op(
    "sparse_mla",
    doc="""Attends q [T, H, 576] to the slots of kv that indices [T, k] lists. Gives out [T, H, 512] and lse [T, H].

    `kv` is 16-bit [slots, 576] or uint8 [slots, 656], or either as [pages, page_size, width]. `q` may be the pair
    of its 512 and 64 channels. An index outside the cache is padding. A row with no key gives 0 and -inf.
    With `batch_invariant=True`, a token's bits do not depend on the other tokens.
    """,
    arguments=dict(
        q=Pair(
            "dtype", "tokens heads _width", "q_token_stride q_head_stride", aligned=True,
            rope=In("dtype", "tokens heads _rope", "rope_token_stride rope_head_stride"),
        ),
        kv=Cache(dims="_pages _page_size _row | _slots _row", formats=(MLA, MLA_SCALED)),
        indices=In("int32", "tokens k", "indices_stride"),
        softmax_scale=Real(),
        batch_invariant=Flag(),
        out=Out("dtype", "tokens heads _latent", "out_token_stride out_head_stride", aligned=True),
        lse=Out("fp32", "tokens heads", "lse_token_stride lse_head_stride"),
    ),
    derived=dict(
        _paged=lambda c: c.kv if c.kv.shape[2:] else c.kv[:, None],
        page_size=lambda c: c._paged.shape[1],
        cache_slots=lambda c: least(c._paged.shape[0] * c.page_size, MAX_POSITIONS),  # a valid index is below this
        page_stride=lambda c: c._paged.strides[0],
        slot_stride=lambda c: c._paged.strides[1],
    ),
    forms=CACHED,
    facts=dict(holds_scales=lambda form: int(form["kv_dtype"] == "fp8")),
    keys=("k", "dtype", "kv_dtype"),
    axes=("heads", "tokens"),
    defaults=dict(k=TOP_K),
    lenders=dict(k=TOP_K),
    dense=lambda s: dict(_pages=max(s["k"], 1)),
    needs="tokens heads k cache_slots",
    reference="sparse.attend",
    steps=in_pieces,
    halved=lambda call: call._replace(tokens=cdiv(call.tokens, 2)) if call.tokens > 1 else None,
)  # fmt: skip
