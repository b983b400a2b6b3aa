"""How calls of mla_decode are told apart."""

from typing import NamedTuple

from ..cache.layout import LATENT, PAGE_SIZE, WIDTH, form_facts
from ..promises import lengths_fit
from ..signature import Signature

LENGTHS = lengths_fit("mla_decode")


class Call(NamedTuple):
    heads: int
    q_len: int
    rows: int  # heads * q_len: the query rows that share one sequence's keys
    batch: int
    kv_len: int  # the host's bound on a length, at least 1
    page_size: int
    pages: int
    dtype: str
    kv_dtype: str
    kv_bytes: int
    causal: bool  # token t sees max(0, length - q_len + 1 + t) keys
    aligned: bool  # every row of q, q_rope, the cache and out starts on 16 bytes, and the cache's strides are positive
    scale_on_device: bool  # kv_scale is a tensor; otherwise it is null, and kv_factor holds the scale
    rope_offset: int  # where the rotary channels start in a row of q_rope: LATENT if it is the joined query, else 0
    q_batch_stride: int  # strides are in elements
    q_token_stride: int
    q_head_stride: int
    rope_batch_stride: int
    rope_token_stride: int
    rope_head_stride: int
    page_stride: int
    slot_stride: int
    table_stride: int
    out_batch_stride: int
    out_token_stride: int
    out_head_stride: int
    lse_batch_stride: int
    lse_token_stride: int
    lse_head_stride: int


def dense_call(
    *,
    heads: int,
    batch: int,
    kv_len: int,
    q_len: int = 1,
    page_size: int = PAGE_SIZE,
    dtype: str = "bf16",
    kv_dtype: str | None = None,
) -> Call:
    rows, kv_dtype, table_width = heads * q_len, kv_dtype or dtype, -(-kv_len // max(page_size, 1))
    kv_bytes = form_facts({"kv_dtype": kv_dtype})["kv_bytes"]
    query, out, lse = ((rows * width, heads * width, width) for width in (WIDTH, LATENT, 1))
    return Call(
        heads, q_len, rows, batch, kv_len, page_size, batch * table_width, dtype, kv_dtype, kv_bytes,
        True, True, False, LATENT,
        *query, *query, page_size * WIDTH, WIDTH, table_width, *out, *lse,
    )  # fmt: skip


def part_of(call: Call, batch: int, heads: int) -> Call:
    """The call on that many of its sequences and heads, as views."""
    return call._replace(batch=batch, heads=heads, rows=heads * call.q_len)


def halved(call: Call) -> Call | None:
    if call.batch > 1:
        return part_of(call, -(-call.batch // 2), call.heads)
    return part_of(call, 1, -(-call.heads // 2)) if call.heads > 1 else None


SIGNATURE = Signature(
    name="mla_decode",
    keys=("page_size", "dtype", "kv_dtype"),
    axes=("rows", "batch", "kv_len"),
    compiled=("dtype", "kv_dtype"),
    tensors={
        "q": "dtype",
        "q_rope": "dtype",
        "kv_cache": "kv_dtype",
        "block_table": "int32",
        "seq_lens": "int32",
        "kv_scale": "fp32",
        "out": "dtype",
        "lse": "fp32",
    },
    variables=Call._fields,
    dense_call=dense_call,
    sizes=("heads", "q_len", "batch", "kv_len"),
    scalars=("softmax_scale", "kv_factor"),
    optional=("kv_scale",),
    lenders={"page_size": PAGE_SIZE},
    form_facts=form_facts,
    halved=halved,
    promises=(LENGTHS,),
)
