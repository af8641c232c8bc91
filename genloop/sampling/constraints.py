"""Constraints on the generated text, compiled by llguidance. They hold no state, so calls may share one."""

import json
import reprlib
import warnings
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, cast

from llguidance import LLMatcher

from genloop import arguments
from genloop.errors import InputError
from genloop.sampling.matcher import Matcher, Vocabulary
from genloop.sampling.schemas import doubts


class Constraint:
    def __init__(self, grammar: str, what: str) -> None:
        self._grammar, self._what = grammar, what
        self._compiled: weakref.WeakKeyDictionary[Vocabulary, Matcher] = weakref.WeakKeyDictionary()
        failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
        if failed:
            raise self._refusal(messages[0])

    def _refusal(self, reason: str) -> InputError:
        return InputError(f"The {self._what} is invalid or unsupported: {' '.join(reason.split())}. Change that part.")

    def matcher(self, vocabulary: Vocabulary, *, leading_space: bool = False) -> Matcher:
        """A new one, before the first token. `leading_space` says that the tokenizer would put a space there."""
        if vocabulary not in self._compiled:
            state = LLMatcher(vocabulary.tokenizer, self._grammar, log_level=0)
            if state.is_error():
                raise self._refusal(state.get_error())
            self._compiled[vocabulary] = Matcher(state, vocabulary.tokenizer, vocabulary.eos_ids)
        return self._compiled[vocabulary].copy()

    def parse(self, text: str) -> Any:
        """The value of a finished output."""
        return text


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise InputError(f"{name} must be a str, not {type(value).__name__}.")
    if any("\ud800" <= character <= "\udfff" for character in value):
        raise InputError(f"{name} holds half of a surrogate pair, which is not text.")
    return value


def _plain(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f'it holds {reprlib.repr(value)}, where a type is written as {{"type": "string"}}')
    return dict(value)


class JsonSchema(Constraint):
    """JSON that fits a schema or a Pydantic class. Its spacing is fixed, so a model cannot get lost in whitespace."""

    def __init__(self, schema: Mapping[str, Any] | type) -> None:
        self._class: Any = None
        if hasattr(schema, "model_json_schema"):
            self._class = cast(Any, schema)
        if self._class is None and not isinstance(schema, Mapping):
            raise InputError(f"JsonSchema takes a dict or a Pydantic class, not {type(schema).__name__}.")
        try:
            source = json.dumps(
                self._class.model_json_schema() if self._class else schema, default=_plain, allow_nan=False
            )
            grammar = LLMatcher.grammar_from_json_schema(
                source, defaults={"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
            )
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"The JSON schema is not plain JSON: {error}.") from error
        super().__init__(grammar, "JSON schema")
        if self._class is None and (doubt := next(doubts(json.loads(source)), None)):
            warnings.warn(f"In the JSON schema: {doubt}", stacklevel=2)

    def parse(self, text: str) -> Any:
        try:
            return json.loads(text) if self._class is None else self._class.model_validate_json(text)
        except ValueError as error:
            raise InputError(
                f"The output {text!r} fits the schema, but fails a rule that the schema does not state: "
                f"{' '.join(str(error).split())}. Its tokens are in the sequence."
            ) from error


class Regex(Constraint):
    """Text that matches a regular expression as a whole. There are no look-arounds and no back-references."""

    def __init__(self, pattern: str) -> None:
        super().__init__(LLMatcher.grammar_from_regex(_text("The pattern", pattern)), "regular expression")


class Choice(Constraint):
    """Exactly one of these strings."""

    def __init__(self, strings: Iterable[str]) -> None:
        members = [_text("A choice", string) for string in arguments.items("strings", strings, "str")]
        if not members:
            raise InputError("Choice needs at least one string.")
        spelled = ("".join(f"\\x{{{ord(character):x}}}" for character in string) for string in members)
        super().__init__(LLMatcher.grammar_from_regex(f"({'|'.join(spelled)})"), "choice")


class Grammar(Constraint):
    """Text that a Lark grammar's `start` rule derives, in llguidance's dialect."""

    def __init__(self, lark: str) -> None:
        super().__init__(LLMatcher.grammar_from_lark(_text("The grammar", lark)), "grammar")
