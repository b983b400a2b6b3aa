"""Times one engine, in the process that holds it. Times are in milliseconds."""

import collections
import contextlib
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from . import engine
from .workloads import Request, Sizes

PERCENTILES = 50, 90, 99


class Timed:
    def __init__(self, model: Path, device: str, sizes: Sizes, seed: int, settings: dict[str, Any]) -> None:
        began = time.perf_counter()
        self.llm = engine.start(model, device, **settings)
        self.start_s, self.sizes, self.seed = time.perf_counter() - began, sizes, seed
        self.engine, self.config = self.llm.llm_engine, self.llm.llm_engine.vllm_config
        self.names = map(str, itertools.count())

    def started(self) -> dict[str, Any]:
        from vllm.model_executor.layers.attention import MLAAttention

        modules, cache = self.config.compilation_config.static_forward_context.values(), self.config.cache_config
        backends = {module.get_attn_backend().get_name() for module in modules if isinstance(module, MLAAttention)}
        return {"seconds": self.start_s, "backends": sorted(backends), "cache": cache.num_gpu_blocks * cache.block_size}

    def prompt(self, length: int, number: int = 0) -> list[int]:
        return engine.prompt_of(length, self.seed + number, self.config.model_config.get_vocab_size())

    def add(self, prompt: list[int], tokens: int) -> tuple[str, str]:
        """The request's name in outputs, and inside the engine."""
        from vllm.sampling_params import RequestOutputKind

        name, wanted = next(self.names), engine.greedy(tokens, output_kind=RequestOutputKind.DELTA)
        return name, self.engine.add_request(name, {"prompt_token_ids": prompt}, wanted)

    def drain(self) -> None:
        while self.engine.has_unfinished_requests():
            self.engine.step()

    def median(self, action: Callable[[], object], calls: int) -> float:
        """The first sample is a warm-up."""
        times = []
        for _ in range(self.sizes.samples + 1):
            torch.accelerator.synchronize()
            began = time.perf_counter()
            for _ in range(calls):
                action()
            torch.accelerator.synchronize()
            times.append((time.perf_counter() - began) / calls * 1000)
        return statistics.median(times[1:])

    @contextlib.contextmanager
    def decoding(self, batch: int, length: int) -> Iterator[None]:
        tokens = self.sizes.held_tokens(batch, length, self.config.num_speculative_tokens)
        requests = dict(self.add(self.prompt(length, number), tokens) for number in range(batch))
        try:
            waiting = set(requests)
            while waiting:
                waiting -= {output.request_id for output in self.engine.step()}
            yield
            if self.engine.get_num_unfinished_requests() < batch:
                raise RuntimeError("a request ended while its batch was being timed")
        finally:
            self.engine.abort_request(list(requests.values()), internal=True)
            self.drain()

    def decode(self, batch: int, length: int) -> float:
        with self.decoding(batch, length):
            return self.median(self.engine.step, self.sizes.steps)

    def mixed(self, batch: int, length: int, joining: int) -> float:
        prompt = self.prompt(joining)
        with self.decoding(batch, length):
            return self.median(lambda: (self.add(prompt, 1), self.engine.step()), self.sizes.steps // 2)

    def prefill(self, length: int) -> float:
        prompt = self.prompt(length)

        def alone() -> None:
            self.add(prompt, 1)
            self.drain()

        return self.median(alone, 1)

    def serve(self, at_once: int, requests: list[Request]) -> dict[str, Any]:
        """A request arrives as soon as another ends. Tokens that one step gives together have one gap before them."""
        waiting = collections.deque((self.prompt(one.prompt, n), one.answer) for n, one in enumerate(requests))
        arrivals: dict[str, list[float]] = {}  # of each request, and then of its tokens
        began, running, tokens = time.perf_counter(), 0, 0
        while waiting or running:
            while waiting and running < at_once:
                now, running = time.perf_counter(), running + 1
                arrivals[self.add(*waiting.popleft())[0]] = [now]
            outputs, now = self.engine.step(), time.perf_counter()
            for output in outputs:
                arrivals[output.request_id].append(now)
                tokens, running = tokens + len(output.outputs[0].token_ids), running - output.finished
        seconds, gaps = time.perf_counter() - began, [np.diff(times) * 1000 for times in arrivals.values()]
        first, between = [one[0] for one in gaps], np.concatenate([one[1:] for one in gaps])
        return {
            "tokens": tokens,
            "tokens_a_second": tokens / seconds,
            "first": np.percentile(first, PERCENTILES).tolist(),
            "between": np.percentile(between, PERCENTILES).tolist(),
        }

    def trace(self, at_once: int, count: int) -> dict[str, Any]:
        return self.serve(at_once, self.sizes.trace(count, self.seed))

    def warm_up(self) -> None:
        """Kernels that compile at their first use do so here: the traces' own prompts come, with short answers."""
        for at_once, count in self.sizes.traces:
            requests = self.sizes.trace(count, self.seed)[: at_once + 8]
            self.serve(at_once, [Request(one.prompt, 2 + one.answer // 50) for one in requests])

    def answers(self) -> list[tuple[list[int], engine.Answer]]:
        prompts = [self.prompt(length) for length in self.sizes.checked]
        return list(zip(prompts, engine.answers(self.llm, prompts, self.sizes.checked_tokens), strict=True))

    def spare_bytes(self) -> int:
        """The card's memory, less what torch has taken here for all but the cache."""
        taken = torch.accelerator.memory_reserved() - self.config.cache_config.kv_cache_memory_bytes
        return int(torch.accelerator.get_memory_info()[1] - taken)
