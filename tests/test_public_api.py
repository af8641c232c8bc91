"""What users can rely on is recorded in public_api.txt, one fact a line. Running this file records it anew.

A fact may leave the record only together with an entry in CHANGELOG.md that names it.
"""

import argparse
import dataclasses
import inspect
import re
import sys
from pathlib import Path

import genloop
from genloop.batch.ray import Generate
from genloop.batch.rows import OPTIONS, RowRunner
from genloop.cli.main import _parser
from genloop.decoding.options import Options
from genloop.speech import whisper
from genloop.speech.parakeet.recognizer import Recognizer
from genloop.speech.whisper.decoding import GENERATE_OPTIONS
from genloop.vision.messages import IMAGE_OPTIONS

RECORD = Path(__file__).with_name("public_api.txt")
CHANGELOG = Path(__file__).parent.parent / "CHANGELOG.md"
# Shared between genloop's own modules, and not in the manual.
INTERNAL = re.compile(
    r"\w+\.(edit|matcher|parse|start_run|batch_key|propose_batch|states_for|without_memory|target_vocab_size)\b|Stage\.(?!(session|inputs|outputs|precision|run)\b)"
)


def parameters(name, function):
    """A positional parameter's place is part of its fact, so that only the last place is free for a new one."""
    found = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for place, each in enumerate(found):
        kind = each.kind.name.lower().replace("_", " ") + (f" {place}" if each.kind < each.VAR_POSITIONAL else "")
        default = "" if each.default is each.empty else "=" + re.sub(" at 0x\\w+", "", repr(each.default))
        yield f"{name}({each.name}{default}): {kind}"
    required = [each.name for each in found if each.default is each.empty and "VAR" not in each.kind.name]
    yield f"{name} requires: {', '.join(required) or 'nothing'}"


def members(name, owner):
    ours = [base for base in owner.__mro__ if base.__module__.startswith("genloop")]
    if issubclass(owner, BaseException):
        yield from (f"{name} is a {base.__name__}" for base in owner.__mro__[1:-2])
        return
    if dataclasses.is_dataclass(owner):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(owner) if not field.name.startswith("_"))
    for base in ours:
        assigned = re.findall(r"\bself\.([a-z]\w*)(?=(?:, self\.\w+)*(?:: [^=\n]+)? = )", inspect.getsource(base))
        yield from (f"{name}.{attribute}" for attribute in assigned)
        for member in vars(base):
            value = getattr(owner, member, None)
            is_special = re.fullmatch("__(call|len|iter|next|enter|exit|getitem|contains|copy)__", member)
            if is_special or not member.startswith("_"):
                yield f"{name}.{member}"
                if inspect.isroutine(value) and (not is_special or member == "__call__"):
                    yield from parameters(f"{name}.{member}", value)
    if name not in ("Model", "Sequence", "Stream", "Stage", "Request"):  # only genloop makes these
        yield from parameters(name, owner.__init__)


def commands(name, parser):
    positionals = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        for flag in action.option_strings or [f"<{action.dest}>"]:
            place = f", place {positionals.index(action)}" if action in positionals else ""
            kind = type(action).__name__.strip("_").removesuffix("Action")
            yield f"$ {name} {flag}: {kind}, nargs {action.nargs}, default {action.default!r}{place}"
            yield from (f"$ {name} {flag} takes {choice}" for choice in action.choices or ())
        if isinstance(action, argparse._SubParsersAction):
            for command, subparser in action.choices.items():
                yield from commands(f"{name} {command}", subparser)


def facts():
    for name in genloop.__all__:
        yield name
        describe = members if inspect.isclass(value := getattr(genloop, name)) else parameters
        yield from (fact for fact in describe(name, value) if not INTERNAL.match(fact))
    yield from members("batch.ray.Generate", Generate)
    yield from parameters("generate's options", Options.__init__)
    yield from (fact for fact in parameters("Whisper's transcribe", whisper.transcribe) if "keyword only" in fact)
    yield from parameters("Parakeet's transcribe", Recognizer.transcribe)
    yield from (fact for fact in parameters("batch.ray.Generate", RowRunner.__init__) if "keyword only" in fact)
    for name, options in {"prepare": IMAGE_OPTIONS, "Whisper's transcribe": GENERATE_OPTIONS, "A row": OPTIONS}.items():
        yield from (f"{name} takes {option}" for option in options)
    yield from commands("genloop", _parser())


def recorded():
    return set(RECORD.read_text("utf-8").splitlines())


def subject(fact):
    """The parameter, flag, option or name that a fact is about."""
    for pattern in (r" takes (\S+)", r"^\$.* <?([\w-]+)>?:", r"\((\w+)", r"(\w+) (?:requires:|is a)", r"(\w+)$"):
        if match := re.search(pattern, fact):
            return match[1]
    raise AssertionError(fact)


def unannounced(removed, changelog):
    """The facts whose subject is not named, as code, in the changelog's newest section."""
    newest = changelog.split("\n## ")[1]
    named = set(re.findall(r"[\w-]+", " ".join(re.findall("`(.*?)`", newest))))
    return sorted(fact for fact in removed if subject(fact) not in named)


def test_the_record_is_what_the_code_has():
    advice = "If this change of the public API is meant, run `.venv/bin/python tests/test_public_api.py`."
    assert set(facts()) == recorded(), advice


def test_a_fact_leaves_only_with_an_entry():
    changelog = "# Changes\n\n## Next\n\n- Pass `load(cores=)` for `threads`. The sampler is faster.\n\n## 1\n\n`seed`"
    removed = ["load(threads=None): keyword only", "Sampler.seed", "$ genloop run --sampler: Store, nargs None"]
    assert unannounced(removed, changelog) == sorted(removed[1:])
    assert unannounced(recorded(), "\n## Next") == sorted(recorded())


if __name__ == "__main__":
    current = set(facts())
    missing = unannounced(recorded() - current, CHANGELOG.read_text("utf-8"))
    if missing:
        sys.exit("\n".join(["These no longer hold. Give each its upgrade step in CHANGELOG.md first:", *missing]))
    RECORD.write_text("".join(f"{fact}\n" for fact in sorted(current)), "utf-8")
