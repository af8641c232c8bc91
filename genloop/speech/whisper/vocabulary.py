"""Whisper's control tokens, and those that it must not choose."""

import re
from typing import Any

from genloop.errors import InputError, ModelError
from genloop.manifest import Manifest
from genloop.speech.whisper.languages import language_code
from genloop.storage.files import damaged

TASKS = ("transcribe", "translate")
_ENGLISH_ONLY_END = 50256  # GPT-2's. Those models have the language tokens too, but were never taught them
_MUSIC = "".join(map(chr, range(0x2669, 0x2670)))
# What marks speakers and noises in subtitles. These are banned where they are one token, with or without a space.
_ANNOTATIONS = (
    *'"#()*+/:;<=>@[\\]^_`{|}~\u300c\u300d\u300e\u300f',
    *(mark * count for mark in "<>-()\u266a" for count in (2, 3)),
    *("[[", "]]", "{{", "}}", "-(", "-[", "('", '("'),
)


class Vocabulary:
    def __init__(self, manifest: Manifest, tokenizer: Any) -> None:
        self._folder, self._tokenizer, self._size = manifest.folder, tokenizer, manifest.vocab_size
        self._model_config = manifest.media_configs["config.json"]
        generation = manifest.media_configs["generation_config.json"]
        self._generation_config = {key: value for key, value in generation.items() if value is not None}
        self._config = self._model_config | self._generation_config
        self.end, self.start = self._id("endoftext"), self._id("startoftranscript")  # text tokens lie below `end`
        self.previous, self.no_timestamps = self._id("startofprev"), self._id("notimestamps")
        self.no_speech = self._id("nospeech", "nocaptions")
        self.first_time = self.no_timestamps + 1  # some tokenizers do not list the timestamps
        self.tasks = {task: self._id(task) for task in TASKS}
        self.languages: dict[str, int] = {}
        if self._config.get("is_multilingual", self.end != _ENGLISH_ONLY_END):
            spellings = {token: tokenizer.id_to_token(token) for token in range(self.start, self.no_timestamps)}
            codes = {token: re.fullmatch(r"<\|([a-z]{2,3})\|>", text or "") for token, text in spellings.items()}
            self.languages = {code[1]: token for token, code in codes.items() if code}
        always, first = self._listed("suppress_tokens"), self._listed("begin_suppress_tokens")
        self.suppressed = self._annotations() if always is None else always
        self.suppressed_first = [*self._encode(" "), self.end] if first is None else first

    def checked_language(self, language: str | None, task: str) -> str | None:
        """A code of this model's: the caller's, or else the one in its config. None if it has to be detected."""
        code = language_code(language) if isinstance(language, str) else language
        if not self.languages and (code not in (None, "en") or task != "transcribe"):
            raise InputError("This model only transcribes English. Leave out language and task, or use another model.")
        if self.languages and code is not None and code not in list(self.languages):
            raise InputError(
                f"language must be a code, not {language!r}. There are {', '.join(sorted(self.languages))}."
            )
        if not self.languages:
            return "en"
        return code or self._stated_language()

    def _stated_language(self) -> str | None:
        stated = self._generation_config.get("language")
        if stated is not None:
            if not isinstance(stated, str) or language_code(stated) not in self.languages:
                raise ModelError(
                    f"The generation_config.json in {self._folder} sets the language {stated!r}, which this model "
                    "does not have. Correct it, or name a language."
                )
            return language_code(stated)
        if "forced_decoder_ids" in self._generation_config:
            return self._forced_language(self._generation_config["forced_decoder_ids"])
        # The config.json of OpenAI's multilingual models forces English, and their fine-tunes inherit that.
        code = self._forced_language(self._model_config.get("forced_decoder_ids") or [])
        return None if code == "en" else code

    def _forced_language(self, pairs: Any) -> str | None:
        if not isinstance(pairs, list) or any(not isinstance(pair, list) or len(pair) != 2 for pair in pairs):
            raise damaged(self._folder, "forced_decoder_ids must be a list of [position, token id] pairs")
        return next((code for code, token in self.languages.items() if [1, token] in pairs), None)

    def task_tokens(self, language: str, task: str, *, timed: bool) -> list[int]:
        """What follows `start`."""
        chosen = [self.languages[language], self.tasks[task]] if self.languages else []
        return chosen if timed else [*chosen, self.no_timestamps]

    def _id(self, *names: str) -> int:
        for name in names:
            if (token := self._tokenizer.token_to_id(f"<|{name}|>")) is not None and token < self._size:
                return int(token)
        raise ModelError(f"The tokenizer in {self._folder} has no <|{names[0]}|>. Copy Whisper's tokenizer.json there.")

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def _listed(self, key: str) -> list[int] | None:
        tokens = self._config.get(key)
        if tokens is None:
            return None
        if not isinstance(tokens, list) or any(type(token) is not int for token in tokens):
            raise damaged(self._folder, f"{key} must be a list of token ids")
        return [token for token in tokens if 0 <= token < self._size]

    def _annotations(self) -> list[int]:
        spelt = [self._encode(space + mark) for mark in _ANNOTATIONS for space in ("", " ")]
        starts = [self._encode(space + note) for note in _MUSIC for space in ("", " ")]  # a note's first bytes suffice
        starts += [self._encode(" -"), self._encode(" '")]
        marks = {ids[0] for ids in spelt if len(ids) == 1} | {ids[0] for ids in starts if ids}
        controls = [self.start, *self.tasks.values(), self._id("startoflm"), self.previous, self.no_speech]
        return sorted((marks - {*self._encode(" ")}) | set(controls))
