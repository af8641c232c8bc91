"""Turns one window of audio into tokens, knowing the language and the text so far."""

import itertools
import math

import numpy as np

from genloop.core.conditioner import Conditioner
from genloop.core.content import checked_content
from genloop.core.logits import next_logits
from genloop.core.state import SequenceState
from genloop.decoding.results import Generation
from genloop.errors import ContextLengthError, InputError
from genloop.sampling.sampler import Processor, logprob
from genloop.speech.audio import Samples
from genloop.speech.loudness import leading_background
from genloop.speech.whisper.attempts import Attempts, is_repetitive, is_unsure
from genloop.speech.whisper.rules import Suppress, Timestamps
from genloop.speech.whisper.source import Window
from genloop.speech.whisper.vocabulary import Vocabulary

# A window is taken for noise past these probabilities of "no speech": if its text is unsure, and if nothing stands out.
_NO_SPEECH, _NO_SPEECH_IF_STEADY = 0.6, 0.02
_TRUSTED_TEMPERATURE = 0.5  # text that needed more is not shown to later windows


class Listener:
    def __init__(
        self, conditioner: Conditioner, attempts: Attempts, language: str | None, task: str, prompt: str | None
    ) -> None:
        self._conditioner = conditioner
        self._context = conditioner.context
        self._attempts = attempts
        self._task = task
        manifest = self._context.decoder.manifest
        self.window = Window.of(manifest)
        self.vocabulary = Vocabulary(manifest, self._context.tokenizer.backend)
        self.language = self.vocabulary.checked_language(language, task)
        self._room = self._context.length // 2 - 1  # for the prompt and the earlier text
        if prompt is not None and not isinstance(prompt, str):
            raise InputError(f"prompt must be a str, not {type(prompt).__name__}.")
        self._prompt = self._encode_prompt(prompt.strip()) if prompt and prompt.strip() else []
        self._earlier: list[int] = []
        self._is_trusted = True

    @property
    def has_earlier_text(self) -> bool:
        return bool(self._earlier)

    def text(self, tokens: tuple[int, ...] | list[int]) -> str:
        words = [token for token in tokens if token < self.vocabulary.end]
        return str(self._context.tokenizer.backend.decode(words))

    def remember(self, tokens: tuple[int, ...]) -> None:
        """Shows these tokens of the last result to later windows."""
        spoken = [token for token in tokens if token != self.vocabulary.end]
        self._earlier = [*self._earlier, *spoken][-self._room :] if self._is_trusted else []

    def forget(self) -> None:
        self._earlier = []

    def hear(self, samples: Samples, *, timed: bool) -> Generation | None:
        """None if there is no speech. The encoder runs once, however many attempts it takes."""
        state = self._context.new_state(self._conditioner.make(source=self.window.inputs(samples)))
        try:
            return self._hear(state, samples, timed)
        finally:
            self._context.close(state)

    def _hear(self, state: SequenceState, samples: Samples, timed: bool) -> Generation | None:
        vocabulary = self.vocabulary
        state.extend(checked_content(self._context, state, [vocabulary.start]))
        logits = self._context.device.to_host(next_logits(self._context, state), copy=True)
        no_speech = math.exp(logprob(logits, vocabulary.no_speech))
        if no_speech > _NO_SPEECH_IF_STEADY and leading_background(samples) == len(samples):
            return None
        language = self.language
        if not language:
            language_logits = logits[list(vocabulary.languages.values())]
            language = list(vocabulary.languages)[int(np.argmax(language_logits))]
        opening = [vocabulary.start, *vocabulary.task_tokens(language, self._task, timed=timed)]
        tried: list[tuple[float, Generation]] = []
        for attempt, temperature in enumerate(self._attempts.temperatures):
            result = self._decode(attempt, state, opening, timed)
            if self._earlier and self._has_failed(result) and self._attempts.may_repeat:
                self.forget()  # the earlier text is the likeliest cause
                result = self._decode(attempt, state, opening, timed)
            if no_speech > _NO_SPEECH and is_unsure(result):
                return None
            tried.append((temperature, result))
            if not self._has_failed(result):
                break
        temperature, result = min(tried, key=lambda entry: self._badness(entry[1]))
        self.language = language
        self._is_trusted = temperature <= _TRUSTED_TEMPERATURE and not self._has_failed(result)
        return result

    def _decode(self, attempt: int, state: SequenceState, opening: list[int], timed: bool) -> Generation:
        wanted = [*self._earlier_text(), *opening]
        if state.history().tolist() != wanted[: state.length]:
            state.truncate(0)
        state.extend(checked_content(self._context, state, wanted[state.length :]))
        return self._attempts.decode(attempt, self._context, state, self._rules(len(wanted), timed))

    def _has_failed(self, result: Generation) -> bool:
        return is_unsure(result) or is_repetitive(self.text(result.tokens))

    def _badness(self, result: Generation) -> tuple[bool, bool, bool, float]:
        """An endless loop is worst. Text that only repeats may be right, so it is better than a guess."""
        repeats, mean = is_repetitive(self.text(result.tokens)), sum(result.logprobs) / max(len(result.logprobs), 1)
        return repeats and result.finish_reason != "eos", is_unsure(result), repeats, -mean

    def _earlier_text(self) -> list[int]:
        earlier = self._earlier[max(len(self._earlier) + len(self._prompt) - self._room, 0) :]
        return [self.vocabulary.previous, *self._prompt, *earlier] if self._prompt or earlier else []

    def _rules(self, start: int, timed: bool) -> list[Processor]:
        suppress = Suppress(self.vocabulary.suppressed, self.vocabulary.suppressed_first, start)
        return [suppress, Timestamps(self.vocabulary, start)] if timed else [suppress]

    def _encode_prompt(self, prompt: str) -> list[int]:
        """As plain text. Even without `special`, the tokenizer would read the spelling of a timestamp as one."""
        is_short = len(prompt) <= 100 * self._room
        parts = f" {prompt}".replace("<|", "<\0|").split("\0") if is_short else []
        ids = list(itertools.chain.from_iterable(self._context.tokenizer.encode(part, special=False) for part in parts))
        if not is_short or len(ids) > self._room:
            raise ContextLengthError(f"The prompt is longer than the {self._room} tokens that it may have. Shorten it.")
        return ids
