"""Audio from a file or an array, as mono float32 at a model's rate. Only the part that is in use is held."""

import contextlib
import io
import itertools
import os
import re
from collections.abc import Generator, Iterable, Iterator
from typing import IO, Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from genloop import arguments
from genloop.errors import InputError

RATE = 16_000
MIN_RATE = 1_000
MAX_RATE = 1_536_000
MAX_CHANNELS = 64
MAX_PEAK = 100  # floats may clip well past 1, but not by as much as integers that were never scaled
_BLOCK_FRAMES = 1 << 16
_OPPOSITE_CORRELATION = -0.5  # a channel whose correlation with the others is below this would cancel them

Samples = NDArray[np.float32]
AudioSource = str | os.PathLike[str] | bytes | IO[bytes] | ArrayLike
Block = tuple[NDArray[Any], float]  # [frames, channels], and their rate


class Audio:
    """A stream of samples that is read forward only. Close it, or use `with`."""

    def __init__(self, source: AudioSource, sample_rate: float | None = None) -> None:
        self._given_rate = None if sample_rate is None else _checked_rate("sample_rate", sample_rate)
        self._name = "The audio"  # for errors
        self._stated_seconds = 0.0  # the length that the file's header or the array gives
        self._held = np.empty(0, np.float32)  # the decoded samples from `_offset` on
        self._offset = 0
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
        while missing > 0:
            block = next(self._blocks, None)
            if block is None:
                break
            pieces.append(block)
            missing -= len(block)
        if missing > 0:
            self._stated_seconds = 0.0  # it was an estimate, and all has been read
        self._held = np.concatenate(pieces)
        self._offset = start
        if not start and not len(self._held):
            raise InputError(f"{self._name} is empty: it has no samples.")
        return self._held[:count]

    def _file_blocks(self, source: Any) -> Generator[Block]:
        from genloop.speech.audio_file import AudioFile

        with contextlib.ExitStack() as stack:
            if isinstance(source, str) and re.match(r"[a-zA-Z][\w+.-]+://", source):
                raise InputError(f"The audio {source[:60]!r} is a URL, and none is fetched. Pass a path or the bytes.")
            if isinstance(source, str | os.PathLike):
                path = arguments.path("audio", source)
                self._name = str(path)
                try:
                    source = stack.enter_context(path.open("rb"))
                except (OSError, ValueError) as error:
                    cause = getattr(error, "strerror", error)
                    raise InputError(f"{self._name[:200]} cannot be read: {cause}. Pass an audio file.") from error
            file = AudioFile(source if hasattr(source, "read") else io.BytesIO(source), self._name)
            integer_peak = 0
            has_low_bits = False
            for block, rate in stack.enter_context(contextlib.closing(file.blocks())):
                if self._given_rate not in (None, rate):
                    raise InputError(f"{self._name} is at {rate} Hz, not {self._given_rate:g}. Leave out sample_rate.")
                self._stated_seconds = file.seconds
                if block.dtype == np.int32:
                    integer_peak = max(integer_peak, _peak(block))
                    has_low_bits = has_low_bits or _has_low_bits(block)
                yield block, _checked_rate(f"The sample rate of {self._name}", rate)
            if has_low_bits and integer_peak <= 2**15:
                raise InputError(
                    f"{self._name} has 32-bit samples, but none is larger than {integer_peak}, which is inaudible. "
                    "If they are 16-bit values, write the file from int16."
                )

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
            else:
                yield from _resample(mono, round(rate))

    def _mono(self, block: NDArray[Any]) -> Samples:
        """The mean of the channels, each inverted first if it is in opposite phase to those before it."""
        mono = self._floats(block[:, 0])
        for index in range(1, block.shape[1]):
            channel = self._floats(block[:, index])
            mono += -channel if _are_opposite(mono, channel) else channel
        mono /= block.shape[1]
        return mono

    def _floats(self, channel: NDArray[Any]) -> Samples:
        """A copy, on a scale from -1 to 1."""
        with np.errstate(over="ignore", invalid="ignore"):
            floats: Samples = channel.astype(np.float32)
        if channel.dtype.kind in "iu":
            floats /= 2.0 ** (8 * channel.dtype.itemsize - 1)
        if channel.dtype.kind == "u":
            floats -= 1
        peak = np.abs(floats).max()
        if not np.isfinite(peak):
            raise InputError(f"{self._name} holds NaN or infinite samples. Repair them, as with numpy.nan_to_num.")
        if peak > MAX_PEAK:
            raise InputError(
                f"{self._name} has a sample of size {peak:g}, but floats must run from -1 to 1. Scale them: divide "
                "16-bit values by 32768."
            )
        return floats


