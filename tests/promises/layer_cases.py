"""Calls of the layer that break a promise. Each gives NaN, and leaves the caches of the broken sequences alone."""

import torch

from tests.promises.cases import same_bytes

PAGE_SIZE = 4


class Scene:
    """Two sequences with two pages each, and a row of padding at the end."""

    def __init__(self, trial, layer, new_tokens, **options):
        self.trial, self.layer, self.new = trial, layer, new_tokens
        self.hidden = trial.normal(2 * new_tokens + 1, layer.o.shape[0])
        self.caches = {"kv_cache": trial.normal(4, PAGE_SIZE, 576, key="kv_dtype")}
        if layer.has_indexer:
            self.caches["index_cache"] = self.hidden.new_zeros((4, PAGE_SIZE * 132), dtype=torch.uint8)
        self.good = {
            "block_table": [[0, 1], [2, 3]],
            "cu_seqlens": [0, new_tokens, 2 * new_tokens],
            "seq_lens": [5, 7],
            "max_seqlen_q": new_tokens,
            **options,
        }

    def call(self, caches, **changes):
        given = {name: self.trial.ints(v) if isinstance(v, list) else v for name, v in (self.good | changes).items()}
        return self.layer(hidden=self.hidden, **caches, **given)

    def copies(self):
        return {name: cache.clone() for name, cache in self.caches.items()}

    def voids_the_call(self, message, **changes):
        caches = self.copies()
        with self.trial.breaking(message):
            assert self.call(caches, **changes).isnan().all()
        assert all(same_bytes(caches[name], cache) for name, cache in self.caches.items())

    def voids_the_first_sequence(self, page):
        """The other is served as if nothing were wrong."""
        wanted, caches = self.call(written := self.copies()), self.copies()
        assert wanted[:-1].isfinite().all() and wanted[:-1].any(1).all() and not wanted[-1].any()
        with self.trial.breaking(f"MLALayer got the page {page} for a new token"):
            found = self.call(caches, block_table=[[0, page], [2, 3]])
            assert found[: self.new].isnan().all()
            torch.testing.assert_close(found[self.new : -1], wanted[self.new : -1], rtol=0.02, atol=0.02)
            assert all(same_bytes(caches[name][2:], written[name][2:]) for name in caches)
        assert all(same_bytes(caches[name][:2], cache[:2]) for name, cache in self.caches.items())


def too_many_new_tokens(scene):
    most = scene.new + 1
    scene.voids_the_call(f"{most} new tokens, .* Pass {most} or more", cu_seqlens=[0, scene.new, scene.new + most])


def a_length_over_the_bound(scene):
    scene.voids_the_call("MLALayer got a length of 7, which is more than max_seq_len", max_seq_len=6)


def a_length_past_the_table(scene):
    scene.voids_the_call("MLALayer got a length of 9,", seq_lens=[9, 7])


def bad_offsets(scene):
    for offsets in ([1, 0, 1], [-1, 0, 1], [2 * scene.new, 2 * scene.new + 1, 2 * scene.new + 2]):
        scene.voids_the_call("MLALayer got cu_seqlens that fall", cu_seqlens=offsets)


def a_page_outside_the_cache(scene):
    for page in (1 << 30, -1):
        scene.voids_the_first_sequence(page)


def too_many_keys(scene):
    """Only the expanded form relies on this bound."""
    if scene.good.get("form") == "expanded":
        scene.voids_the_call("add up to 12, which is more than max_total_len", max_total_len=11)
    else:
        assert scene.call(scene.copies(), max_total_len=11).isfinite().all()
        scene.trial.settle()


CASES = [
    too_many_new_tokens, a_length_over_the_bound, a_length_past_the_table, bad_offsets, a_page_outside_the_cache,
    too_many_keys,
]  # fmt: skip
