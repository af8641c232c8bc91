"""Sampling on CUDA. With built-in parts alone, only the token and its log-probability reach the host."""

from typing import Any

import numpy as np

from genloop.arrays import Tokens
from genloop.runtime.cuda import CudaDevice
from genloop.runtime.device import Rows
from genloop.sampling.bitmask import Bitmask
from genloop.sampling.processors import SparseProcessor
from genloop.sampling.sampler import (
    Chooser,
    Processor,
    Sampler,
    checked_logits,
    checked_token,
    greedy,
    inverse_temperature,
    next_draw,
)


class CudaPicker:
    def __init__(self, device: CudaDevice) -> None:
        self._device = device
        self._kernels = device.kernels

    def pick(
        self, sampler: Chooser | None, history: Tokens, logits: Rows, allowed: Bitmask | None
    ) -> tuple[int, float]:
        """As `pick_on_host`, for CuPy's logits [vocab]."""
        kernels = self._kernels
        with self._device.scope():
            is_plain_sampler = sampler is None or (type(sampler) is Sampler and not sampler.processors)
            only_reads = is_plain_sampler and allowed is None
            working = logits if only_reads else logits.copy()
            if allowed is not None:
                kernels.bitmask(working, allowed)
            if sampler is None:
                choice = kernels.argmax(working)
            elif type(sampler) is Sampler:  # a subclass may have a __call__ of its own
                for processor in sampler.processors:
                    working = self._process(processor, history, working)
                choice = self._draw(sampler, working)
            else:
                chosen = sampler(history, self._shown_to(sampler, working))
                choice = kernels.choice_of(checked_token(chosen, len(logits)))
            kernels.logprob(logits, choice)
            token, score = kernels.read_choice(choice)
            if token < 0:  # the kernel found a NaN, or no token to choose
                greedy(history, self._device.to_host(working, copy=False))  # raises, and says why
        return token, score

    def _shown_to(self, callback: Any, logits: Rows) -> Any:
        """A user's callback gets a NumPy copy, unless it has `on_device = True`."""
        return logits if getattr(callback, "on_device", False) else self._device.to_host(logits, copy=True)

    def _process(self, processor: Processor, history: Tokens, logits: Rows) -> Rows:
        if isinstance(processor, SparseProcessor) and type(processor).__call__ is SparseProcessor.__call__:
            edit = processor.edit(history, len(logits))
            self._kernels.penalize(logits, edit.tokens, edit.shifts, edit.factor)
            return logits
        result = checked_logits(processor, processor(history, self._shown_to(processor, logits)), logits.shape)
        return self._device.cupy.array(result, np.float32, order="C")

    def _draw(self, sampler: Sampler, logits: Rows) -> Any:
        if sampler.temperature == 0:
            return self._kernels.argmax(logits)
        # To the kernel, these defaults mean that a filter is off.
        top_k = sampler.top_k or 0
        top_p = sampler.top_p or 1.0
        min_p = sampler.min_p or 0.0
        scale = inverse_temperature(sampler.temperature)
        return self._kernels.sample(logits, scale, top_k, top_p, min_p, next_draw(sampler))
