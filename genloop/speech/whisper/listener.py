"""Turns one window of audio into tokens, knowing the language and the text so far."""

import itertools
import math

import numpy as np

from genloop.decoding.results import Generation
from genloop.errors import ContextLengthError, InputError
from genloop.logprobs import logprob
from genloop.sampling.sampler import Processor
from genloop.sequence import Sequence
from genloop.speech.audio import Samples
from genloop.speech.loudness import leading_background
from genloop.speech.whisper.attempts import Attempts, SpeechModel, is_repetitive, is_unsure
from genloop.speech.whisper.rules import Suppress, Timestamps
from genloop.speech.whisper.source import Window
from genloop.speech.whisper.vocabulary import Vocabulary

# A window is taken for noise past these probabilities of "no speech": if its text is unsure, and if nothing stands out.
_NO_SPEECH, _NO_SPEECH_IF_STEADY = 0.6, 0.02
_TRUSTED_TEMPERATURE = 0.5  # text that needed more is not shown to later windows


class Listener:
    def __init__(
        self, model: SpeechModel, attempts: Attempts, language: str | None, task: str, prompt: str | None
    ) -> None:
        self.window, self.vocabulary = Window.of(model._manifest), Vocabulary(model._manifest, model.tokenizer)
        self.language = self.vocabulary.checked_language(language, task)
        self._model, self._attempts, self._task = model, attempts, task
        self._room = model.context_length // 2 - 1  # for the prompt and the earlier text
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
        return str(self._model.tokenizer.decode(words))

    def remember(self, tokens: tuple[int, ...]) -> None:
        """Shows these tokens of the last result to later windows."""
        spoken = [token for token in tokens if token != self.vocabulary.end]
        self._earlier = [*self._earlier, *spoken][-self._room :] if self._is_trusted else []

    def forget(self) -> None:
        self._earlier = []

    def hear(self, samples: Samples, *, timed: bool) -> Generation | None:
        """None if there is no speech. The encoder runs once, however many attempts it takes."""
        vocabulary, tried = self.vocabulary, list[tuple[float, Generation]]()
        with self._model.sequence([vocabulary.start], source=self.window.inputs(samples)) as sequence:
            logits = sequence.logits()
            no_speech = math.exp(logprob(logits, vocabulary.no_speech))
            if no_speech > _NO_SPEECH_IF_STEADY and leading_background(samples) == len(samples):
                return None
            codes, ids = list(vocabulary.languages), list(vocabulary.languages.values())
            language = self.language or codes[int(np.argmax(logits[ids]))]
            opening = [vocabulary.start, *vocabulary.task_tokens(language, self._task, timed=timed)]
            for attempt, temperature in enumerate(self._attempts.temperatures):
                result = self._decode(attempt, sequence, opening, timed)
                if self._earlier and self._has_failed(result) and self._attempts.may_repeat:
                    self.forget()  # the earlier text is the likeliest cause
                    result = self._decode(attempt, sequence, opening, timed)
                if no_speech > _NO_SPEECH and is_unsure(result):
                    return None
                tried.append((temperature, result))
                if not self._has_failed(result):
                    break
        temperature, result = min(tried, key=lambda entry: self._badness(entry[1]))
        self.language, self._is_trusted = language, temperature <= _TRUSTED_TEMPERATURE and not self._has_failed(result)
        return result

    def _decode(self, attempt: int, sequence: Sequence, opening: list[int], timed: bool) -> Generation:
        wanted = [*self._context(), *opening]
        if list(sequence.tokens) != wanted[: len(sequence)]:
            sequence.rewind(to=0)
        sequence.append(wanted[len(sequence) :])
        return self._attempts.decode(attempt, sequence, self._rules(len(wanted), timed))

    def _has_failed(self, result: Generation) -> bool:
        return is_unsure(result) or is_repetitive(self.text(result.tokens))

    def _badness(self, result: Generation) -> tuple[bool, bool, bool, float]:
        """An endless loop is worst. Text that only repeats may be right, so it is better than a guess."""
        repeats, mean = is_repetitive(self.text(result.tokens)), sum(result.logprobs) / max(len(result.logprobs), 1)
        return repeats and result.finish_reason != "eos", is_unsure(result), repeats, -mean

    def _context(self) -> list[int]:
        earlier = self._earlier[max(len(self._earlier) + len(self._prompt) - self._room, 0) :]
        return [self.vocabulary.previous, *self._prompt, *earlier] if self._prompt or earlier else []

    def _rules(self, start: int, timed: bool) -> list[Processor]:
        suppress = Suppress(self.vocabulary.suppressed, self.vocabulary.suppressed_first, start)
        return [suppress, Timestamps(self.vocabulary, start)] if timed else [suppress]

    def _encode_prompt(self, prompt: str) -> list[int]:
        """As plain text. Even without `special`, the tokenizer would read the spelling of a timestamp as one."""
        is_short = len(prompt) <= 100 * self._room
        parts = f" {prompt}".replace("<|", "<\0|").split("\0") if is_short else []
        ids = list(itertools.chain.from_iterable(self._model.encode(part, special=False) for part in parts))
        if not is_short or len(ids) > self._room:
            raise ContextLengthError(f"The prompt is longer than the {self._room} tokens that it may have. Shorten it.")
        return ids
