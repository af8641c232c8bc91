"""Checks a Lark grammar's depth and rewrites parts of it before llguidance gets it, which reports syntax errors."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from genloop.errors import InputError

MAX_DEPTH = 256  # llguidance recurses on the C stack, which may be as small as 1 MB

_LEXEME = re.compile(
    r"""
    (?P<json> %(json|regex|llguidance) \s* )
    | (\#|//) [^\n]* | "(\\.|[^"\\\n])*"i? | /(\\.|[^/\\])+/[imslux]*
    | (?P<token> <[^<>\s]+> )
    | (?P<name> [A-Za-z_][\w-]* )
    | (?P<mark> ::|[:()\[\]\n] )
    | .
    """,
    re.VERBOSE | re.DOTALL,
)


def _lexemes(grammar: str) -> Iterator[tuple[str | None, str, Any]]:
    """Yields each lexeme's kind, its text, and the schema if it is a `%json`. The texts add up to the grammar."""
    start = 0
    while match := _LEXEME.match(grammar, start):
        end = match.end()
        schema = None
        if match.lastgroup == "json":
            try:
                value, end = json.JSONDecoder().raw_decode(grammar, end)
            except (ValueError, RecursionError) as error:
                raise InputError(f"The grammar holds a {match[0].strip()} that is no JSON: {error}.") from error
            schema = value if match[0].startswith("%json") else None
        yield match.lastgroup, grammar[start:end], schema
        start = end


def with_schemas(grammar: str, restate: Callable[[dict[str, Any]], Any]) -> str:
    """The grammar, with each `%json` schema replaced by what `restate` makes of it."""
    pieces = []
    for _, text, schema in _lexemes(grammar):
        if isinstance(schema, dict):
            text = "%json " + json.dumps(restate(schema))
        pieces.append(text)
    return "".join(pieces)


def with_token_ids(grammar: str, added: Mapping[str, int]) -> str:
    """Writes the `added` tokens, such as <think>, by id, since llguidance knows only control tokens by name."""
    pieces = []
    for kind, text, _ in _lexemes(grammar):
        pieces.append(f"<[{added[text]}]>" if kind == "token" and text in added else text)
    return "".join(pieces)


def refuse_deep(grammar: str) -> None:
    uses = _uses(grammar)
    heights: dict[str, int] = {}  # how many levels lie below each name

    def height(name: str, depth: int) -> int:
        if depth + heights.get(name, 0) > MAX_DEPTH:
            raise InputError(
                f"The grammar is more than {MAX_DEPTH} levels deep, counting each rule, terminal and bracket "
                "on the way from one name to another. Flatten it."
            )
        if name not in heights:
            heights[name] = 0  # for a rule that leads back to itself
            tallest = 0
            for used, levels in uses.get(name, ()):
                tallest = max(tallest, levels + height(used, depth + levels))
            heights[name] = tallest
        return heights[name]

    for name in ("start", *uses):
        height(name, 0)


def _uses(grammar: str) -> dict[str, list[tuple[str, int]]]:
    """For each rule or terminal, the names that it uses, each with its level: 1, plus the brackets around it."""
    uses: dict[str, list[tuple[str, int]]] = defaultdict(list)
    defined = ""
    line: list[tuple[str, int]] = []
    brackets = 0
    for kind, text, _ in _lexemes(grammar + "\n"):
        if kind == "name":
            line.append((text, 1 + brackets))
        elif text in ("(", "["):
            brackets += 1
        elif text in (")", "]"):
            brackets = max(brackets - 1, 0)
        elif text == ":" and line and not brackets:
            defined = line.pop(0)[0]
        elif text == "\n":
            uses[defined] += line
            line = []
    return uses
