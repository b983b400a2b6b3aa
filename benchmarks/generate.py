"""`generate` at a long context: the stock model, a patched one, and a patched one with a package that has no rows.

    python benchmarks/generate.py [--results DIR] [--layers 6] [--context 32768] [--steps 64] [--tiny]

Attention has the real sizes of GLM-4.7-Flash and DeepSeek-V2-Lite, with random bf16 weights. There are fewer layers,
and each has the dense MLP of the model's first layer in place of experts. The vocabulary is the real one.

Tokens a second are those of generate's own greedy loop at batch 1, after the prefill and a few steps of warm-up. Under
graphs the stock model has a StaticCache, and its step is captured as ours is, with no torch.compile. Peak memory counts
the weights. The logits are those of decode steps on given tokens, against one float32 pass over the same tokens.
"""

import argparse
import copy
import functools
import gc
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import autotune
from autotune.codegen.builder import Builder
from autotune.emit.cached import cached_package, import_package
from autotune.emit.package import visible_archs
from autotune.files import read_yaml
from autotune.measure.gate import relative_error
from autotune.ops import operations
from autotune.patching.graphs import Replayed
from autotune.runtime.layer import OPERATIONS
from autotune.spaces.space import load_space
from autotune.tables.catalog import Listing
from autotune.workloads.models import presets

WARM_UP = 4  # tokens, from the prefill's to the first replay's
MOST_SECONDS = 0.5  # of timed steps
YARN = {
    "rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "beta_fast": 32.0, "beta_slow": 1.0,
    "mscale": 0.707, "mscale_all_dim": 0.707, "original_max_position_embeddings": 4096,
}  # fmt: skip
MODELS = {
    "glm-4.7-flash": ("Glm4MoeLiteConfig", {"intermediate_size": 10240, "vocab_size": 154880}),
    "deepseek-v2-lite": ("DeepseekV2Config", {"intermediate_size": 10944, "vocab_size": 102400}),
}
ROPES = {"glm-4.7-flash": {"rope_type": "default", "rope_theta": 1e6}, "deepseek-v2-lite": YARN}
TINY = {"hidden_size": 160, "intermediate_size": 64, "vocab_size": 128, "num_attention_heads": 2}
# cuDNN plans afresh for each new length, which would count against a stock model whose cache grows at every step.
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def stock_model(name: str, layers: int, device: str, changes: dict[str, int]) -> Any:
    """Projections are drawn at 1/sqrt(fan-in), and the latent's norm at 2, so that the softmax is far from flat."""
    kind, sizes = MODELS[name]
    given = read_yaml(presets()[name]) | sizes | changes
    config = getattr(transformers, kind)(
        **given, num_key_value_heads=given["num_attention_heads"], num_hidden_layers=layers,
        first_k_dense_replace=layers, mlp_layer_types=["dense"] * layers, rope_parameters=dict(ROPES[name]),
        max_position_embeddings=163840, bos_token_id=None, eos_token_id=None,
    )  # fmt: skip
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for key, weight in model.named_parameters():
        if weight.dim() == 2:
            weight.normal_(std=1 if "embed" in key else weight.shape[1] ** -0.5)
        elif "kv_a_layernorm" in key:
            weight.fill_(2)
    return model


def untuned_package() -> ModuleType:
    listings = [Listing(load_space(op), {}, visible_archs()) for op in operations(OPERATIONS)]
    with Builder() as builder:
        package = import_package(cached_package(listings, builder, warnings.warn))
    warnings.filterwarnings("ignore", category=package.UntunedWarning)
    return package


def capture_in_place_of_compiling(model: Any) -> Callable[..., Any]:
    """What generate calls for each decode step of a stock model with a static cache."""
    graph = None

    def step(**inputs: Any) -> Any:
        nonlocal graph
        tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
        names = list(tensors)
        graph = graph or Replayed(lambda *held: model(**inputs | dict(zip(names, held, strict=True))))
        return graph(*tensors.values())

    return step


class Clock:
    """A stopping criterion that times the steps after the warm-up. It stops a slow model early."""

    def __init__(self) -> None:
        self.steps, self.start, self.seconds, self.early_peak = -WARM_UP, 0.0, 0.0, 0

    def __call__(self, ids: Tensor, _: object) -> Tensor:
        self.steps += 1
        if ids.is_cuda:
            torch.cuda.synchronize()  # as generate is about to, to see whether it has finished
        if self.steps == 0:
            if ids.is_cuda:
                self.early_peak = torch.cuda.max_memory_allocated()
                torch.cuda.reset_peak_memory_stats()
            self.start = time.perf_counter()
        elif self.steps > 0:
            self.seconds = time.perf_counter() - self.start
        return ids.new_full((1,), self.seconds > MOST_SECONDS, dtype=torch.bool)


def speed(model: Any, prompt: Tensor, steps: int, graphs: bool, others: int) -> tuple[float, str]:
    """Tokens a second, and the other figures in words. `others` is the bytes that are not this model's."""
    clock = Clock()
    if prompt.is_cuda:
        torch.cuda.reset_peak_memory_stats()
    model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=WARM_UP + steps, do_sample=False,
        stopping_criteria=[clock], cache_implementation="static" if graphs else None,
    )  # fmt: skip
    words = f" over {clock.steps} steps"
    if prompt.is_cuda:
        early, late = ((peak - others) / 2**30 for peak in (clock.early_peak, torch.cuda.max_memory_allocated()))
        words += f"; peak {max(early, late):.2f} GiB, and {late:.2f} in decode"
    return clock.steps / clock.seconds, words


