"""A generation as HTML: its tokens coloured by probability, each with its alternatives as a tooltip."""

import codecs
import html
import math
from collections.abc import Mapping, Sequence

# These classes keep MathJax from reading the dollar signs in a text.
_FRAME = '<div class="tex2jax_ignore mathjax_ignore" style="font-family: monospace; white-space: pre-wrap">{}</div>'
_TOKEN = '<span title="{tooltip}" style="background: hsla({hue:.0f}, 85%, 50%, 0.35)">{text}</span>'
_CAPTION = '<div style="opacity: 0.6">{count} tokens, {reason}. Red is unlikely, green likely; point at a token.</div>'
_GREEN = 120  # as a hue, where red is 0


def as_html(
    tokens: Sequence[int],
    logprobs: Sequence[float],
    top_logprobs: Sequence[Mapping[int, float]],
    spellings: Mapping[int, bytes],
    finish_reason: str,
) -> str:
    """A character that several tokens spell is shown with the last of them. A token without a spelling shows its id."""

    def spelling(token: int) -> bytes:
        return spellings.get(token, f"[{token}]".encode())

    def line(token: int, logprob: float) -> str:
        text = spelling(token).decode(errors="backslashreplace")
        return f'{math.exp(logprob):.1%} "{_visible(text)}" ({token})'

    decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
    spans = []
    for index, (token, logprob) in enumerate(zip(tokens, logprobs, strict=True)):
        lines = [line(token, logprob)]
        if top_logprobs:
            lines += ["likeliest:", *(line(*alternative) for alternative in top_logprobs[index].items())]
        text = _visible(decoder.decode(spelling(token), final=index == len(tokens) - 1), line_break="\n")
        tooltip = html.escape("\n".join(lines))
        spans.append(_TOKEN.format(tooltip=tooltip, hue=_GREEN * math.exp(logprob), text=html.escape(text)))
    return _FRAME.format("".join(spans) + _CAPTION.format(count=len(tokens), reason=html.escape(finish_reason)))


def _visible(text: str, line_break: str = "") -> str:
    """Spells out what would not show, or would reorder the text around it. `line_break` follows a newline."""
    shown = []
    for character in text:
        shown.append(character if character.isprintable() else repr(character)[1:-1])
        if character == "\n":
            shown.append(line_break)
    return "".join(shown)
