"""Rotary embeddings, from either of the two ways in which transformers writes them in a config."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from genloop.converter.config import FULL, SLIDING, Config
from genloop.converter.yarn import yarn_amplitude, yarn_frequencies

_MAX_STRETCH = 1 << 24


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians per position, for each pair of features
    long: tuple[float, ...] = ()  # replace `frequencies` at every position, once past `threshold` tokens
    threshold: int = 0
    amplitude: float = 1
    reach: int = 0  # the context that it was stretched to, which a config may leave unsaid

    def tables(self, positions: int, long: bool = False) -> dict[str, NDArray[np.float32]]:
        """Cosines and sines, `[positions, pairs]`."""
        frequencies = np.array(self.long if long else self.frequencies, np.float32)
        angles = np.outer(np.arange(positions, dtype=np.float32), frequencies)  # float32, as in transformers
        return {"cos": np.cos(angles) * np.float32(self.amplitude), "sin": np.sin(angles) * np.float32(self.amplitude)}


def rope_settings(config: Config) -> Config:
    """transformers 5 keeps everything in rope_parameters. Before, some of it lay beside rope_scaling."""
    beside = {key: config.number(key) for key in ("rope_theta", "partial_rotary_factor") if config.get(key) is not None}
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters").with_defaults(beside)
    original = config.get("original_max_position_embeddings")
    if original is not None:
        return rope.with_values({"original_max_position_embeddings": original})
    return rope


def global_rope_settings(config: Config) -> Config:
    """Of the layers with full attention, in a model that has another rope for its local ones, as Gemma 3 has."""
    settings = config.section("rope_scaling").with_defaults(_rope_section(config, FULL).values)
    return _completed(settings, config, config.number("rope_theta", 1e6))


def local_rope_settings(config: Config) -> Config:
    """Of the layers with a sliding window, in such a model."""
    return _completed(_rope_section(config, SLIDING), config, config.number("rope_local_base_freq", 1e4))


def _rope_section(config: Config, kind: str) -> Config:
    by_kind = config.section("rope_parameters")
    if by_kind.values.keys() - {FULL, SLIDING}:
        raise config.damaged(f"rope_parameters must have the sections {FULL} and {SLIDING}, and nothing else")
    return by_kind.section(kind)


def _completed(section: Config, config: Config, theta: float) -> Config:
    beside = {"rope_theta": theta, "partial_rotary_factor": config.get("partial_rotary_factor")}
    section = section.with_values({"truncate": True})  # transformers does not read yarn's from these sections
    return section.with_defaults(beside)


def rope_type(settings: Config) -> str:
    return str(settings.get("rope_type") or settings.get("type") or "default")


def read_rope(settings: Config, head_dim: int, context: int, partial: bool = False) -> Rope:
    """`partial` says whether the architecture can rotate only a part of each head."""
    if nested := [key for key, value in settings.values.items() if isinstance(value, dict)]:
        raise settings.unsupported(f"a rope of its own for {nested[0]}")
    fraction = settings.number("partial_rotary_factor", 1)
    width = int(head_dim * fraction)
    if fraction != 1 and (not partial or width % 16 or not 0 < width <= head_dim):
        raise settings.unsupported(f"partial_rotary_factor {fraction} on heads of size {head_dim}")
    exponents = np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
    periods = (settings.number("rope_theta", 10000) ** exponents.astype(float)).astype(np.float32)
    base = 1 / periods
    kind = rope_type(settings)
    if kind == "default":
        return Rope(tuple(base))
    if kind not in ("linear", "llama3", "longrope", "yarn"):
        raise settings.unsupported(f"the rope type {kind!r}")
    original = settings.size("original_max_position_embeddings", context)
    if kind == "longrope":
        return _long_rope(settings, periods, original, context)
    if kind == "yarn":
        return _yarn(settings, periods, original, context)
    factor = settings.number("factor")
    if kind == "linear":
        return Rope(tuple(base / np.float32(factor)))
    # Waves that turn often within the original context are kept, slow ones are stretched, the rest are blended.
    low = settings.number("low_freq_factor")
    high = settings.number("high_freq_factor")
    if low >= high:
        raise settings.damaged("the rope's low_freq_factor must be below its high_freq_factor")
    wavelengths = 2 * math.pi / base
    kept = np.clip((original / wavelengths - low) / (high - low), 0, 1)
    return Rope(tuple((1 - kept) * base / factor + kept * base))


def _yarn(settings: Config, periods: NDArray[np.float32], original: int, context: int) -> Rope:
    factor = settings.number("factor", context / original if "factor" in settings.values else None)
    if factor > _MAX_STRETCH:
        raise settings.damaged(f"the rope's factor is {factor}, and the limit is {_MAX_STRETCH}")
    frequencies = yarn_frequencies(settings, periods, original, factor)
    # Without an original length, the stated context may be either the old or the stretched one. The shorter is safe.
    reach = int(original * factor) if settings.get("original_max_position_embeddings") else 0
    return Rope(tuple(frequencies), amplitude=yarn_amplitude(settings, factor), reach=reach)


def _long_rope(settings: Config, periods: NDArray[np.float32], original: int, context: int) -> Rope:
    def stretched(key: str) -> tuple[float, ...]:
        factors = settings.get(key)
        is_valid = isinstance(factors, list) and all(type(f) in (int, float) and 0 < f < math.inf for f in factors)
        if not is_valid or len(factors) != len(periods):
            raise settings.damaged(f"the rope's {key} must be a list of {len(periods)} positive numbers")
        return tuple(1 / (np.array(factors, np.float32) * periods))

    stretch = max(settings.number("factor", context / original), 1)
    amplitude = settings.number("attention_factor", math.sqrt(1 + math.log(stretch) / math.log(max(original, 2))))
    return Rope(stretched("short_factor"), stretched("long_factor"), original, amplitude)
