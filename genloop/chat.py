"""A conversation on one sequence. Each turn computes only what is new."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from genloop import arguments
from genloop.core.content import piece_of_inputs, token_ids
from genloop.core.given import Piece
from genloop.decoding.options import Options
from genloop.decoding.results import Generation, Step
from genloop.decoding.run import Run
from genloop.decoding.stream import Stream
from genloop.errors import ContextLengthError, InputError
from genloop.loading.sources import Source
from genloop.model import Model
from genloop.text.detokenizer import Detokenizer
from genloop.text.template import Message


@dataclass(frozen=True, slots=True)
class _Stretch:
    """A stretch of the rendered conversation, and the tokens and images that stand for it."""

    text: str
    content: Piece


class _Turn(Stream):
    """A reply's stream, which keeps the reply's message up to date."""

    def __init__(self, run: Run, prompt: list[_Stretch], position: int) -> None:
        super().__init__(run)
        self.prompt = prompt
        self.position = position  # of its message
        self.message: Message = {"role": "assistant", "content": ""}

    def __next__(self) -> Step:
        step = super().__next__()
        self.message["content"] += step.text
        return step

    @property
    def content(self) -> list[Piece]:
        return [*(each.content for each in self.prompt), _piece(step.token for step in self._run.output.steps)]

    def stretches(self) -> list[_Stretch]:
        """The prompt, and the reply in its own tokens, cut wherever a character ends, as far as its text was shown."""
        detokenizer = Detokenizer(self._run.sequence._tokenizer, np.concatenate([e.content.ids for e in self.prompt]))
        stretches, text, tokens, room = list(self.prompt), "", list[int](), len(self._run.output.text)
        for step in self._run.output.steps:
            text += detokenizer.push(step.token)
            tokens.append(step.token)
            if len(text) > room:
                break
            if text and detokenizer.settled:
                stretches.append(_Stretch(text, _piece(tokens)))
                text, tokens, room = "", [], room - len(text)
        return stretches


def _piece(tokens: Iterable[int]) -> Piece:
    return Piece(np.fromiter(tokens, np.int64))


class Chat:
    """`messages` is the truth, and may be edited: each turn renders it anew and keeps the tokens that still match."""

    @arguments.explains_options
    def __init__(self, model: Model, system: str | None = None, *, adapter: Source | None = None) -> None:
        if not isinstance(model, Model):
            raise InputError(f"Chat takes a model from genloop.load(), not {type(model).__name__}.")
        if system is not None and not isinstance(system, str):
            raise InputError(f"system must be a str, not {type(system).__name__}.")
        model._template.require()
        self.model = model
        self.messages: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        self.sequence = model.sequence(adapter=adapter)
        self._given = self.sequence._slot.given
        self._turns: list[_Turn] = []

    def send(self, text: str, images: Any = None, **options: Any) -> Generation:
        """Adds a user message and generates the reply. The options are those of `Sequence.generate`.

        With images, also those of `Model.prepare`.
        """
        return self.stream(text, images, **options).finish()

    def stream(self, text: str, images: Any = None, **options: Any) -> Stream:
        """Like `send`, a step at a time. If the stream is left early, the reply is what was yielded."""
        content: Any = text
        if self.model._vision:
            from genloop.vision.images import snapshot
            from genloop.vision.messages import image_list
            from genloop.vision.options import IMAGE_OPTIONS

            # Each is kept as it is now: a file or an array may change before the next turn.
            sizes = {name: options.pop(name) for name in IMAGE_OPTIONS if name in options}
            if parts := [{"type": "image", "image": snapshot(image), **sizes} for image in image_list(images)]:
                content = [*parts, {"type": "text", "text": text}]
        else:
            self.model._refuse_images(images)
        return self._reply([*self.messages, {"role": "user", "content": content}], options)

    def regenerate(self, **options: Any) -> Generation:
        """Replaces the last reply."""
        return self.restream(**options).finish()

    def restream(self, **options: Any) -> Stream:
        """Like `regenerate`, a step at a time."""
        return self._reply(self.messages[: self._last_question("regenerate") + 1], options)

    def undo(self) -> None:
        """Removes the last user message and its reply."""
        question = self._last_question("undo")
        earlier = self._turns_before(question)
        self._hold(earlier[-1].content if earlier else [])
        self.messages[question:], self._turns = [], earlier

    def _turns_before(self, position: int) -> list[_Turn]:
        return [turn for turn in self._turns if turn.position < position]

    def _last_question(self, action: str) -> int:
        for index in reversed(range(len(self.messages))):
            if self.messages[index].get("role") == "user":
                return index
        raise InputError(f"There is nothing to {action}: the chat has no user message yet.")

    def _reply(self, messages: list[Message], options: dict[str, Any]) -> Stream:
        checked, earlier = Options(**options), self._turns_before(len(messages))
        prompt = self._prompt(messages, earlier[-1].stretches() if earlier else [])
        if (length := sum(len(each.content.ids) for each in prompt)) > self.model.context_length:
            raise ContextLengthError(
                f"With this message the chat has {length} tokens, past the context length of "
                f"{self.model.context_length}. Shorten it, undo earlier turns, or start a new chat."
            )
        Run(self.model.sequence(0), checked)  # a constraint or drafter that does not suit fails before any change
        self._hold([each.content for each in prompt])
        self.sequence._open_constraint = None  # a reply starts its constraint anew, also when it replaces one
        turn = _Turn(Run(self.sequence, checked), prompt, len(messages))
        self.messages[:], self._turns = [*messages, turn.message], [*earlier, turn]
        return turn

    def _prompt(self, messages: list[Message], earlier: list[_Stretch]) -> list[_Stretch]:
        """A reply's text need not encode back to its tokens, so the tokens that the model chose are kept."""
        model, vision = self.model, self.model._vision
        rendered, pictures = vision.render(messages) if vision else (model._template.render(messages), [])
        prompt, offset = [], 0
        for stretch in earlier:
            if not rendered.startswith(stretch.text, offset):
                break
            prompt.append(stretch)
            offset += len(stretch.text)
        tail, shown = rendered[offset:], sum(len(each.content.spans) for each in prompt)
        if vision:
            content = piece_of_inputs(vision.encode(tail, pictures[shown:], continuation=offset > 0), model._context)
        else:
            content = Piece(token_ids(model._template.encode(tail, continuation=offset > 0), model.vocab_size))
        return [*prompt, _Stretch(tail, content)]

    def _hold(self, pieces: list[Piece]) -> None:
        """Makes the sequence hold these, keeping the cache for the part that it already has."""
        wanted = self.model._empty(self._given)
        for piece in pieces:
            wanted.append(piece)
        self.sequence._become(wanted)
