"""Whisper's control tokens and languages, and the logits processors that suppress tokens and order timestamps."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from genloop.arrays import Logits, Tokens
from genloop.errors import InputError, ModelError
from genloop.manifest import Manifest
from genloop.sampling.sampler import log_normalizer
from genloop.storage.files import damaged

TASKS = ("transcribe", "translate")
# GPT-2's end token. Models that have it have the language tokens too, but were not trained on them.
_ENGLISH_ONLY_END = 50256
_MAX_INITIAL_TIMESTAMP = 50  # one second, in timestamp steps
_MUSIC_NOTES = "".join(map(chr, range(0x2669, 0x2670)))
# Symbols that mark speakers and noises in subtitles. Each is suppressed if it is one token, with or without a space.
_ANNOTATIONS = (
    *'"#()*+/:;<=>@[\\]^_`{|}~\u300c\u300d\u300e\u300f',
    *(mark * count for mark in "<>-()\u266a" for count in (2, 3)),
    *("[[", "]]", "{{", "}}", "-(", "-[", "('", '("'),
)


# Each language's code and English name. A fine-tuned model's config often gives the name.
_LANGUAGES = """
    af afrikaans, am amharic, ar arabic, as assamese, az azerbaijani, ba bashkir, be belarusian, bg bulgarian,
    bn bengali, bo tibetan, br breton, bs bosnian, ca catalan, ca valencian, cs czech, cy welsh, da danish, de german,
    el greek, en english, es spanish, es castilian, et estonian, eu basque, fa persian, fi finnish, fo faroese,
    fr french, gl galician, gu gujarati, ha hausa, haw hawaiian, he hebrew, hi hindi, hr croatian, ht haitian,
    ht haitian creole, hu hungarian, hy armenian, id indonesian, is icelandic, it italian, ja japanese, jw javanese,
    ka georgian, kk kazakh, km khmer, kn kannada, ko korean, la latin, lb luxembourgish, lb letzeburgesch, ln lingala,
    lo lao, lt lithuanian, lv latvian, mg malagasy, mi maori, mk macedonian, ml malayalam, mn mongolian, mr marathi,
    ms malay, mt maltese, my myanmar, my burmese, ne nepali, nl dutch, nl flemish, nn nynorsk, no norwegian,
    oc occitan, pa punjabi, pa panjabi, pl polish, ps pashto, ps pushto, pt portuguese, ro romanian, ro moldavian,
    ro moldovan, ru russian, sa sanskrit, sd sindhi, si sinhala, si sinhalese, sk slovak, sl slovenian, sn shona,
    so somali, sq albanian, sr serbian, su sundanese, sv swedish, sw swahili, ta tamil, te telugu, tg tajik, th thai,
    tk turkmen, tl tagalog, tr turkish, tt tatar, uk ukrainian, ur urdu, uz uzbek, vi vietnamese, yi yiddish,
    yo yoruba, yue cantonese, zh chinese, zh mandarin
