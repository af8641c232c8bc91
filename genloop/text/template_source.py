"""Finds a folder's chat templates, and compiles them in the dialect that transformers gives them."""

import datetime
import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from genloop.errors import InputError, ModelError
from genloop.storage.files import read_json, read_text

if TYPE_CHECKING:
    from jinja2 import Template

DEFAULT = "default"
TOOL_USE = "tool_use"  # some models have a second template, for conversations with tools


def find_sources(folder: Path, configured: Any) -> dict[str, str]:
    """The templates' Jinja sources, by name. `configured` is the chat_template of tokenizer_config.json."""
    files = {
        DEFAULT: folder / "chat_template.jinja",
        TOOL_USE: folder / "additional_chat_templates" / f"{TOOL_USE}.jinja",
    }
    sources = {name: read_text(path) for name, path in files.items() if path.exists()}
    if DEFAULT not in sources:
        # The processor's template goes before the tokenizer's, since only it knows about images.
        of_processor = read_json(folder / "chat_template.json", optional=True).get("chat_template")
        sources = _by_name(of_processor or configured) | sources
    # Jinja reads all line ends alike, and drops the last one.
    return {name: re.sub(r"\r\n?", "\n", source).removesuffix("\n") for name, source in sources.items()}


def compiled(source: str, title: str) -> "Template":
    from jinja2 import TemplateError
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.datetime.now().strftime(pattern)
    # {% generation %} tags only matter in training.
    source = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})", r"\1with\2", source)
    try:
        return environment.from_string(source)
    except TemplateError as error:
        raise ModelError(f"The chat template of {title} is not valid Jinja: {error}.") from error


def _by_name(value: Any) -> dict[str, str]:
    """A config's chat_template is one source, a dict of them by name, or a list of {"name", "template"}."""
    if isinstance(value, list):
        value = {str(entry.get("name")): entry.get("template") for entry in value if isinstance(entry, dict)}
    named = value if isinstance(value, dict) else {DEFAULT: value}
    return {name: named[name] for name in (DEFAULT, TOOL_USE) if isinstance(named.get(name), str)}


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""

    def unknown(member: Any) -> NoReturn:
        raise TypeError(f"{member!r} has no JSON form")

    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys, default=unknown
    )


def _refuse(reason: str) -> NoReturn:
    raise InputError(f"The model's chat template refuses these messages: {reason}")