def forced_logits(model: Any, tokens: Tensor, steps: int) -> Tensor:
    cache = transformers.DynamicCache()
    model(tokens[:, :-steps], None, None, cache, logits_to_keep=1)
    return torch.cat([model(token, None, None, cache).logits[0] for token in tokens[:, -steps:].split(1, 1)])


class Comparison:
    """One model's figures, each printed as soon as it is known."""

    def __init__(self, name: str, stock: Any, context: int, steps: int) -> None:
        self.name, self.stock, self.steps, self.has_failed = name, stock, steps, False
        self.tokens = torch.randint(stock.config.vocab_size, (1, context + steps), device=stock.device)
        self.best_stock: dict[bool, float] = {}
        self.stock_error = torch.nan

    def report(self, label: str, measure: Callable[[], str]) -> None:
        start = time.perf_counter()
        try:
            line = measure()
        except Exception as error:
            traceback.print_exc()
            line, self.has_failed = f"failed with {type(error).__name__}", True
        print(f"{self.name:17}{label:31}{line}  [{time.perf_counter() - start:.1f} s]", flush=True)

    def timed(self, build: Callable[[], Any], graphs: bool, is_stock: bool = False) -> str:
        gc.collect()
        others = torch.cuda.memory_allocated() if self.tokens.is_cuda else 0
        model = build()
        if is_stock:
            model.get_compiled_call = lambda _: capture_in_place_of_compiling(model)
        rate, words = speed(model, self.tokens[:, : -self.steps], self.steps, graphs, others)
        if is_stock:
            self.best_stock[graphs] = max(rate, self.best_stock.get(graphs, 0))
            return f"{rate:7.1f} tokens/s{words}"
        gains = (f"{rate / best:.2f}x stock {mode(under)}" for under, best in self.best_stock.items())
        return f"{rate:7.1f} tokens/s{words}; {', '.join(gains)}"

    @functools.cached_property
    def exact(self) -> Tensor:
        wide = copy.deepcopy(self.stock).float()
        logits: Tensor = wide(self.tokens, use_cache=False, logits_to_keep=self.steps).logits[0]
        return logits

    def accuracy(self, build: Callable[[], Any], is_stock: bool = False) -> str:
        logits = forced_logits(build(), self.tokens, self.steps)
        error, worst = relative_error(logits, self.exact), float((logits - self.exact).abs().max())
        self.stock_error = error if is_stock else self.stock_error
        return f"relative L2 error {error:.2e} ({error / self.stock_error:.2f}x stock's), largest {worst:.3f}"

    def run(self, packages: Mapping[str, Callable[[], ModuleType]]) -> None:
        def patched(package: Callable[[], ModuleType]) -> Any:
            return autotune.patch_transformers(copy.deepcopy(self.stock), package())

        stock = functools.partial(copy.deepcopy, self.stock)
        ours = {label: functools.partial(patched, package) for label, package in packages.items()}
        with sdpa_kernel(WITHOUT_CUDNN):
            self.report("stock, eager, without cuDNN", functools.partial(self.timed, stock, False, True))
        for label, build in ({"stock": stock} | ours).items():
            for graphs in (False, True):
                self.report(f"{label}, {mode(graphs)}", functools.partial(self.timed, build, graphs, build is stock))
        with sdpa_kernel(WITHOUT_CUDNN):
            self.report("stock, logits", functools.partial(self.accuracy, stock, True))
        self.report("ours, logits", functools.partial(self.accuracy, ours["ours"]))


def mode(graphs: bool) -> str:
    return "in graphs" if graphs else "eager"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--results", help="the tables for the tuned package")
    parser.add_argument("--model", choices=MODELS, action="append", help="by default, both")
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--context", type=int, default=32768)
    parser.add_argument("--steps", type=int, default=64)
    parser.add_argument("--tiny", action="store_true", help="a trial on the CPU, whose figures mean nothing")
    given = parser.parse_args()
    if not (given.tiny or torch.cuda.is_available()):
        parser.error("this needs a CUDA GPU, and torch finds none. --tiny runs a trial on the CPU.")
    layers, context, steps = (2, 70, 3) if given.tiny else (given.layers, given.context, given.steps)
    device, card = ("cpu", "the CPU") if given.tiny else ("cuda", torch.cuda.get_device_name())
    print(f"{card}, transformers {transformers.__version__}: {layers} layers with dense MLPs, random bf16 weights,")
    print(f"batch 1, {context} tokens of context and {steps} decode steps", flush=True)
    packages = {
        "ours": functools.cache(lambda: autotune.load(given.results)),
        "untuned": functools.cache(untuned_package),
    }
    failures = 0
    for name in given.model or MODELS:
        torch.manual_seed(0)
        comparison = Comparison(name, stock_model(name, layers, device, TINY if given.tiny else {}), context, steps)
        comparison.run(packages)
        failures += comparison.has_failed
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
