"""Hands a grammar to llguidance's compiler, and reports why it fails. constraints.py and schemas/ both use this."""

import json
from typing import Any

from llguidance import LLMatcher

GrammarSource = dict[str, Any]  # {"lark_grammar": text} or {"json_schema": schema}

_MAX_REASON = 500  # llguidance quotes the grammar


def serialized(source: GrammarSource, *, after_space: bool = False) -> str:
    """The JSON that `LLMatcher` takes. With `after_space`, the grammar is for one space and then the value."""
    grammars = [source]
    if after_space:
        grammars = [{"lark_grammar": 'start: " " @body'}, source | {"name": "body"}]
    return json.dumps({"grammars": grammars})


def compile_error(source: GrammarSource) -> str | None:
    """Why llguidance refuses this grammar for any vocabulary, or None if it compiles."""
    try:
        failed, messages = LLMatcher.validate_grammar_with_warnings(serialized(source))
    except BaseException as error:
        if type(error).__name__ not in ("PanicException", "RecursionError"):  # a Rust panic's class cannot be imported
            raise
        return shortened(str(error))
    return shortened(messages[0]) if failed else None


def shortened(reason: str) -> str:
    """On one line, and without its middle if it is long."""
    reason = " ".join(reason.split())
    half = _MAX_REASON // 2
    return reason if len(reason) <= _MAX_REASON else f"{reason[:half]} ... {reason[-half:]}"
