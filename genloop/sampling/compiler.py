"""The calls that compile a grammar with llguidance. Each turns any failure into a reason."""

import json
from typing import Any

from llguidance import LLMatcher

Source = dict[str, Any]  # {"lark_grammar": text} or {"json_schema": schema}

_MAX_REASON = 500  # llguidance quotes the grammar


def serialized(source: Source, *, after_space: bool = False) -> str:
    grammars = [{"lark_grammar": 'start: " " @body'}, source | {"name": "body"}] if after_space else [source]
    return json.dumps({"grammars": grammars})


def fault_in(source: Source) -> str | None:
    """Why llguidance refuses it, whatever the model."""
    try:
        failed, messages = LLMatcher.validate_grammar_with_warnings(serialized(source))
    except BaseException as error:
        if type(error).__name__ not in ("PanicException", "RecursionError"):  # a Rust panic's class cannot be imported
            raise
        return shortened(str(error))
    return shortened(messages[0]) if failed else None


def shortened(reason: str) -> str:
    reason = " ".join(reason.split())
    half = _MAX_REASON // 2
    return reason if len(reason) <= _MAX_REASON else f"{reason[:half]} ... {reason[-half:]}"
