"""Our caches hold what stock's hold, so that one engine can read another's through a KV connector."""

import pytest
import torch

from tests.vllm_plugin.judging import Served
from tests.vllm_plugin.models import DENSE, PAGE, SPARSE, prompts_of

E4M3 = torch.float8_e4m3fn
BF16_DISTANCE, E4M3_DISTANCE = 0.015, 0.04  # a few roundings of bf16, and under one of e4m3


def numbers(pages):
    """The parts of each row of a cache's pages, whichever of the four formats they have."""
    width, rows = pages.shape[-1], pages.flatten(0, -2)
    if pages.itemsize == 2 or width == 576:
        return (rows.view(E4M3) if pages.itemsize == 1 else rows).float().split([512, 64], 1)
    if width == 656:
        latent, scales, rope = (part.contiguous() for part in rows.view(torch.uint8).split([512, 16, 128], 1))
        scales = scales.view(torch.float32).repeat_interleave(128, 1)
        return latent.view(E4M3).float() * scales, rope.view(torch.bfloat16).float()
    keys, scales = (part.contiguous() for part in pages.flatten(1).split([PAGE * 128, PAGE * 4], 1))
    return (keys.view(E4M3).view(-1, 128).float() * scales.view(torch.float32).view(-1, 1)).split(64, 1)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


CASES = [(DENSE, "fp8"), slow("deepseek-v2-lite", "auto"), slow("deepseek-v3.2", "auto"), slow(SPARSE, "fp8")]


@pytest.mark.parametrize(("name", "cache"), CASES)
def test_the_caches_hold_what_stocks_hold(launch, model, device, name, cache):
    settings = {"kv_cache_dtype": cache, "block_size": PAGE, "enforce_eager": device == "cpu"}
    served, [prompt] = launch.served(model(name), with_stock=True, **settings), prompts_of(device, 70)
    served.check([prompt], 16)

    [ours], [stocks] = served.each("on_workers", "cached_pages", prompt)

    assert ours and {k: (v.shape, v.dtype) for k, v in ours.items()} == {
        k: (v.shape, v.dtype) for k, v in stocks.items()
    }
    for layer, pages in ours.items():
        limit = E4M3_DISTANCE if pages.itemsize == 1 else BF16_DISTANCE
        for one, other in zip(numbers(pages), numbers(stocks[layer]), strict=True):
            assert (one - other)[: len(prompt)].norm() < limit * other[: len(prompt)].norm(), layer


@pytest.mark.parametrize("writer", ["stock", slow("ours")])
def test_one_engine_continues_from_the_others_cache(launch, model, device, tmp_path, writer):
    """vLLM's example connector saves a dense model's layers to files, when one step takes the whole prompt."""
    connector = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
    connector["kv_connector_extra_config"] = {"shared_storage_path": str(tmp_path)}
    settings = {"kv_transfer_config": connector, "block_size": PAGE, "enforce_eager": device == "cpu"}
    both, prompts = launch.served(model(DENSE), with_stock=True, **settings), prompts_of(device, 70)

    def served_by(engine):
        if engine == "ours":
            return Served(both.judge, device, both.ours).check(prompts, 4)
        answers, [report] = both.stock.generate(prompts, 4)
        both.judge.error(prompts, answers)
        return report["steps"]

    written, read = served_by(writer), served_by({"stock": "ours", "ours": "stock"}[writer])

    assert written[0]["reused"] == [0] and read[0]["reused"] == [len(prompts[0]) // PAGE * PAGE]
