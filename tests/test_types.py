"""A type checker knows every public call's options."""

import inspect
import re
import typing

import pytest

import genloop
from genloop.batch.ray import Generate, RowOptions
from genloop.batch.rows import OPTIONS, RowRunner
from genloop.decoding.options import BatchOptions, GenerationOptions, Options
from genloop.model import ImageSizes, TranscribeOptions
from genloop.speech import whisper
from genloop.speech.parakeet.recognizer import Recognizer
from genloop.speech.whisper.decoding import GENERATE_OPTIONS
from genloop.vision.messages import IMAGE_OPTIONS
from tests.support.helpers import ROOT

PRELUDE = """
import numpy as np
from numpy.typing import NDArray
import genloop
from genloop.batch.ray import Generate

class Mine(genloop.StatefulSampler):
    def start(self, tokens: NDArray[np.int64]) -> int:
        return 0
    def choose(self, tokens: NDArray[np.int64], logits: NDArray[np.float32], state: int) -> tuple[int, int]:
        return int(self.rng.integers(9)), state + 1

model = genloop.load("m")
seq = model.sequence("a")
chat = genloop.Chat(model)
engine = genloop.Engine(model)
"""
GENERATING = [
    "seq.generate({})",
    "seq.stream({})",
    "model.generate(['a'], {})",
    "chat.send('a', {})",
    "chat.stream('a', {})",
    "chat.regenerate({})",
    "chat.restream({})",
    "chat.reply({})",
    "chat.resume({})",
    "engine.submit('a', {})",
]
# A call, a right option, and wrong ones.
CALLS = [
    *((call, "max_tokens=3, top_logprobs=2", "max_token=3", "top_logprobs='2'") for call in GENERATING),
    *(
        (call, "sampler=Mine(seed=1), stop=['a', 2]", "sampler=0.7", "stop=0.5", "constraint='a'")
        for call in GENERATING
    ),
    ("model.generate(['a'], {})", "sampler=[genloop.Mirostat(), None]", "sampler=[1]"),
    ("seq.generate({})", "sampler=lambda tokens, logits: logits.argmax()", "sampler=[Mine()]", "drafter=model"),
    ("seq.sample({})", "sampler=Mine(), logits=seq.logits()", "logit=seq.logits()", "sampler=1"),
    ("seq.logits({})", "last=2", "lats=2", "last='2'"),
    ("seq.rewind({})", "to=1", "too=1", "to=1.5"),
    ("seq.stream().rewind({})", "2", "'2'"),
    ("model.prepare('a', {})", "max_tiles=1", "max_tile=1", "resolution='512'"),
    ("chat.send('a', {})", "max_tiles=1", "max_tile=1"),
    ("model.transcribe('a.wav', {})", "beams=2, prompt='a'", "beam=2", "condition='no'"),
    ("model.sequence({})", "outputs=['a']", "output=['a']", "adapter=1"),
    ("model.recommended_sampler({})", "seed=1", "sead=1", "seed='1'"),
    ("genloop.load('m', {})", "threads=2", "thread=2", "threads='2'"),
    ("genloop.convert('a', 'b', {})", "precision='int4'", "precison='int4'", "precision=4"),
    ("genloop.beam_search(seq, {})", "width=2", "beams=2", "width=2.5"),
    ("genloop.Sampler({})", "processors=[genloop.MinP(0.1), genloop.Dry()]", "temprature=1", "top_k=0.5"),
    ("genloop.Mirostat({})", "tau=3", "tua=3", "processors=[Mine()]"),
    ("genloop.Dry({})", "breakers=[1]", "breaker=[1]", "breakers=['a']"),
    ("Generate('m', {})", "temperature=0.5", "temprature=0.5", "max_tokens='3'"),
    ("genloop.{}()", "Sampler", "Samplr"),
]


def test_mypy_finds_each_planted_mistake_and_nothing_else(tmp_path, monkeypatch):
    lines = PRELUDE.splitlines()
    mistakes = set()
    for call, right, *wrong in CALLS:
        lines += [call.format(option) for option in (right, *wrong)]
        mistakes |= {call.format(option) for option in wrong}
    (tmp_path / "program.py").write_text("\n".join(lines))
    monkeypatch.chdir(ROOT)
    api = pytest.importorskip("mypy.api")  # the emulated systems have no mypy
    report, _, _ = api.run([str(tmp_path / "program.py"), "--cache-dir", str(tmp_path / "cache")])
    found = {lines[int(number) - 1] for number in re.findall(r"program\.py:(\d+): error", report)}
    assert found == mistakes, report


def test_no_public_call_takes_untyped_options():
    public = {name: getattr(genloop, name) for name in genloop.__all__} | {"Generate": Generate}
    calls = {name: value for name, value in public.items() if inspect.isfunction(value)}
    for name, owner in public.items():
        for member, value in inspect.getmembers(owner, inspect.isfunction) if inspect.isclass(owner) else ():
            if value.__module__.startswith("genloop") and (member == "__init__" or not member.startswith("_")):
                calls[f"{name}.{member}"] = value
    assert "Sequence.generate" in calls
    for name, call in calls.items():
        for each in inspect.signature(call).parameters.values():
            if each.kind is each.VAR_KEYWORD:
                assert each.annotation is typing.Never or typing.get_origin(each.annotation) is typing.Unpack, name


def keywords(function):
    return {name for name, each in inspect.signature(function).parameters.items() if each.kind is each.KEYWORD_ONLY}


def test_the_types_list_the_options_that_are_taken():
    assert GenerationOptions.__optional_keys__ == BatchOptions.__optional_keys__ | {"sampler"} == keywords(Options)
    assert ImageSizes.__optional_keys__ == set(IMAGE_OPTIONS)
    speech = keywords(whisper.transcribe) | keywords(Recognizer.transcribe) | set(GENERATE_OPTIONS)
    assert TranscribeOptions.__optional_keys__ == speech
    assert RowOptions.__optional_keys__ == keywords(RowRunner) | set(OPTIONS)
