"""Rotary frequencies, from either of the two ways in which transformers writes them in a config."""

import math

import numpy as np
from numpy.typing import NDArray

from genloop.converter.checkpoint import Checkpoint
from genloop.converter.unsupported import unsupported


def frequencies(checkpoint: Checkpoint, head_dim: int) -> NDArray[np.float32]:
    config = checkpoint.config
    rope = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if config.get(key) is not None}
    rope.update(config.get("rope_scaling") or config.get("rope_parameters") or {})
    if rope.get("partial_rotary_factor", 1) != 1:
        raise unsupported(checkpoint.folder, f"partial_rotary_factor {rope['partial_rotary_factor']}")
    for key in rope.keys() & {"rope_theta", "factor"}:
        rope[key] = checkpoint.positive(key if key == "rope_theta" else "the rope's factor", rope[key])
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    base: NDArray[np.float32] = 1 / (float(rope.get("rope_theta", 10000)) ** exponents.astype(float)).astype(np.float32)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return base
    if kind == "linear":
        return base / np.float32(rope["factor"])
    if kind == "llama3":
        # Waves that turn often within the original context are kept, slow ones are stretched, the rest are blended.
        turns = rope["original_max_position_embeddings"] / (2 * math.pi / base)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = np.clip((turns - low) / (high - low), 0, 1)
        return np.asarray((1 - kept) * base / rope["factor"] + kept * base, np.float32)
    raise unsupported(checkpoint.folder, f"the rope type {kind!r}")
