"""OpenVINO as a contender, with its default settings, on the stateful model that make_openvino.py writes."""

from pathlib import Path

import numpy as np
import openvino as ov
from numpy.typing import NDArray


class OpenVinoBackend:
    def __init__(self, source: str, threads: int) -> None:
        model = ov.Core().compile_model(Path(source, "model.xml"), "CPU", {"INFERENCE_NUM_THREADS": threads})
        self.request = model.create_infer_request()
        self.length = 0

    def start(self, tokens: list[int]) -> NDArray:
        self.request.reset_state()
        self.length = 0
        return self.extend(tokens)

    def extend(self, tokens: list[int]) -> NDArray:
        start = self.length
        self.length += len(tokens)
        inputs = {
            "input_ids": np.array([tokens], np.int64),
            "attention_mask": np.ones((1, self.length), np.int64),
            "position_ids": np.arange(start, self.length, dtype=np.int64)[None],
            "beam_idx": np.zeros(1, np.int32),
        }
        return self.request.infer(inputs, share_inputs=True, share_outputs=True)["logits"][0, -1].copy()

    def rewind(self, length: int) -> None:
        """A stateful model has no other way than to read each cache out and to set its beginning."""
        for cache in self.request.query_state():
            kept = cache.state.data[:, :, :length]  # [1, kv_heads, length, head_dim]
            cache.state = ov.Tensor(np.ascontiguousarray(kept))
        self.length = length
