"""Decodes one window of audio into tokens.

The prompt holds the earlier windows' text, the language and the task. A result that is repetitive or unsure is decoded
again at rising temperatures, which is the fallback of the Whisper paper.
"""

import math
import re
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from genloop import arguments
from genloop.core.conditioning_builder import ConditioningBuilder
from genloop.core.content import checked_content
from genloop.core.context import Context
from genloop.core.logits import next_logits
from genloop.core.state import SequenceState
from genloop.decoding.beams import checked_width, search
from genloop.decoding.options import Options
from genloop.decoding.results import Generation
from genloop.decoding.run import Run, Stream
from genloop.errors import ContextLengthError, InputError
from genloop.sampling.sampler import Processor, Sampler, checked_processors, greedy, logprob
from genloop.sampling.stateful import AnySampler
from genloop.speech.audio import Samples
from genloop.speech.choosing import with_processors
from genloop.speech.loudness import leading_background
from genloop.speech.whisper.source import Window
from genloop.speech.whisper.tokens import SuppressTokens, TimestampRules, WhisperTokens

FALLBACK_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
GENERATE_OPTIONS = ("max_tokens", "min_tokens", "sampler", "stop", "constraint", "drafter", "draft_tokens")
# The thresholds of the Whisper paper.
COMPRESSION_RATIO_THRESHOLD = 2.4  # text that compresses better is repetitive
LOGPROB_THRESHOLD = -1.0  # a result with a lower mean log-probability is unsure
_NO_SPEECH_THRESHOLD = 0.6  # an unsure result is dropped if <|nospeech|> is likelier than this

_NO_SPEECH_THRESHOLD_IF_STEADY = 0.02  # the same for a window in which nothing stands out from the noise
_MAX_TRUSTED_TEMPERATURE = 0.5  # text that needed a higher one does not condition later windows
_CONTROL_TOKEN = re.compile(r"<\|[\w.]+\|>")


def is_unsure(result: Generation) -> bool:
    return sum(result.logprobs) < LOGPROB_THRESHOLD * len(result.logprobs)


def is_repetitive(text: str) -> bool:
    data = text.encode()
    return len(data) > COMPRESSION_RATIO_THRESHOLD * len(zlib.compress(data))


class DecodingStrategy:
    """The checked options for decoding a window. Attempt 0 is the caller's way, and later ones are the fallback."""

    def __init__(
        self,
        beams: int | None,
        processors: Iterable[Processor],
        fallback: Iterable[float] | None,
        seed: int,
        options: dict[str, Any],
    ) -> None:
        self._options: dict[str, Any] = {"max_tokens": 2**31} | options  # by default only the context limits it
        checked = Options(**self._options)
        self.stops = checked.stops
        if self.stops.ids or self.stops.callables or any(map(_CONTROL_TOKEN.search, self.stops.strings)):
            raise InputError(
                "transcribe stops only at strings of the transcript's text, not at token ids, control tokens or "
                "callables. Pass strings, or use model.sequence(source=...).generate."
            )
        self._options["stop"] = ()  # `transcribe` finds stops, since a run would match them in a timestamp's spelling
        self._sampler: AnySampler | None = self._options.pop("sampler", None)
        self._processors = checked_processors(processors)
        self._beams = None if beams is None else checked_width("beams", beams)
        if self._beams and (self._sampler or checked.drafter or checked.min_tokens):
            raise InputError("beams does not go with a sampler, a drafter or min_tokens. Leave those out.")
        if fallback is None:
            fallback = () if self._sampler or checked.constraint else FALLBACK_TEMPERATURES
        # Whether an attempt may be run again without the earlier text. The caller's sampler sees no step twice.
        self.may_repeat = self._sampler is None
        seed = arguments.integer("seed", seed, least=0)
        temperatures = arguments.items("fallback", fallback, "temperatures")
        self._fallback = [Sampler(each, seed=seed).spawn(index) for index, each in enumerate(temperatures)]

    @property
    def temperatures(self) -> list[float]:
        return [0.0, *(sampler.temperature for sampler in self._fallback)]

    def decode(self, attempt: int, context: Context, state: SequenceState, rules: list[Processor]) -> Generation:
        """Generates after the prompt in `state`, and leaves the state with that prompt alone."""
        processors = (*rules, *self._processors)
        if self._beams and attempt == 0:
            return search(context, state, Options(**self._options), self._beams, processors)[0]
        first_sampler = self._sampler or greedy
        sampler = self._fallback[attempt - 1] if attempt else first_sampler
        options = Options(sampler=with_processors(processors, sampler), **self._options)
        prompt_length = state.length
        result = Stream(Run(context, state, options)).finish()
        state.truncate(prompt_length)
        return result


