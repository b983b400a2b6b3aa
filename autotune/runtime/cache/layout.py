"""The cache is [pages, page_size, WIDTH]. Nothing here needs torch."""

from ..signature import Shape

LATENT, ROPE = 512, 64  # a key is both; a value is the latent part alone
WIDTH = LATENT + ROPE
PAGE_SIZE = 64  # the usual one

# Sparse attention's e4m3 cache has wider rows: the latent codes, a float32 scale for each group, and RoPE in bf16.
GROUP = 128
ROPE_BYTE = LATENT + 4 * LATENT // GROUP
SCALED_WIDTH = ROPE_BYTE + 2 * ROPE

# A page of the indexer's cache has all its keys' codes, and then a float32 scale for each key.
INDEX_WIDTH = 128
INDEX_BYTES = INDEX_WIDTH + 4
TOP_K = 2048  # the usual number of keys that are kept

FORMS: tuple[Shape, ...] = (
    {"dtype": "bf16", "kv_dtype": "bf16"},
    {"dtype": "fp16", "kv_dtype": "fp16"},
    {"dtype": "bf16", "kv_dtype": "fp8"},
    {"dtype": "fp16", "kv_dtype": "fp8"},
)


def form_facts(form: Shape) -> dict[str, int]:
    return {"kv_bytes": 1 if form["kv_dtype"] == "fp8" else 2}
