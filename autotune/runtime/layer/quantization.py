"""What quantization_config says of attention. How it stores the rest of the model does not matter."""

import re
from collections.abc import Iterable, Sequence

from ..formats import GROUP
from .settings import Settings

# Each tool has its own name for the modules that it leaves in 16 bits.
SKIP_LISTS = (
    "modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules", "exclude", "llm_int8_skip_modules",
)  # fmt: skip
ROOTS = ("model", "language_model.model", "model.language_model")  # of a layer's name in a checkpoint
BLOCK = [GROUP, GROUP]
FIX = f"Attention must be 16-bit, or e4m3 in blocks of {BLOCK} with dynamic activations. Dequantise its weights."


def require_block_fp8(scheme: Settings) -> None:
    """For a checkpoint in which attention is quantised."""
    method = scheme.choice("quant_method", ["fp8", "w4afp8"], FIX)  # the second has 4 bits in its experts alone
    scheme.choice("fmt", ["e4m3", "fp8", "fp8_e4m3", "float8_e4m3fn"], FIX, "e4m3")
    scheme.choice("weight_block_size", [BLOCK, tuple(BLOCK)], FIX, BLOCK if method == "w4afp8" else None)
    scheme.choice("activation_scheme", ["dynamic"], FIX, "dynamic")
    scheme.choice("scale_fmt", ["float", "ue8m0"], FIX, "float")


def quantizes_attention(scheme: Settings, projections: Sequence[str], layers: int) -> bool:
    """Whether it covers one of those modules of self_attn, in any layer."""
    if not scheme.values or _is_for_the_cache_alone(scheme):
        return False
    skipped = [name for key in SKIP_LISTS for name in scheme.names(key)]
    skipped += [f"re:{rule[2:]}" for rule in scheme.section("dynamic").given if rule.startswith("-:")]  # GPTQ's
    exceptions = scheme.section("extra_config")  # AutoRound's
    skipped += [name for name in exceptions.values if exceptions.section(name).size("bits", 1) >= 16]
    targets = _targets(scheme)
    skips, covers = _pattern(scheme, skipped), _pattern(scheme, ["*"] if "Linear" in targets else targets or ["*"])
    modules = (
        [f"{root}.layers.{layer}.self_attn.{name}" for root in ROOTS] for layer in range(layers) for name in projections
    )
    return any(any(map(covers.match, names)) and not any(map(skips.match, names)) for names in modules)


def _is_for_the_cache_alone(scheme: Settings) -> bool:
    has_weights = scheme.values.get("config_groups") or scheme.values.keys() & {"quant_algo", "weight_block_size"}
    return ("kv_cache_scheme" in scheme or "kv_cache_quant_algo" in scheme) and not has_weights


def _targets(scheme: Settings) -> list[str]:
    """The modules that it names as quantised. Each tool has its own way, and some name none."""
    groups, stages = scheme.section("config_groups"), scheme.values.get("modules_in_block_to_quantize")
    names = list(scheme.section("quantized_layers").given)
    for group, value in groups.values.items():
        names += groups.names(group) if isinstance(value, list) else groups.section(group).names("targets")
    for stage in stages if isinstance(stages, list) else ():
        names += Settings({"modules_in_block_to_quantize": stage}, scheme.name).names("modules_in_block_to_quantize")
    return names


def _pattern(scheme: Settings, entries: Iterable[str]) -> re.Pattern[str]:
    """An entry is a regular expression, or some whole parts of a module's name, in which * stands for any text."""
    expressions, names = ["(?!)"], ["(?!)"]
    for entry in entries:
        if entry.startswith(("re:", ".*")) or "\\" in entry:
            expressions.append(entry.removeprefix("re:"))
        else:
            names.append(re.escape(entry.strip(".")).replace(r"\*", ".*"))
    try:
        return re.compile("|".join([*expressions, rf"(.*\.)?({'|'.join(names)})(\.|$)"]))
    except re.error as error:
        raise ValueError(f"{scheme.name} names modules by a broken expression: {error.msg}. Correct it.") from None