class WindowDecoder:
    """Serves one recording. Between windows it keeps the language and the text so far."""

    def __init__(
        self,
        conditioning_builder: ConditioningBuilder,
        strategy: DecodingStrategy,
        language: str | None,
        task: str,
        prompt: str | None,
    ) -> None:
        self._conditioning_builder = conditioning_builder
        self._context = conditioning_builder.context
        self._strategy = strategy
        self._task = task
        manifest = self._context.decoder.manifest
        self.window = Window.of(manifest)
        self.special = WhisperTokens(manifest, self._context.tokenizer.backend)
        self.language = self.special.checked_language(language, task)  # None until it is detected
        self._max_prompt_tokens = (
            self._context.max_length // 2 - 1
        )  # for the caller's prompt and the earlier text together
        if prompt is not None and not isinstance(prompt, str):
            raise InputError(f"prompt must be a str, not {type(prompt).__name__}.")
        prompt = (prompt or "").strip()
        self._initial_prompt = self._encode_prompt(prompt) if prompt else []
        self._earlier_text: list[int] = []
        self._trusts_last_result = True

    @property
    def has_earlier_text(self) -> bool:
        return bool(self._earlier_text)

    def text(self, tokens: tuple[int, ...] | list[int]) -> str:
        """The text of these tokens, without control tokens and timestamps."""
        text_tokens = [token for token in tokens if token < self.special.end]
        return str(self._context.tokenizer.backend.decode(text_tokens))

    def condition_on(self, tokens: tuple[int, ...]) -> None:
        """Adds tokens of the last result to later windows' prompts. A result that is not trusted clears those."""
        if not self._trusts_last_result:
            self.clear_earlier_text()
            return
        added = [token for token in tokens if token != self.special.end]
        self._earlier_text = [*self._earlier_text, *added][-self._max_prompt_tokens :]

    def clear_earlier_text(self) -> None:
        self._earlier_text = []

    def decode(self, samples: Samples, *, timed: bool) -> Generation | None:
        """None if the window has no speech. The encoder runs once, however many attempts it takes."""
        conditioning = self._conditioning_builder.make(source=self.window.inputs(samples))
        state = self._context.new_state(conditioning)
        try:
            return self._decode_with_fallback(state, samples, timed)
        finally:
            state.truncate(0)  # no other window has this audio, so its prefix would only take up the cache's reserve
            self._context.close(state)

    def _decode_with_fallback(self, state: SequenceState, samples: Samples, timed: bool) -> Generation | None:
        special = self.special
        # The logits after <|startoftranscript|> tell both the language and whether there is speech.
        state.extend(checked_content(self._context, state, [special.start]))
        logits = self._context.device.to_host(next_logits(self._context, state), copy=True)
        no_speech = math.exp(logprob(logits, special.no_speech))
        if no_speech > _NO_SPEECH_THRESHOLD_IF_STEADY and leading_background(samples) == len(samples):
            return None
        language = self.language
        if not language:
            language_logits = logits[list(special.languages.values())]
            language = list(special.languages)[int(np.argmax(language_logits))]
        start_tokens = [special.start, *special.task_tokens(language, self._task, timed=timed)]

        tried: list[tuple[float, Generation]] = []
        for attempt, temperature in enumerate(self._strategy.temperatures):
            result = self._run_attempt(attempt, state, start_tokens, timed)
            if self._earlier_text and self._has_failed(result) and self._strategy.may_repeat:
                self.clear_earlier_text()  # it is the likeliest cause
                result = self._run_attempt(attempt, state, start_tokens, timed)
            if no_speech > _NO_SPEECH_THRESHOLD and is_unsure(result):
                return None
            tried.append((temperature, result))
            if not self._has_failed(result):
                break
        temperature, result = min(tried, key=lambda entry: self._badness(entry[1]))
        self.language = language
        self._trusts_last_result = temperature <= _MAX_TRUSTED_TEMPERATURE and not self._has_failed(result)
        return result

    def _run_attempt(self, attempt: int, state: SequenceState, start_tokens: list[int], timed: bool) -> Generation:
        prompt = [*self._previous_tokens(), *start_tokens]
        if state.history().tolist() != prompt[: state.length]:
            state.truncate(0)
        state.extend(checked_content(self._context, state, prompt[state.length :]))
        rules: list[Processor] = [SuppressTokens(self.special.suppressed, self.special.suppressed_first, len(prompt))]
        if timed:
            rules.append(TimestampRules(self.special, len(prompt)))
        return self._strategy.decode(attempt, self._context, state, rules)

    def _has_failed(self, result: Generation) -> bool:
        return is_unsure(result) or is_repetitive(self.text(result.tokens))

    def _badness(self, result: Generation) -> tuple[bool, bool, bool, float]:
        """A sort key. An endless loop is worst. Text that only repeats may be right, so it beats an unsure one."""
        repeats = is_repetitive(self.text(result.tokens))
        is_endless_loop = repeats and result.finish_reason != "eos"
        mean_logprob = sum(result.logprobs) / max(len(result.logprobs), 1)
        return is_endless_loop, is_unsure(result), repeats, -mean_logprob

    def _previous_tokens(self) -> list[int]:
        """<|startofprev|>, the caller's prompt, and as much of the earlier text as fits. Empty if there is neither."""
        excess = len(self._earlier_text) + len(self._initial_prompt) - self._max_prompt_tokens
        tokens = [*self._initial_prompt, *self._earlier_text[max(excess, 0) :]]
        return [self.special.previous, *tokens] if tokens else []

    def _encode_prompt(self, prompt: str) -> list[int]:
        """Encodes the caller's prompt as plain text."""
        limit = self._max_prompt_tokens
        if len(prompt) <= 100 * limit:  # a longer one cannot fit, and is not worth encoding
            # Even without `special`, the tokenizer would match a timestamp's spelling. So the text is cut inside "<|".
            parts = f" {prompt}".replace("<|", "<\0|").split("\0")
            ids = [token for part in parts for token in self._context.tokenizer.encode(part, special=False)]
            if len(ids) <= limit:
                return ids
        raise ContextLengthError(f"The prompt is longer than the {limit} tokens that it may have. Shorten it.")
