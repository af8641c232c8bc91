"""The prompts of the speculation benchmark: lines of text, or Spec-Bench's JSONL."""

import collections
from pathlib import Path
from typing import NamedTuple

from genloop.batch.reading import parse_json
from genloop.errors import InputError
from genloop.storage.files import decode_text

# Spec-Bench takes these categories from MT-bench, and reports them as one task.
_CONVERSATION = {"writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities"}


class Question(NamedTuple):
    task: str
    text: str


def read_questions(path: Path, per_task: int | None = None) -> list[Question]:
    """The first `per_task` of each task. A text that comes again is left out, since a drafter would remember it."""
    try:
        lines = decode_text(path.read_bytes()).split("\n")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}.") from error
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from error
    numbered = [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]
    if not numbered:
        raise InputError(f"{path} holds no question. Write one on each line.")
    is_json = path.suffix.lower() in (".jsonl", ".json") or numbered[0][1].startswith('{"')
    questions: dict[str, Question] = {}
    counts = collections.Counter[str]()
    for number, line in numbered:
        question = _parsed(line, f"Line {number} of {path}", path.stem) if is_json else Question(path.stem, line)
        if question.text not in questions and counts[question.task] != per_task:
            questions[question.text] = question
            counts[question.task] += 1
    return list(questions.values())


def _parsed(line: str, subject: str, default_task: str) -> Question:
    """Only the first turn is asked."""
    match parse_json(subject, line):
        case {"turns": [str(text), *_]} as fields if text.strip():
            task = str(fields.get("category", default_task))
            return Question("conversation" if task in _CONVERSATION else task, text)
    raise InputError(
        f'{subject} is no question. Write {{"category": "qa", "turns": ["Why?"]}}, or plain lines in a .txt.'
    )