def _are_opposite(first: Samples, second: Samples) -> bool:
    first = first - first.mean()
    second = second - second.mean()
    return bool((first * second).mean() < _OPPOSITE_CORRELATION * first.std() * second.std())


def _resample(blocks: Iterable[Samples], rate: int) -> Iterator[Samples]:
    import av

    resampler = av.AudioResampler("flt", "mono", RATE)
    for block in itertools.chain(blocks, [None]):  # None flushes it
        frame = None
        if block is not None:
            frame = av.AudioFrame.from_ndarray(block[None], "flt", "mono")
            frame.sample_rate = rate
        for resampled in resampler.resample(frame):
            yield np.asarray(resampled.to_ndarray()[0], np.float32)


def _checked_rate(name: str, value: Any) -> float:
    rule = f"from {MIN_RATE:,} to {MAX_RATE:,} Hz"
    return arguments.number(name, value, rule, lambda rate: MIN_RATE <= rate <= MAX_RATE)


def _frames_by_channels(source: Any) -> NDArray[Any]:
    """The caller's array, checked, as `[frames, channels]`."""
    try:
        array = np.asarray(source)
    except (ValueError, TypeError, RuntimeError):  # ragged, or on a GPU
        array = np.empty(())
    if not array.ndim or not (array.dtype.kind in "iuf" or array.dtype.name == "bfloat16"):
        kind = f"an array of {array.dtype}" if array.ndim and isinstance(source, np.ndarray) else type(source).__name__
        raise InputError(f"Audio must be a path, bytes, a binary file or an array of samples, not {kind}.")
    if not array.size:
        raise InputError("The audio is empty: it has no samples.")
    shape = list(array.shape)
    array = np.atleast_2d(array.squeeze())
    if array.ndim > 2 or min(array.shape) > MAX_CHANNELS:
        raise InputError(
            f"Audio of shape {shape} is not one recording. Pass [samples], [samples, channels] or [channels, samples], "
            f"with at most {MAX_CHANNELS} channels."
        )
    if array.dtype.kind in "iu" and _is_widened(array):
        raise InputError(
            f"These {array.dtype} samples reach only {_peak(array):,}, so they seem to be of fewer bits than their "
            "type, which sets full scale. Cast them to the type that they were recorded in, such as int16, or divide "
            "them into floats from -1 to 1."
        )
    return array.T if array.shape[0] < array.shape[1] else array


def _is_widened(array: NDArray[Any]) -> bool:
    """Whether these look like narrower integers that were cast without being scaled."""
    bits = 8 * array.dtype.itemsize
    peak = _peak(array)
    if not peak or bits == 8:
        return False
    if bits == 64:
        return peak <= 2**32
    if array.dtype.kind == "u":  # silence lies in the middle of the range
        return bool(peak < 2 ** (bits - 8))
    # A quiet recording that was scaled up from 16 or 24 bits has zeros in its lowest byte.
    return bits == 32 and (peak <= 2**15 or (peak <= 2**23 and _has_low_bits(array)))


def _peak(integers: NDArray[Any]) -> int:
    return max(int(integers.max()), -int(integers.min()))


def _has_low_bits(integers: NDArray[Any]) -> bool:
    return bool(np.bitwise_or.reduce(integers, axis=None) & 0xFF)
