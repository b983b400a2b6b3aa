"""What a caller of MLALayer promises. Either kernel that plans a step checks it, for all the kernels after it."""

from ..promises import Promise, lengths_fit, offsets_ascend

OFFSETS = offsets_ascend("MLALayer", "cu_seqlens", "hidden")
NEW_TOKENS = Promise(
    "too_many_tokens",
    "MLALayer got a sequence with {0} new tokens, which is more than max_seqlen_q, or than decode_seqlen_q where "
    "max_prefill_total is 0. Pass {0} or more.",
)
LENGTHS = lengths_fit("MLALayer", "max_seq_len, than block_table addresses or, in a prefill, than max_prefill_len")
TOTAL = Promise(
    "total_too_long",
    "MLALayer got seq_lens that add up to {0}, which is more than max_total_len or, for those of the prefills, "
    "max_prefill_total. Pass {0} or more.",
)
PAGES = Promise("bad_page", "MLALayer got the page {} for a new token, which is outside kv_cache. Correct block_table.")
PROMISES = OFFSETS, NEW_TOKENS, LENGTHS, TOTAL, PAGES
