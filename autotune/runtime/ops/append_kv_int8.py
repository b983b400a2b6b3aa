from ..declare import ACTIVATIONS, In, InOut, Op, least
from ..promises import lengths_fit
from ..signature import MAX_POSITIONS

LENGTHS = lengths_fit("append_kv_int8", "the caches hold")
NEW, CACHE = "batch q_len kv_heads head_dim", "batch kv_heads _capacity head_dim"

OP = Op(
    "append_kv_int8",
    doc="""Stores k and v [B, S, KVH, D] in int8 caches [B, KVH, capacity, D], whose scales are float32 [KVH, D].

    Token s goes to position seq_lens[b] - S + s, or nowhere if that is negative. A code is x / scale in
    float32, rounded half to even and clamped to [-128, 127], as in ONNX Runtime. NaN gives 0.
    """,
    arguments=dict(
        k=In("dtype", NEW, "k_batch_stride k_token_stride k_head_stride", aligned=True),
        v=In("dtype", NEW, "v_batch_stride v_token_stride v_head_stride", aligned=True),
        k_cache=InOut("int8", CACHE, "k_cache_batch_stride k_cache_head_stride k_cache_slot_stride", aligned=True),
        v_cache=InOut("int8", CACHE, "v_cache_batch_stride v_cache_head_stride v_cache_slot_stride", aligned=True),
        seq_lens=In("int32", "batch"),
        k_scale=In("fp32", "kv_heads head_dim", "k_scale_stride", aligned=True),
        v_scale=In("fp32", "kv_heads head_dim", "v_scale_stride", aligned=True),
    ),
    positional="k v k_cache v_cache seq_lens",
    derived=dict(capacity=lambda c: least(c._capacity, MAX_POSITIONS)),
    forms=ACTIVATIONS,
    keys=("kv_heads", "head_dim", "dtype"),
    axes=("batch", "q_len"),
    defaults=dict(q_len=1, head_dim=256),
    dense=lambda s: dict(_capacity=s["q_len"]),
    tuned=False,
    promises=(LENGTHS,),
    needs=NEW,
    reference="gqa.append",
)