"""
_CODES_BY_NAME = {name: code for code, name in (entry.strip().split(" ", 1) for entry in _LANGUAGES.split(","))}


def language_code(language: str) -> str:
    """Gives "de" for "de", "de-AT", "<|de|>" and "German"."""
    name = language.strip("<|>").lower()
    return _CODES_BY_NAME.get(name) or name.replace("_", "-").partition("-")[0]


class WhisperTokens:
    """The ids of one model's special tokens. Ids run in this order: text, `end`, other control tokens, timestamps."""

    def __init__(self, manifest: Manifest, tokenizer: Any) -> None:
        self._folder = manifest.folder  # for errors
        self._tokenizer = tokenizer
        self._vocab_size = manifest.vocab_size
        self._model_config = manifest.media_configs["config.json"]
        generation = manifest.media_configs["generation_config.json"]
        self._generation_config = {key: value for key, value in generation.items() if value is not None}
        self._config = self._model_config | self._generation_config

        self.end = self._id("endoftext")
        self.start = self._id("startoftranscript")
        self.previous = self._id("startofprev")
        self.no_timestamps = self._id("notimestamps")
        self.no_speech = self._id("nospeech", "nocaptions")
        self.timestamp_begin = self.no_timestamps + 1  # <|0.00|>, which some tokenizers do not list
        self.tasks = {task: self._id(task) for task in TASKS}
        is_multilingual = self._config.get("is_multilingual", self.end != _ENGLISH_ONLY_END)
        self.languages = self._language_tokens() if is_multilingual else {}  # by code

        suppressed = self._configured_ids("suppress_tokens")
        suppressed_first = self._configured_ids("begin_suppress_tokens")
        self.suppressed = self._non_speech_tokens() if suppressed is None else suppressed
        self.suppressed_first = [*self._encode(" "), self.end] if suppressed_first is None else suppressed_first

    def checked_language(self, language: str | None, task: str) -> str | None:
        """The code of the caller's language, or else of the one in the config. None if it has to be detected."""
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
        """The control tokens that follow <|startoftranscript|>."""
        chosen = [self.languages[language], self.tasks[task]] if self.languages else []
        return chosen if timed else [*chosen, self.no_timestamps]

    def _language_tokens(self) -> dict[str, int]:
        languages = {}
        for token in range(self.start, self.no_timestamps):
            spelling = self._tokenizer.id_to_token(token) or ""
            if match := re.fullmatch(r"<\|([a-z]{2,3})\|>", spelling):
                languages[match[1]] = token
        return languages

    def _id(self, *names: str) -> int:
        """The id of the first of these control tokens that the model has."""
        for name in names:
            token = self._tokenizer.token_to_id(f"<|{name}|>")
            if token is not None and token < self._vocab_size:
                return int(token)
        raise ModelError(f"The tokenizer in {self._folder} has no <|{names[0]}|>. Copy Whisper's tokenizer.json there.")

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def _configured_ids(self, key: str) -> list[int] | None:
        tokens = self._config.get(key)
        if tokens is None:
            return None
        if not isinstance(tokens, list) or any(type(token) is not int for token in tokens):
            raise damaged(self._folder, f"{key} must be a list of token ids")
        return [token for token in tokens if 0 <= token < self._vocab_size]

    def _non_speech_tokens(self) -> list[int]:
        """The tokens to suppress where no config lists them."""
        annotations = [self._encode(space + mark) for mark in _ANNOTATIONS for space in ("", " ")]
        symbols = {ids[0] for ids in annotations if len(ids) == 1}
        # Of these, the first token is suppressed even if they take several.
        prefixed = [self._encode(space + note) for note in _MUSIC_NOTES for space in ("", " ")]
        prefixed += [self._encode(" -"), self._encode(" '")]
        symbols |= {ids[0] for ids in prefixed if ids}
        symbols -= set(self._encode(" "))
        controls = {self.start, *self.tasks.values(), self._id("startoflm"), self.previous, self.no_speech}
        return sorted(symbols | controls)


# Both processors keep no state: they read the history from `start`, where the prompt ends. So they work unchanged with
# beams and drafts.


class SuppressTokens:
    """Bans the tokens `always` at every step, and those of `first` at the first step too."""

    def __init__(self, always: Sequence[int], first: Sequence[int], start: int) -> None:
        self._always = np.array(always, np.intp)
        self._at_first_step = np.array([*always, *first], np.intp)
        self._start = start

    def __call__(self, tokens: Tokens, logits: Logits) -> Logits:
        banned = self._at_first_step if len(tokens) == self._start else self._always
        logits[banned] = -math.inf
        return logits


class TimestampRules:
    """Keeps the output to `<time> text <time>`, over and over, with times that never go back."""

    def __init__(self, special: WhisperTokens, start: int) -> None:
        self._special = special
        self._start = start

    def __call__(self, tokens: Tokens, logits: Logits) -> Logits:
        timestamp_begin = self._special.timestamp_begin
        generated = tokens[self._start :]
        logits[self._special.no_timestamps] = -math.inf
        if not len(generated):  # the first token is an early timestamp
            logits[:timestamp_begin] = -math.inf
            logits[timestamp_begin + _MAX_INITIAL_TIMESTAMP + 1 :] = -math.inf
            return logits
        latest = int(generated.max())  # the latest timestamp, since timestamps have the highest ids
        if generated[-1] < timestamp_begin:  # inside a segment, which must end later than it began
            logits[timestamp_begin : latest + 1] = -math.inf
        elif len(generated) == 1 or generated[-2] >= timestamp_begin:  # a segment has just begun, and needs text
            logits[timestamp_begin:] = -math.inf
        else:  # a segment has just ended, so the next one begins or the output ends
            logits[: self._special.end] = -math.inf
            logits[timestamp_begin:latest] = -math.inf
        times = logits[timestamp_begin:]
        if times.max(initial=-math.inf) > -math.inf and log_normalizer(times) > logits[:timestamp_begin].max():
            logits[:timestamp_begin] = -math.inf  # all timestamps together are likelier than any one text token
        return logits
