"""The models that the benchmark serves, and the steps and requests that it gives them."""

import math
import random
from typing import Any, NamedTuple

from .checkpoints import Config, config_of


class Variant(NamedTuple):
    model: str
    title: str
    fp8: bool = False  # the weights and the cache
    drafts: int = 0
    is_whole: bool = False


ACCEPTED = 2.5  # tokens from each speculative step. Random weights would accept no draft, so vLLM is told the mean.
VARIANTS = {
    "bf16": Variant("deepseek-v3", "DeepSeek-V3 in bf16"),
    "fp8": Variant("deepseek-v3", "DeepSeek-V3 with fp8 weights and cache, and 7 sizes of graph", fp8=True),
    "speculative": Variant("deepseek-v3", f"DeepSeek-V3 with 3 MTP drafts, for {ACCEPTED} tokens a step", drafts=3),
    "sparse": Variant("deepseek-v3.2", "DeepSeek-V3.2 in bf16"),
    "whole": Variant("deepseek-v2-lite", "DeepSeek-V2-Lite in bf16, with its experts", is_whole=True),
}


class Request(NamedTuple):
    prompt: int
    answer: int


class Sizes(NamedTuple):
    decodes: tuple[tuple[int, int], ...] = ((1, 8192), (8, 8192), (32, 4096))  # batch and length
    joining: int = 200  # a prompt that joins the last of those
    prefills: tuple[int, ...] = (256, 8192)
    traces: tuple[tuple[int, int], ...] = ((1, 8), (16, 48), (128, 256))  # requests at once, and in all
    prompts: tuple[int, int] = (200, 8000)
    answers: tuple[int, int] = (50, 500)
    checked: tuple[int, ...] = (5, 63, 300, 2000, 5000, 7000, 4500)  # over one step's tokens, so steps are mixed
    checked_tokens: int = 32
    budget: int = 8192  # tokens in a step
    samples: int = 5
    steps: int = 20  # in a sample

    def trace(self, count: int, seed: int) -> list[Request]:
        """Lengths are uniform in their logarithm, with one from each of `count` equal parts of the range."""
        draw = random.Random(f"{count} {seed}")

        def lengths(least: int, most: int) -> list[int]:
            parts = draw.sample(range(count), count)
            return [round(least * (most / least) ** ((part + draw.random()) / count)) for part in parts]

        return list(map(Request, lengths(*self.prompts), lengths(*self.answers)))

    def held_tokens(self, batch: int, length: int, drafts: int) -> int:
        """More than a request decodes while its batch is filled and timed."""
        return (drafts + 1) * (batch * length // self.budget + 2 * (self.samples + 1) * self.steps + 16)

    def cached_tokens(self, drafts: int) -> int:
        """Enough that no request need be preempted."""
        at_once, count = self.traces[-1]
        typical = sum(map(sum, self.trace(count, 0))) / count
        held = (batch * (length + self.held_tokens(batch, length, drafts)) for batch, length in self.decodes)
        return math.ceil(max(1.25 * at_once * typical, 1.05 * max(held)))


TRIAL = Sizes(((1, 20), (3, 10)), 8, (12,), ((1, 1), (3, 4)), (6, 40), (2, 4), (5, 70), 3, 64, 1, 2)
TRIAL_MODEL = {"hidden_size": 256, "num_attention_heads": 4, "vocab_size": 512, "max_position_embeddings": 512}


def model_config(variant: Variant, layers: int, is_trial: bool) -> Config:
    """But for the whole model, it is one rank of eight, with tiny dense MLPs."""
    changes: dict[str, Any] = {"num_nextn_predict_layers": int(variant.drafts > 0), "fp8": variant.fp8}
    if is_trial:
        changes |= TRIAL_MODEL | {"layers": 1 + variant.is_whole}
        changes |= {"first_k_dense_replace": 1} if variant.is_whole else {"q_lora_rank": 128}
        changes |= {"index_topk": 128, "index_n_heads": 16} if variant.model == "deepseek-v3.2" else {}
        changes["rope_scaling"] = None
    elif not variant.is_whole:
        changes |= {"layers": layers, "num_attention_heads": 16}
    return config_of(variant.model, **changes)


def engine_settings(variant: Variant, config: Config, sizes: Sizes, shares_card: bool) -> dict[str, Any]:
    """vLLM's defaults, but that no prefix is cached. Engines can share a card only if their caches' sizes are given."""
    settings: dict[str, Any] = {"max_num_seqs": sizes.traces[-1][0], "max_num_batched_tokens": sizes.budget}
    settings |= {"enable_prefix_caching": False, "kv_cache_dtype": "fp8" if variant.fp8 else "auto"}
    if variant.fp8:  # stock's DeepGEMM compiles for seconds at each size
        settings["cudagraph_capture_sizes"] = [size for size in (1, 8, 16, 32, 64, 128, 256) if size <= sizes.budget]
    if variant.drafts:
        draft = {"method": "mtp", "num_speculative_tokens": variant.drafts, "rejection_sample_method": "synthetic"}
        settings["speculative_config"] = draft | {"synthetic_acceptance_length": ACCEPTED}
    if shares_card:
        row = (576 if variant.fp8 else 1152) + (132 if "index_topk" in config else 0)
        tokens = max(sizes.cached_tokens(variant.drafts), config["max_position_embeddings"]) + 1024
        layers = config["num_hidden_layers"] + config["num_nextn_predict_layers"]
        settings |= {"kv_cache_memory_bytes": tokens * row * layers, "gpu_memory_utilization": 0.02}  # only a check
    return settings
