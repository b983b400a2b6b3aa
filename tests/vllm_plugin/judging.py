"""Holds an engine's answers to float32, and to stock vLLM's error where stock runs beside it."""

import math
from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks.serving.checkpoints import Reference, rms
from benchmarks.serving.environment import BACKEND

# The RMS error that each cause may give logits whose spread is 1. Each is about twice what it gives stock vLLM.
ERRORS = {"bf16": 0.018, "fp8 cache": 0.06, "fp8 weights": 0.11, "selection": 0.13}
OVER_STOCK = 1.1
GPU_TOKENS = 128  # in an answer at least. With 64, two equally good engines differ by up to 7% through chance.


def require_ours(report):
    """Every attention module has our backend, and an MLALayer of its own was called."""
    layers = {layer for step in report["steps"] for layer, _ in step["calls"]}
    assert set(report["backends"]) == {BACKEND}
    assert len(layers) == len(report["backends"])


def kind_of(step):
    """How the model ran."""
    return ("piecewise" if step["calls"] else "full") if step["graphs"] else "eager"


class Judge:
    def __init__(self, model, device, fp8_cache=False):
        self.reference, self.fp8_cache = Reference(model, device), fp8_cache

    def limit(self, length):
        """transformers does not round the indexer to e4m3, so past index_topk it picks a few other keys."""
        config = self.reference.config
        causes = {"bf16": True, "fp8 cache": self.fp8_cache, "fp8 weights": "quantization_config" in config}
        causes["selection"] = length > config.get("index_topk", math.inf)
        return math.hypot(*(ERRORS[cause] for cause, applies in causes.items() if applies))

    def error(self, prompts, answers):
        """Of all together. Each must be within its own limit."""
        differences = [self.reference.differences(*pair) for pair in zip(prompts, answers, strict=True)]
        for prompt, one in zip(prompts, differences, strict=True):
            assert rms(one) < self.limit(len(prompt) + len(one)), f"after a prompt of {len(prompt)}"
        return rms(torch.cat(differences))


class Served:
    """Our engine, and stock's if there is one. Both get each call."""

    def __init__(self, judge, device, ours, stock=None):
        self.judge, self.device, self.ours, self.stock = judge, device, ours, stock

    def each(self, method, *args, **kwargs):
        with ThreadPoolExecutor() as pool:
            engines = filter(None, [self.ours, self.stock])
            return list(pool.map(lambda engine: getattr(engine, method)(*args, **kwargs), engines))

    def check(self, prompts, tokens):
        """Serves the prompts, requires that ours served them and was right, and gives its first rank's steps."""
        tokens = max(tokens, GPU_TOKENS) if self.device == "cuda" else tokens
        (self.answers, reports), *rival = self.each("generate", prompts, tokens)
        assert [len(answer["tokens"]) for answer in self.answers] == [tokens] * len(prompts)
        for report in reports:
            require_ours(report)
        error = self.judge.error(prompts, self.answers)
        for answers, [report, *_] in rival:
            assert BACKEND not in report["backends"] and not any(step["calls"] for step in report["steps"])
            assert error <= OVER_STOCK * self.judge.error(prompts, answers)
        return reports[0]["steps"]
