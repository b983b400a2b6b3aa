"""Starts vLLM's engine in this process, which must have `environment.py`'s environment, and asks it for logits."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

LARGEST = 20
SETTINGS = {"skip_tokenizer_init": True, "logprobs_mode": "raw_logits"}
WITHOUT_GPU = {
    "enable_extensible_kv_cache": False,  # it maps memory through the driver
    # Dynamo and vLLM's splitting run. Inductor would compile C++ for minutes, which no pretended graph could capture.
    "compilation_config": {"backend": "eager", "pass_config": {"fuse_norm_quant": False, "fuse_act_quant": False}},
}


class Answer(TypedDict):
    tokens: list[int]
    largest: list[list[int]]  # at each step, the tokens with the largest logits
    logits: list[list[float]]  # theirs


def settings_for(device: str, settings: dict[str, Any]) -> dict[str, Any]:
    merged: dict[str, Any] = SETTINGS | (WITHOUT_GPU if device == "cpu" else {})
    return merged | {key: merged.get(key, {}) | one if isinstance(one, dict) else one for key, one in settings.items()}


def start(model: Path, device: str, **settings: Any) -> Any:
    from vllm import LLM

    return LLM(str(model), **settings_for(device, settings))


def prompt_of(length: int, seed: int, vocabulary: int) -> list[int]:
    return random.Random(f"{length} {seed}").choices(range(vocabulary), k=length)


def greedy(tokens: int, **others: Any) -> Any:
    from vllm import SamplingParams

    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **others)


def answers(llm: Any, prompts: Sequence[Sequence[int]], tokens: int) -> list[Answer]:
    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    outputs = [one.outputs[0] for one in llm.generate(requests, greedy(tokens, logprobs=LARGEST), use_tqdm=False)]
    return [
        Answer(
            tokens=list(output.token_ids),
            largest=[list(step)[:LARGEST] for step in output.logprobs],
            logits=[[entry.logprob for entry in step.values()][:LARGEST] for step in output.logprobs],
        )
        for output in outputs
    ]
