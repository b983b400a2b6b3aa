"""RoPE's frequencies and YaRN's two factors, from either spelling of config.json, as transformers reads it."""

import math
from typing import NamedTuple

from ..formats import MLA
from .settings import Settings

THETA = 10000.0  # what transformers assumes
ORIGINAL = "original_max_position_embeddings"
KEYS = ("rope_scaling", "rope_parameters", "rope_theta", ORIGINAL)
TYPE_KEYS = ("rope_type", "type")
YARN_KEYS = ("factor", ORIGINAL, "beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim", "attention_factor")
# Keys of the section that other models or engines apply, at the values where they change nothing.
NEUTRAL = {
    "partial_rotary_factor": 1, "llama_4_scaling_beta": 0, "attn_factor": 1, "extrapolation_factor": 1,
    "apply_yarn_scaling": True, "apply_scale": True,
}  # fmt: skip


class Rope(NamedTuple):
    frequencies: list[float]  # radians a position, for each pair
    factor: float = 1.0  # on cos and sin
    softmax_factor: float = 1.0


def read_rope(config: Settings) -> Rope:
    own = config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")
    holder = own if "rope_theta" in own.given else config
    theta = holder.number("rope_theta", None if "rope_theta" in holder.given else THETA, above=1)
    named, fix = "rope_type" if "rope_type" in own else "type", "The layer has plain RoPE and YaRN only."
    kind = own.choice(named, ("default", "yarn"), fix, None if "factor" in own else "default")
    if own.values.get("type", kind) != kind:
        raise own.error("type", f"Make it agree with rope_type, which is {kind!r}.")
    for key, value in own.values.items():
        if key not in (*TYPE_KEYS, "rope_theta", *YARN_KEYS) and value != NEUTRAL.get(key):
            raise own.unsupported(key, f"{fix} Remove it only if the model is right without it.")
    replaced, used = config.section("rope_parameters"), own.values | {"rope_theta": theta}
    for key, value in replaced.values.items():
        if key not in TYPE_KEYS and value != used.get(key, NEUTRAL.get(key)):
            raise replaced.error(key, "rope_scaling replaces that section, and differs there. Merge the two into one.")
    plain = [theta ** (-channel / MLA.rope) for channel in range(0, MLA.rope, 2)]
    return _yarn(config, own, theta, plain) if kind == "yarn" else Rope(plain)


def _yarn(config: Settings, own: Settings, theta: float, plain: list[float]) -> Rope:
    """Pairs that turn often within the original length stay, slow ones are stretched, and a ramp joins them."""
    if ORIGINAL in config or ORIGINAL in own or "max_position_embeddings" not in config:
        original = (config if ORIGINAL in config else own).number(ORIGINAL)
    else:
        original = config.number("max_position_embeddings")
    is_implied = "factor" in own.given and "factor" not in own and "max_position_embeddings" in config
    stretch = config.number("max_position_embeddings") / original if is_implied else own.number("factor")

    def pair_that_turns(times: float) -> float:
        return MLA.rope * math.log(original / (math.tau * times)) / (2 * math.log(theta))

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(stretch, 1))

    def nonzero(key: str, default: float) -> float:
        return own.number(key) if own.values.get(key) else default

    low, high = pair_that_turns(nonzero("beta_fast", 32)), pair_that_turns(nonzero("beta_slow", 1))
    if own.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, MLA.rope - 1)
    ramp = (min(max((pair - low) / max(high - low, 0.001), 0), 1) for pair in range(len(plain)))
    frequencies = [frequency * (1 - share + share / stretch) for frequency, share in zip(plain, ramp, strict=True)]
    rotary, overall = nonzero("mscale", 0), nonzero("mscale_all_dim", 0)
    factor = magnitude(rotary) / magnitude(overall) if rotary and overall else magnitude(1)
    return Rope(frequencies, own.number("attention_factor", factor), magnitude(overall) ** 2)
