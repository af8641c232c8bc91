"""From a chat's messages to the tokens that its sequence must hold.

Each turn renders all the messages again. Earlier turns whose text is unchanged keep their tokens, with each reply in
the tokens that the model chose, and only the rest is encoded.
"""

import dataclasses
import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from genloop.arrays import Tokens, shared_length
from genloop.core.content import content_of_inputs, token_ids
from genloop.core.state import CheckedContent
from genloop.parts import ModelParts
from genloop.text.escaping import secret_digits
from genloop.text.messages import Message, fields_of
from genloop.text.reply import Reply, respelt
from genloop.text.template import TemplateOptions

if TYPE_CHECKING:
    from genloop.vision.pipeline import Picture

NO_TOKENS: Tokens = np.empty(0, np.int64)
_PLACEHOLDER = secret_digits()  # a reply's content, to find where the template puts it
_JOINT = 64  # characters before a reply that are encoded along with its text


@dataclass(frozen=True, slots=True)
class Turn:
    """One past turn's share of the rendered conversation, and the tokens and images that stand for it."""

    text: str  # the rendered text between the previous reply and this one
    prompt: CheckedContent  # that text's tokens and images
    answer: Message | None  # as in `Prompt`
    gap: str  # as in `Prompt`
    reply: Reply
    index: int  # of the reply in the chat's messages
    fields: Message  # of its message, as it was generated
    kept_tokens: int  # how many of the reply's tokens stay in the sequence; the template may trim its end

    def is_among(self, messages: list[Message]) -> bool:
        """Whether the reply is still in its place, unedited."""
        return self.index < len(messages) and has_fields(messages[self.index], self.fields)


@dataclass(frozen=True, eq=False)
class Prompt:
    """A conversation, rendered up to where a reply begins: the past turns that still match it, and the rest."""

    earlier: list[Turn]
    text: str  # what follows the last of those turns
    rest: CheckedContent  # that text's tokens and images
    # It ends with the generation prompt or, if this is set, where the template puts this message's content. The two
    # differ where a model reasons before it answers.
    answer: Message | None
    gap: str = ""  # the spaces that the template puts before that content, which belong to its first token

    @property
    def contents(self) -> list[CheckedContent]:
        """All that the sequence must hold, in order."""
        return [*contents_of(self.earlier), self.rest]

    @functools.cached_property
    def ids(self) -> Tokens:
        return np.concatenate([content.ids for content in self.contents])

    @classmethod
    def before_last(cls, turns: list[Turn]) -> "Prompt":
        """The prompt that the last of these turns answered."""
        last = turns[-1]
        return cls(turns[:-1], last.text, last.prompt, last.answer, last.gap)


def contents_of(turns: list[Turn]) -> list[CheckedContent]:
    contents = []
    for turn in turns:
        contents.append(turn.prompt)
        contents.append(CheckedContent(turn.reply.tokens[: turn.kept_tokens]))
    return contents


def has_fields(message: object, fields: Message) -> bool:
    """The message may have gained other keys."""
    own = fields_of(message)
    return own is not None and all(own.get(key) == value for key, value in fields.items())


def starts_with(tokens: Tokens, prefix: Tokens) -> bool:
    return shared_length(tokens, prefix) == len(prefix)


class PromptBuilder:
    def __init__(self, parts: ModelParts, options: TemplateOptions) -> None:
        self._parts = parts
        self._options = options

    def build(self, messages: list[Message], turns: list[Turn], held: Tokens, answer: Message | None = None) -> Prompt:
        """`turns` are the past turns that may match. `held` is what the sequence has now, whose spelling is kept."""
        whole, pictures = self._render(messages, answer)
        rendered = whole if answer is None else whole.rstrip(" ")
        earlier = []
        offset = 0
        position = 0
        for turn in turns:
            if not rendered.startswith(turn.text, offset):
                break
            characters, kept_tokens = turn.reply.found_in(rendered, offset + len(turn.text))
            if not kept_tokens:
                break
            earlier.append(dataclasses.replace(turn, kept_tokens=kept_tokens))
            offset += len(turn.text) + characters
            position += len(turn.prompt.ids) + kept_tokens
        tail = rendered[offset:]
        parts = self._parts
        if parts.vision:
            unseen = pictures[parts.vision.count_pictures(rendered[:offset]) :]
            rest = content_of_inputs(parts.context, parts.vision.encode(tail, unseen, continuation=offset > 0))
        else:
            rest = CheckedContent(self._encode(tail, continuation=offset > 0))
        return Prompt(earlier, tail, self._in_spelling_of(held[position:], rest), answer, whole[len(rendered) :])

    def answer_for(self, message: Message) -> Message | None:
        """Where a reply with this beginning goes, as `Prompt.answer`. Text with its own markup is taken as it is."""
        text = message["content"]
        return message if text and not self._parts.template.has_markup(text) else None

    def encode_reply(self, prompt: Prompt, kept: Tokens, text: str) -> Tokens:
        """The tokens `kept`, and then those of `text`: as in the whole conversation, unless they would merge."""
        if not text:
            return kept
        text = self._parts.template.escaper.escape_reply(text)
        if not len(kept):
            text = prompt.gap + text
            header = prompt.text[-_JOINT:]
            header_ids = self._encode(header, continuation=True)
            joint_ids = self._encode(header + text, continuation=True)
            if starts_with(joint_ids, header_ids):
                return joint_ids[len(header_ids) :]
        return np.concatenate([kept, self._encode(text, continuation=True)])

    def _encode(self, text: str, *, continuation: bool) -> Tokens:
        return token_ids(self._parts.template.encode(text, continuation=continuation), self._parts.context.vocab_size)

    def _render(self, messages: list[Message], answer: Message | None) -> "tuple[str, list[Picture]]":
        if answer is not None:
            closed = dataclasses.replace(self._options, add_generation_prompt=False)
            rendered, pictures = self._apply_template([*messages, answer | {"content": _PLACEHOLDER}], closed)
            head, found, _ = rendered.partition(_PLACEHOLDER)
            if found:
                return head, pictures
        return self._apply_template(messages, self._options)

    def _apply_template(self, messages: list[Message], options: TemplateOptions) -> "tuple[str, list[Picture]]":
        if self._parts.vision:
            return self._parts.vision.render(messages, None, options)
        return self._parts.template.render(messages, options), []

    def _in_spelling_of(self, held: Tokens, content: CheckedContent) -> CheckedContent:
        """A restored sequence has its replies in the model's own tokens, which no `Turn` remembers."""
        tokenizer = self._parts.tokenizer
        separators = set(tokenizer.added)
        for image in content.images:
            separators.update(content.ids[image.positions].tolist())
        ids, sources = respelt(tokenizer, content.ids, held, separators)
        images = [
            dataclasses.replace(image, positions=np.searchsorted(sources, image.positions)) for image in content.images
        ]
        return CheckedContent(ids, tuple(images), {name: rows[sources] for name, rows in content.token_inputs.items()})
