"""What the tests of `Chat` share."""

import genloop
from genloop.model import parts_of
from tests.support.helpers import assert_fresh, forcing
from tests.support.tiny import EOS


def say(model, text):
    return forcing([*model.encode(text, special=False), EOS])


def contents(chat):
    return [message["content"] for message in chat.messages]


def next_turn(chat, plain):
    """Starts another turn, and checks the prompt that the model gets. Returns how many tokens were computed for it."""
    model = chat.model
    before = parts_of(model).context.computed_tokens
    chat.stream("Next")
    want = model.prepare(chat.messages[:-1])["input_ids"][0]
    assert model.decode(chat.sequence.tokens, special=True) == model.decode(want, special=True)
    assert chat.sequence.tokens.count(EOS) == len(chat.messages) - 1
    assert_fresh(chat.sequence, plain)
    return parts_of(model).context.computed_tokens - before


def letters(model, text):
    """A token for each character: other tokens than encoding the text gives."""
    return [token for letter in text for token in model.encode(letter)]


def spelt(chat):
    return chat.model.decode(chat.sequence.tokens, special=True)


class Recorder(genloop.StatefulSampler):
    """Chooses the tokens in `script`. Its state is all that it has chosen, and `calls` has what it was given."""

    def __init__(self):
        self.script = []
        self.calls = []

    def start(self, tokens):
        return ()

    def choose(self, tokens, logits, state):
        self.calls.append((tokens.tolist(), logits.copy(), state))
        token = self.script.pop(0)
        return token, (*state, token)

    def will_choose(self, tokens):
        """The option that makes a generation exactly these tokens."""
        self.script = list(tokens)
        self.calls = []
        return {"max_tokens": len(tokens)}
