"""The control tokens that give a reply its structure: its reasoning, its channels and its tool calls."""

import json
import re
from typing import Any

_MARKUP = re.compile(r'think|channel|tool.?(call|sep)|python_tag|^\[(ARGS|CALL_ID)\]$|^<\|"\|>$', re.IGNORECASE)

# The harmony format of gpt-oss. A reply is several messages, each with a header that names its channel.
_CHANNEL = "<|channel|>"
_BODY = "<|message|>"
_HARMONY = (_CHANNEL, _BODY, "<|start|>", "<|end|>", "<|constrain|>")
_MESSAGE_END = re.compile(r"<\|(?:end|call|return)\|>")
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")


def markup_of(control: dict[int, str]) -> dict[int, str]:
    """The control tokens that a generation's text shows, since without them its parts would run together."""
    harmony = _HARMONY if {_CHANNEL, _BODY} <= set(control.values()) else ()
    return {token: spelling for token, spelling in control.items() if spelling in harmony or _MARKUP.search(spelling)}


def has_channels(text: str) -> bool:
    """Whether a template or a reply is in the harmony format."""
    return _CHANNEL in text


def split_channels(reply: str) -> dict[str, Any]:
    """A harmony reply, perhaps unfinished, as the fields of a message. Its template accepts it in no other form."""
    thoughts: list[str] = []
    answers: list[str] = []
    calls: list[dict[str, Any]] = []
    for message in _MESSAGE_END.split(reply):
        header, _, body = message.partition(_BODY)
        recipient = _RECIPIENT.search(header)
        if not body:
            continue
        if recipient:
            calls.append({"type": "function", "function": {"name": recipient[1], "arguments": _arguments(body)}})
        elif f"{_CHANNEL}analysis" in header:
            thoughts.append(body)
        else:
            answers.append(body)
    if calls:  # the template takes no content beside both thinking and a call
        thoughts += answers
        answers = []
    fields: dict[str, Any] = {"content": "\n".join(answers)}
    if thoughts:
        fields["thinking"] = "\n".join(thoughts)
    if calls:
        fields["tool_calls"] = calls
    return fields


def _arguments(body: str) -> Any:
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        return body
