"""Runs the embedding stage before each pass of a decoder that takes embeddings. Its result never leaves the device."""

import numpy as np
from numpy.typing import NDArray

from genloop.errors import InputError
from genloop.executor.conditioning import Span
from genloop.executor.passes import Chunk
from genloop.manifest import FEATURE_ROWS, FEATURES, TensorNames
from genloop.runtime.device import Buffer
from genloop.runtime.stage import Binding, Stage

_KEPT_TOKENS = 32  # buffers for more are given back after their pass


class Embedder:
    def __init__(self, stage: Stage, decoder: Stage, names: TensorNames) -> None:
        self._stage, self._names, self._binding = stage, names, Binding(stage, stage.device)
        widths = (specs[names.embeds].shape[-1] for specs in (decoder.inputs, stage.outputs))
        self.width = next((width for width in widths if isinstance(width, int)), 0) or self._measure()
        self._no_features = stage.device.upload(np.zeros((1, self.width), np.float32))
        self._outputs: dict[tuple[int, ...], Buffer] = {}

    def _measure(self) -> int:
        probe = {self._names.ids: np.array([[0]]), FEATURES: np.zeros((1, 1)), FEATURE_ROWS: np.array([[-1]])}
        return int(self._stage.run(probe)[self._names.embeds].shape[-1])

    def check(self, spans: list[Span]) -> None:
        for span in (span for span in spans if span.features.shape[-1] != self.width):
            raise InputError(
                f"The vision stage's features are {span.features.shape[-1]} wide, and the decoder's embeddings "
                f"{self.width}. Use stages of one export."
            )

    def run(self, ids: NDArray[np.int64], chunks: list[Chunk], starts: list[int]) -> Buffer:
        """`starts` has each chunk's flat index in `ids`. The next call may reuse the result."""
        span, rows = None, np.full(ids.shape, -1, np.int64)
        for chunk, start in zip(chunks, starts, strict=True):
            for span, shown in chunk.spans:
                rows.flat[span.positions[shown.start : shown.stop] - chunk.slot.cached + start] = shown
        output = self._outputs.get(ids.shape)
        if output is None:
            output = self._stage.device.empty((*ids.shape, self.width), self._stage.outputs[self._names.embeds].dtype)
            if ids.size <= _KEPT_TOKENS:
                self._outputs[ids.shape] = output
        if self._binding.attached.get(self._names.embeds) is not output:
            self._binding.attach_output(self._names.embeds, output)
        self._binding.attach_held(FEATURES, span.features if span else self._no_features)
        self._binding.run({self._names.ids: np.where(rows < 0, ids, 0) if span else ids, FEATURE_ROWS: rows})
        return output
