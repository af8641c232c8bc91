"""Constraints on the generated text, compiled by llguidance. They hold no state, so calls may share one."""

import json
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from llguidance import LLMatcher

from genloop import arguments
from genloop.errors import InputError
from genloop.sampling import lark as lark_source
from genloop.sampling.compiler import GrammarSource, compile_error, serialized, shortened
from genloop.sampling.matcher import Matcher
from genloop.sampling.vocabulary import Vocabulary


class Constraint:
    """A grammar, which is compiled once for each vocabulary. A generation's progress in it is a `Matcher`."""

    def __init__(self, source: GrammarSource, what: str, shown: str) -> None:
        self._source = source
        self._what = what  # its kind, for error messages
        self._shown = shown  # what it was made from, in short
        # For each vocabulary, by `after_space`.
        self._compiled: weakref.WeakKeyDictionary[Vocabulary, dict[bool, LLMatcher]] = weakref.WeakKeyDictionary()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._shown})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_compiled"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._compiled = weakref.WeakKeyDictionary()

    def _require_valid(self) -> None:
        reason = compile_error(self._source)
        if reason:
            raise self._refusal(reason)

    def _refusal(self, reason: str) -> InputError:
        return InputError(f"The {self._what} is invalid or unsupported: {shortened(reason)}. Change that part.")

    def matcher(self, vocabulary: Vocabulary, *, leading_space: bool = False) -> Matcher:
        """A matcher at the start of the output. `leading_space` says that the tokenizer would put a space there."""
        state = self._start(vocabulary, after_space=False)
        space_state = self._start(vocabulary, after_space=True) if leading_space else None
        return Matcher(vocabulary, state, space_state)

    def _start(self, vocabulary: Vocabulary, *, after_space: bool) -> LLMatcher:
        """A copy of the compiled grammar. The original is never used, so no run can spoil it."""
        compiled = self._compiled.setdefault(vocabulary, {})
        if after_space not in compiled:
            grammar = serialized(self._source_for(vocabulary), after_space=after_space)
            state = LLMatcher(vocabulary.tokenizer, grammar, log_level=0)
            if state.is_error():
                raise self._refusal(state.get_error())
            compiled[after_space] = state
        return compiled[after_space].deep_copy()

    def _source_for(self, vocabulary: Vocabulary) -> GrammarSource:
        return self._source

    def parse(self, text: str) -> Any:
        """The value of a finished output."""
        return text


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise InputError(f"{name} must be a str, not {type(value).__name__}.")
    if any("\ud800" <= character <= "\udfff" for character in value):
        raise InputError(f"{name} holds half of a surrogate pair, which is not text.")
    return value


def _regex(pattern: str) -> GrammarSource:
    source: GrammarSource = json.loads(LLMatcher.grammar_from_regex(pattern))["grammars"][0]
    return source


def _hex_escaped(string: str) -> str:
    """A regular expression for exactly this string, with every character written as its code point."""
    return "".join(f"\\x{{{ord(character):x}}}" for character in string)


class JsonSchema(Constraint):
    """JSON that fits a schema or a Pydantic class. Its spacing is fixed, so a model cannot get lost in whitespace."""

    def __init__(self, schema: Mapping[str, Any] | type) -> None:
        from genloop.sampling.schemas import grammar, reading

        self._class: Any = None
        self._has_decimals = False
        if hasattr(schema, "model_json_schema"):
            from genloop.sampling.schemas.classes import schema_of

            self._class = schema
            self._schema, self._has_decimals = schema_of(schema)
        elif isinstance(schema, Mapping):
            self._schema = reading.read(schema)
        else:
            raise InputError(f"JsonSchema takes a dict or a Pydantic class, not {type(schema).__name__}.")
        restated = grammar.restated(self._schema, grammar.SPACING, is_validated=True)
        shown = schema.__name__ if isinstance(schema, type) else arguments.abridged(schema)
        super().__init__({"json_schema": restated}, "JSON schema", shown)

    def parse(self, text: str) -> Any:
        from genloop.sampling.schemas import validation

        try:
            value = validation.load(text, self._schema, as_floats=self._class is not None)
        except ValueError as error:
            raise _invalid(text, "fails its schema", error) from error
        rounded = validation.first_rounded_number(text) if self._has_decimals else None
        if rounded:  # Pydantic reads a JSON number into a Decimal by way of a float
            cause = f"{rounded} has more digits than a float holds, so a Decimal would not get them all"
            raise _invalid(text, "cannot be read exactly", cause)
        try:
            return value if self._class is None else self._class.model_validate_json(text)
        except ValueError as error:
            raise _invalid(text, "fits the schema, but fails a rule that the schema does not state", error) from error


def _invalid(text: str, verdict: str, cause: object) -> InputError:
    quoted = shortened(repr(text))
    return InputError(f"The output {quoted} {verdict}: {shortened(str(cause))}. Its tokens are in the sequence.")


class Regex(Constraint):
    """Text that matches a regular expression as a whole. There are no look-arounds and no back-references."""

    def __init__(self, pattern: str) -> None:
        super().__init__(_regex(_text("The pattern", pattern)), "regular expression", arguments.abridged(pattern))
        self._require_valid()


class Choice(Constraint):
    """Exactly one of these strings."""

    def __init__(self, strings: Iterable[str]) -> None:
        members = [_text("A choice", string) for string in arguments.items("strings", strings, "str")]
        if not members:
            raise InputError("Choice needs at least one string.")
        alternatives = "|".join(map(_hex_escaped, members))
        super().__init__(_regex(f"({alternatives})"), "choice", arguments.abridged(members))
        self._require_valid()


class Grammar(Constraint):
    """Text that a Lark grammar's `start` rule derives, in llguidance's dialect."""

    def __init__(self, lark: str) -> None:
        lark_source.refuse_deep(_text("The grammar", lark))
        source = {"lark_grammar": lark_source.with_schemas(lark, _inline_schema)}
        super().__init__(source, "grammar", arguments.abridged(lark))
        self._require_valid()

    def _source_for(self, vocabulary: Vocabulary) -> GrammarSource:
        return {"lark_grammar": lark_source.with_token_ids(self._source["lark_grammar"], vocabulary.added)}


def _inline_schema(source: dict[str, Any]) -> dict[str, Any]:
    from genloop.sampling.schemas import grammar, reading

    return grammar.restated(reading.read(source), {}, is_validated=False)
