"""RoPE's frequencies and YaRN's two factors, from either spelling of config.json."""

import math
from typing import NamedTuple

from ..cache.layout import ROPE
from .settings import Settings

THETA = 10000.0  # what transformers assumes


class Rope(NamedTuple):
    frequencies: list[float]  # radians a position, for each pair
    factor: float = 1.0  # on cos and sin
    softmax_factor: float = 1.0


def read_rope(config: Settings) -> Rope:
    own = config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")
    holder = next((one for one in (own, config.section("rope_parameters")) if "rope_theta" in one), config)
    theta = holder.number("rope_theta", THETA, above=1)
    for one in (own, config):
        one.choice("partial_rotary_factor", [1], f"The layer turns all {ROPE} RoPE channels. Give 1.", 1)
    own.choice("llama_4_scaling_beta", [0], "The layer does not scale queries by their position. Give 0.", 0)
    fix = "The layer has plain RoPE and YaRN only. Give 'default' or 'yarn'."
    unnamed = None if "factor" in own else "default"
    kind = own.choice("type" if "rope_type" not in own else "rope_type", ("default", "yarn"), fix, unnamed)
    plain = [theta ** (-channel / ROPE) for channel in range(0, ROPE, 2)]
    return _yarn(own, theta, plain) if kind == "yarn" else Rope(plain)


def _yarn(own: Settings, theta: float, plain: list[float]) -> Rope:
    """Pairs that turn often within the original length stay, slow ones are stretched, and a ramp joins them."""
    stretch, original = own.number("factor"), own.size("original_max_position_embeddings")

    def pair_that_turns(times: float) -> float:
        return ROPE * math.log(original / (math.tau * times)) / (2 * math.log(theta))

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(stretch, 1))

    low, high = pair_that_turns(own.number("beta_fast", 32)), pair_that_turns(own.number("beta_slow", 1))
    if own.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, ROPE - 1)
    ramp = (min(max((pair - low) / max(high - low, 0.001), 0), 1) for pair in range(len(plain)))
    frequencies = [frequency * (1 - share + share / stretch) for frequency, share in zip(plain, ramp, strict=True)]
    rotary, overall = (own.number(key) if own.values.get(key) else 0 for key in ("mscale", "mscale_all_dim"))
    factor = magnitude(rotary) / magnitude(overall) if rotary and overall else magnitude(1)
    return Rope(frequencies, own.number("attention_factor", factor), magnitude(overall) ** 2)
