"""A conversation on one sequence. Each turn computes only what is new."""

from dataclasses import dataclass
from typing import Any

from genloop import arguments
from genloop.core.content import token_ids
from genloop.decoding.options import Options
from genloop.decoding.results import Generation, Step
from genloop.decoding.run import Run
from genloop.decoding.stream import Stream
from genloop.errors import ContextLengthError, InputError
from genloop.model import Model
from genloop.prefix import shared_length
from genloop.text.detokenizer import Detokenizer
from genloop.text.template import Message


@dataclass(frozen=True, slots=True)
class _Piece:
    """A stretch of the rendered conversation, and the tokens that stand for it."""

    text: str
    tokens: tuple[int, ...]


class _Turn(Stream):
    """A reply's stream, which keeps the reply's message up to date."""

    def __init__(self, run: Run, prompt: list[_Piece], position: int) -> None:
        super().__init__(run)
        self.prompt = prompt
        self.position = position  # of its message
        self.message: Message = {"role": "assistant", "content": ""}

    def __next__(self) -> Step:
        step = super().__next__()
        self.message["content"] += step.text
        return step

    @property
    def tokens(self) -> list[int]:
        return _tokens(self.prompt) + [step.token for step in self._run.output.steps]

    def pieces(self) -> list[_Piece]:
        """The prompt, and the reply in its own tokens, cut wherever a character ends, as far as its text was shown."""
        detokenizer = Detokenizer(self._run.sequence._tokenizer, _tokens(self.prompt))
        pieces, text, tokens, room = list(self.prompt), "", list[int](), len(self._run.output.text)
        for step in self._run.output.steps:
            text += detokenizer.push(step.token)
            tokens.append(step.token)
            if len(text) > room:
                break
            if text and detokenizer.settled:
                pieces.append(_Piece(text, tuple(tokens)))
                text, tokens, room = "", [], room - len(text)
        return pieces


def _tokens(pieces: list[_Piece]) -> list[int]:
    return [token for piece in pieces for token in piece.tokens]


class Chat:
    """`messages` is the truth, and may be edited: each turn renders it anew and keeps the tokens that still match."""

    @arguments.explains_options
    def __init__(self, model: Model, system: str | None = None) -> None:
        if not isinstance(model, Model):
            raise InputError(f"Chat takes a model from genloop.load(), not {type(model).__name__}.")
        if system is not None and not isinstance(system, str):
            raise InputError(f"system must be a str, not {type(system).__name__}.")
        model._template.require()
        self.model = model
        self.messages: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        self.sequence = model.sequence()
        self._turns: list[_Turn] = []

    def send(self, text: str, **options: Any) -> Generation:
        """Adds a user message and generates the reply. The options are those of `Sequence.generate`."""
        return self.stream(text, **options).finish()

    def stream(self, text: str, **options: Any) -> Stream:
        """Like `send`, a step at a time. If the stream is left early, the reply is what was yielded."""
        return self._reply([*self.messages, {"role": "user", "content": text}], options)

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
        self._hold(earlier[-1].tokens if earlier else [])
        self.messages[question:], self._turns = [], earlier

    def _turns_before(self, position: int) -> list[_Turn]:
        return [turn for turn in self._turns if turn.position < position]

    def _last_question(self, action: str) -> int:
        for index in reversed(range(len(self.messages))):
            if self.messages[index].get("role") == "user":
                return index
        raise InputError(f"There is nothing to {action}: the chat has no user message yet.")

    def _reply(self, messages: list[Message], options: dict[str, Any]) -> Stream:
        checked, template = Options(**options), self.model._template
        rendered, earlier = template.render(messages), self._turns_before(len(messages))
        # A reply's text need not encode back to its tokens, so the tokens that the model chose are kept.
        prompt, offset = [], 0
        for piece in earlier[-1].pieces() if earlier else ():
            if not rendered.startswith(piece.text, offset):
                break
            prompt.append(piece)
            offset += len(piece.text)
        prompt.append(_Piece(rendered[offset:], tuple(template.encode(rendered[offset:], continuation=offset > 0))))
        tokens = token_ids(_tokens(prompt), self.model.vocab_size).tolist()
        if len(tokens) > self.model.context_length:
            raise ContextLengthError(
                f"With this message the chat has {len(tokens)} tokens, past the context length of "
                f"{self.model.context_length}. Shorten it, undo earlier turns, or start a new chat."
            )
        Run(
            self.model.sequence(0), checked
        )  # a constraint or drafter that does not suit the model fails before any change
        self._hold(tokens)
        self.sequence._open_constraint = None  # a reply starts its constraint anew, also when it replaces one
        turn = _Turn(Run(self.sequence, checked), prompt, len(messages))
        self.messages[:], self._turns = [*messages, turn.message], [*earlier, turn]
        return turn

    def _hold(self, tokens: list[int]) -> None:
        """Makes the sequence hold `tokens`, keeping the cache for the part that it already has."""
        shared = shared_length(self.sequence.tokens, tokens)
        self.sequence.rewind(to=shared)
        self.sequence.append(tokens[shared:])
