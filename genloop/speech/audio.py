"""Audio from a file or an array, as mono float32 at a model's rate. Only the part that is in use is held."""

import contextlib
import io
import itertools
import os
from collections.abc import Generator, Iterable, Iterator
from typing import IO, Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from genloop import arguments
from genloop.errors import InputError

RATE = 16_000
MIN_RATE, MAX_RATE = 1_000, 1_536_000
MAX_CHANNELS = 64
MAX_PEAK = 100  # floats may clip well past 1, but not by as much as integers that were never scaled
_BLOCK_FRAMES = 1 << 16

Samples = NDArray[np.float32]
AudioSource = str | os.PathLike[str] | bytes | IO[bytes] | ArrayLike
Block = tuple[NDArray[Any], float]  # [frames, channels], and their rate


class Audio:
    """Reads forward only. Close it, or use `with`."""

    def __init__(self, source: AudioSource, sample_rate: float | None = None) -> None:
        self._given_rate = None if sample_rate is None else _checked_rate("sample_rate", sample_rate)
        self._name, self._stated_seconds = "The audio", 0.0
        self._held, self._offset = np.empty(0, np.float32), 0
        is_file = isinstance(source, str | os.PathLike | bytes | bytearray | memoryview) or hasattr(source, "read")
        self._source = self._file_blocks(source) if is_file else self._array_blocks(source)
        self._blocks = self._resampled(self._source)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._source.close()

    @property
    def seconds(self) -> float:
        """The whole length, as far as it is known yet."""
        return max(self._stated_seconds, (self._offset + len(self._held)) / RATE)

    def read(self, start: int, count: int) -> Samples:
        """Up to `count` samples from `start` on. Those before `start` are gone after this."""
        assert self._offset <= start <= self._offset + len(self._held)
        pieces = [self._held[start - self._offset :]]
        missing = count - len(pieces[0])
        while missing > 0 and (block := next(self._blocks, None)) is not None:
            pieces.append(block)
            missing -= len(block)
        self._held, self._offset = np.concatenate(pieces), start
        if not start and not len(self._held):
            raise InputError(f"{self._name} is empty: it has no samples.")
        return self._held[:count]

    def _file_blocks(self, source: Any) -> Generator[Block]:
        from genloop.speech.audio_file import AudioFile

        with contextlib.ExitStack() as stack:
            if isinstance(source, str | os.PathLike):
                self._name = str(path := arguments.path("audio", source))
                try:
                    source = stack.enter_context(path.open("rb"))
                except (OSError, ValueError) as error:
                    cause = getattr(error, "strerror", error)
                    raise InputError(f"{self._name[:200]} cannot be read: {cause}. Pass an audio file.") from error
            file = AudioFile(source if hasattr(source, "read") else io.BytesIO(source), self._name)
            for block, rate in stack.enter_context(contextlib.closing(file.blocks())):
                if self._given_rate not in (None, rate):
                    raise InputError(f"{self._name} is at {rate} Hz, not {self._given_rate:g}. Leave out sample_rate.")
                self._stated_seconds = file.seconds
                yield block, _checked_rate(f"The sample rate of {self._name}", rate)

    def _array_blocks(self, source: Any) -> Generator[Block]:
        array = _frames_by_channels(source)
        if self._given_rate is None:
            raise InputError("An array of samples needs its rate. Pass sample_rate=, such as 16000.")
        self._stated_seconds = len(array) / self._given_rate
        for start in range(0, len(array), _BLOCK_FRAMES):
            yield array[start : start + _BLOCK_FRAMES], self._given_rate

    def _resampled(self, blocks: Iterable[Block]) -> Iterator[Samples]:
        for rate, run in itertools.groupby(blocks, lambda block: block[1]):  # joined streams may differ in rate
            mono = (self._mono(block) for block, _ in run)
            if rate == RATE:
                yield from mono
                continue
            import soxr

            resampler = soxr.ResampleStream(rate, RATE, 1, dtype="float32")
            yield from map(resampler.resample_chunk, mono)
            yield resampler.resample_chunk(np.empty(0, np.float32), last=True)

    def _mono(self, block: NDArray[Any]) -> Samples:
        with np.errstate(over="ignore", invalid="ignore"):
            mono: Samples = block[:, 0].astype(np.float32)
            for channel in range(1, block.shape[1]):
                mono += block[:, channel].astype(np.float32, copy=False)
        mono /= block.shape[1]
        if block.dtype.kind in "iu":
            mono /= 2.0 ** (8 * block.dtype.itemsize - 1)
            mono -= block.dtype.kind == "u"
        peak = np.abs(mono).max()
        if not np.isfinite(peak):
            raise InputError(f"{self._name} holds NaN or infinite samples. Repair them, as with numpy.nan_to_num.")
        if peak > MAX_PEAK:
            raise InputError(
                f"{self._name} has a sample of size {peak:g}, but floats must run from -1 to 1. Scale them: divide "
                "16-bit values by 32768."
            )
        return mono


def _checked_rate(name: str, value: Any) -> float:
    rule = f"from {MIN_RATE:,} to {MAX_RATE:,} Hz"
    return arguments.number(name, value, rule, lambda rate: MIN_RATE <= rate <= MAX_RATE)


def _frames_by_channels(source: Any) -> NDArray[Any]:
    try:
        array = np.asarray(source)
    except (ValueError, TypeError, RuntimeError):  # ragged, or on a GPU
        array = np.empty(())
    if not array.ndim or not (array.dtype.kind in "iuf" or array.dtype.name == "bfloat16"):
        kind = f"an array of {array.dtype}" if array.ndim and isinstance(source, np.ndarray) else type(source).__name__
        raise InputError(f"Audio must be a path, bytes, a binary file or an array of samples, not {kind}.")
    if not array.size:
        raise InputError("The audio is empty: it has no samples.")
    shape, array = list(array.shape), np.atleast_2d(array.squeeze())
    if array.ndim > 2 or min(array.shape) > MAX_CHANNELS:
        raise InputError(
            f"Audio of shape {shape} is not one recording. Pass [samples], [samples, channels] or [channels, samples], "
            f"with at most {MAX_CHANNELS} channels."
        )
    if array.dtype.kind in "iu" and array.dtype.itemsize == 8 and 0 < max(int(array.max()), -int(array.min())) <= 2**32:
        raise InputError(
            "These 64-bit integers do not say what full scale is. Cast them to the type that they were recorded in, "
            "such as int16."
        )
    return array.T if array.shape[0] < array.shape[1] else array
