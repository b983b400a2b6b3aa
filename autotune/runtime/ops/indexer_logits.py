from ..declare import In, Op, Out
from ..formats import INDEX

MAX_COLUMNS = 10**9 - 1  # kernels count keys in 30 bits

OP = Op(
    "indexer_logits",
    doc="""Gives [T, L]: k_scale[j] * sum over h of weights[t, h] * max(0, q[t, h] @ k[j]).

    q [T, heads, 128] and k [L, 128] are e4m3. Row t holds junk outside columns `starts[t]` up to `ends[t]`.
    """,
    arguments=dict(
        q=In("fp8", f"tokens heads {INDEX.width}", "q_token_stride q_head_stride", aligned=True),
        k=In("fp8", f"kv_len {INDEX.width}", "key_stride", aligned=True),
        k_scale=In("fp32", "kv_len"),
        weights=In("fp32", "tokens heads", "weights_token_stride"),
        starts=In("int32", "tokens"),
        ends=In("int32", "tokens"),
        out=Out("fp32", "tokens kv_len", "out_stride"),
    ),
    limits=dict(heads=(1, None), kv_len=(0, MAX_COLUMNS)),
    axes=("heads", "tokens", "kv_len"),
    needs="tokens kv_len",
    reference="indexer.logits",
)
