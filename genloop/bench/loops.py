"""The loops that people write by hand over an unchanged graph, each one step better than the last."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from genloop.loading.sources import find_manifest
from genloop.runtime.device import Device
from genloop.runtime.devices import open_device


class PlainLoop:
    """`session.run`, with the cache passed in and out as NumPy arrays."""

    def __init__(self, source: str, threads: int, device: str = "cpu", cache: Any = None, **sizes: Any) -> None:
        """`cache` (pairs of past and present names) and `sizes` (manifest fields) fill in what the configs omit."""
        self.manifest = dataclasses.replace(find_manifest(Path(source), "cpu", None), **sizes)
        self.names = dataclasses.replace(self.manifest.names, cache=cache or self.manifest.names.cache)
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        self.device = open_device(device)
        self.device.captures = False
        self.session = self.device.open_session(self.manifest.decoder, options)
        self.types = {arg.name: arg.type for arg in self.session.get_inputs()}
        self.dtype = np.dtype(np.float16 if "16" in self.types[self.names.cache[0][0]] else np.float32)
        self.length = 0
        self.cache: list[Any] = []  # each [1, kv_heads, length, head_dim]

    def feeds(self, tokens: list[int]) -> dict[str, NDArray[Any]]:
        """The inputs other than the cache, for a pass that appends these tokens."""
        start = self.length
        self.length += len(tokens)
        feeds = {
            self.names.ids: np.array([tokens], np.int64),
            self.names.mask: np.ones((1, self.length), np.int64),
            self.names.positions: np.arange(start, self.length)[None],
        }
        return {name: array for name, array in feeds.items() if name in self.types}

    def start(self, tokens: list[int]) -> NDArray[Any]:
        self.length = 0
        self.reset()
        return self.extend(tokens)

    def reset(self) -> None:
        self.cache = [
            np.zeros((1, self.manifest.kv_heads, 0, self.manifest.head_dim), self.dtype) for _ in self.names.cache
        ]

    def extend(self, tokens: list[int]) -> NDArray[Any]:
        pasts, presents = zip(*self.names.cache, strict=True)
        feeds = self.feeds(tokens) | dict(zip(pasts, self.cache, strict=True))
        logits, *self.cache = self.session.run([self.names.logits, *presents], feeds)
        return np.asarray(logits[0, -1])

    def rewind(self, length: int) -> None:
        self.length = length
        self.cache = [np.ascontiguousarray(array[:, :, :length]) for array in self.cache]


class BoundOutputs(PlainLoop):
    """Outputs stay OrtValues, and each present is bound as the next past. The graph still copies the cache."""

    def reset(self) -> None:
        super().reset()
        self.cache = list(map(ort.OrtValue.ortvalue_from_numpy, self.cache))

    def extend(self, tokens: list[int]) -> NDArray[Any]:
        binding = self.session.io_binding()
        binding.bind_output(self.names.logits)
        for (past, present), value in zip(self.names.cache, self.cache, strict=True):
            binding.bind_ortvalue_input(past, value)
            binding.bind_output(present)
        logits = self.run(binding, tokens)
        self.cache = binding.get_outputs()[1:]
        return logits

    def run(self, binding: ort.IOBinding, tokens: list[int]) -> NDArray[Any]:
        feeds = self.feeds(tokens)
        for name, array in feeds.items():
            binding.bind_cpu_input(name, array)
        self.session.run_with_iobinding(binding)
        return np.array(binding.get_outputs_as_ortvaluevector()[0].numpy()[0, -1])

    def rewind(self, length: int) -> None:
        self.cache = [value.numpy() for value in self.cache]
        super().rewind(length)
        self.cache = list(map(ort.OrtValue.ortvalue_from_numpy, self.cache))


class SharedCache(BoundOutputs):
    """Past and present are one buffer, bound once. Logits are still computed for every token of a prompt."""

    def reset(self) -> None:
        manifest = self.manifest
        device = Device()
        shape = (1, manifest.kv_heads, min(manifest.context_length, 4096), manifest.head_dim)
        self.cache = [ort.OrtValue.ortvalue_from_numpy(device.allocate(shape, self.dtype)) for _ in self.names.cache]
        self.binding = self.session.io_binding()
        self.binding.bind_output(self.names.logits)
        for (past, present), value in zip(self.names.cache, self.cache, strict=True):
            self.binding.bind_ortvalue_input(past, value)
            self.binding.bind_ortvalue_output(present, value)

    def extend(self, tokens: list[int]) -> NDArray[Any]:
        self.binding.bind_output(self.names.logits)
        return self.run(self.binding, tokens)

    def rewind(self, length: int) -> None:
        self.length = length
