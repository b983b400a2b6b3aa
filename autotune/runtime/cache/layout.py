"""The cache is [pages, page_size, WIDTH]. Nothing here needs torch."""

from ..signature import Shape

LATENT, ROPE = 512, 64  # a key is both; a value is the latent part alone
WIDTH = LATENT + ROPE
PAGE_SIZE = 64  # the usual one

FORMS: tuple[Shape, ...] = (
    {"dtype": "bf16", "kv_dtype": "bf16"},
    {"dtype": "fp16", "kv_dtype": "fp16"},
    {"dtype": "bf16", "kv_dtype": "fp8"},
    {"dtype": "fp16", "kv_dtype": "fp8"},
)


def form_facts(form: Shape) -> dict[str, int]:
    return {"kv_bytes": 1 if form["kv_dtype"] == "fp8" else 2}
