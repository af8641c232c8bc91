"""Random operations on a chat, against a plain list of messages that is rendered afresh for each reply."""

import json
import random
from dataclasses import dataclass, field

import pytest

import genloop
from tests.support.chats import Recorder, letters
from tests.support.helpers import assert_close
from tests.support.templates import said
from tests.support.tiny import EOS, TEMPLATE, write_checkpoint

# It shows only what follows a reply's thinking, here the last "~".
STRIPPING = TEMPLATE.replace("message.content", "message.content.split('~')[-1]")
BUDGET = 160


@dataclass
class Said:
    role: str
    text: str
    chosen: list = field(default_factory=list)  # the sampler's tokens that it still has
    rewindable: int = 0  # how many of its last tokens are known to be those


class Machine:
    def __init__(self, model, plain, seed, *, strips, drops):
        self.model, self.plain, self.strips, self.drops = model, plain, strips, drops
        self.rng = random.Random(seed)
        self.sampler = Recorder()
        budget = {"context_tokens": BUDGET, "overflow": "drop_oldest"} if drops else {}
        self.settings = {"sampler": self.sampler, **budget}
        self.chat = genloop.Chat(model, "S", **self.settings)
        self.said = [Said("system", "S")]
        self.left_behind = []  # forked chats, with the messages and tokens that they must keep

    def step(self):
        actions = [self.send] * 4 + [self.regenerate, self.stream, self.submit, self.fork, self.edit, self.restore]
        if any(each.role == "user" for each in self.said):
            actions += [self.undo]
        if self.said[-1].role == "assistant":
            actions += [self.resume, self.rewind, self.retry]
        action = self.undo if len(self.said) > 24 else self.rng.choice(actions)
        action()
        if self.rng.random() < 0.5:  # reading them brings them up to date, which no operation may rely on
            assert self.chat.messages == self.messages()

    def messages(self):
        return [said(each.role, each.text) for each in self.said]

    def script(self):
        text = "".join(self.rng.choices(["Hel", "lo", " the", "~", " ", "in"], k=self.rng.randint(1, 3)))
        tokens = letters(self.model, text) if self.rng.random() < 0.5 else self.model.encode(text)
        return tokens + [EOS] * (self.rng.random() < 0.6)

    def prefill(self):
        return self.rng.choice(["", "", "He", "So "])

    def begin(self, prefill=""):
        for each in self.said:
            each.rewindable = 0
        self.said.append(Said("assistant", prefill))

    def generate(self, call, tokens=None):
        """`call` must continue the last reply, from the right prompt, logits and sampler's state."""
        tokens = tokens or self.script()
        call(**self.sampler.will_choose(tokens))
        history, logits, state = self.sampler.calls[0]
        assert self.model.decode(history, special=True) in self.renderings()
        assert_close(logits, self.plain.logits(history)[-1])
        assert state == tuple(token for each in self.said for token in each.chosen)
        assert len(self.chat.sequence) <= BUDGET or not self.drops
        last = self.said[-1]
        last.text += self.model.decode(tokens)
        last.chosen += tokens
        last.rewindable += len(tokens)

    def renderings(self):
        """Of the messages with the last left open: all of them or, with a budget, those from any user's message on."""
        system, *middle, last = self.said
        starts = [index for index, each in enumerate(middle) if each.role == "user" and self.drops]
        for start in (0, *starts):
            shown = [(each.role, each.text.split("~")[-1] if self.strips else each.text) for each in middle[start:]]
            turns = "".join(
                f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in [("system", system.text), *shown]
            )
            yield f"{turns}<|im_start|>assistant\n{last.text}"

    def drop(self, count):
        last = self.said[-1]
        if count:
            last.text = last.text.removesuffix(self.model.decode(last.chosen[-count:]))
            del last.chosen[-count:]
            last.rewindable -= count

    def ask(self):
        text = str(self.rng.randrange(3))  # so that turns repeat
        self.said.append(Said("user", text))
        return text

    def send(self):
        text, prefill = self.ask(), self.prefill()
        self.begin(prefill)
        self.generate(lambda **options: self.chat.send(text, prefill=prefill, **options))

    def regenerate(self):
        if self.said[-1].role == "assistant":
            self.said.pop()
            prefill = self.prefill()
            self.begin(prefill)
            self.generate(lambda **options: self.chat.regenerate(prefill=prefill, **options))
        else:
            self.begin()
            self.generate(self.chat.reply)

    def stream(self):
        text = self.ask()
        self.begin()
        tokens = self.script()
        count = self.rng.randint(0, len(tokens))

        def read_and_go_back(max_tokens):
            with self.chat.stream(text, max_tokens=max_tokens) as stream:
                list(stream)
                stream.rewind(count)

        self.generate(read_and_go_back, tokens)
        self.drop(count)

    def submit(self):
        self.chat.messages.append(said("user", self.ask()))
        self.begin()

        def beside_another(**options):
            engine = genloop.Engine(self.model)
            engine.submit("the", max_tokens=3)
            request = engine.submit(self.chat, **options)
            list(engine.run())
            assert request.result

        self.generate(beside_another)

    def resume(self):
        last = self.said[-1]
        if len(last.text) > 40 or (EOS in last.chosen and not last.rewindable):
            return  # whether its end token is still in the sequence depends on the template
        self.drop(last.rewindable and last.chosen[-1] == EOS)
        self.generate(self.chat.resume)

    def rewind(self):
        count = self.rng.randint(0, self.said[-1].rewindable)
        self.chat.rewind(count)
        self.drop(count)

    def retry(self):
        if self.said[-1].rewindable and len(self.chat.sequence) < BUDGET - 20:
            count = self.rng.randint(1, self.said[-1].rewindable)
            self.chat.sequence.rewind(count)
            self.drop(count)
            self.generate(lambda **options: self.chat.sequence.generate(sampler=self.sampler, **options))

    def undo(self):
        self.chat.undo()
        while self.said.pop().role != "user":
            pass

    def edit(self):
        index = self.rng.randrange(len(self.said))
        edited = self.said[index]
        edited.text = edited.text[:8] + "x"
        self.chat.messages[index]["content"] = edited.text
        self.said[-1].rewindable = 0  # until the next reply, the sequence has the old text

    def fork(self):
        twins = [self.chat, self.chat.fork()]
        self.rng.shuffle(twins)
        self.chat, other = twins
        self.left_behind.append((other, self.messages(), other.sequence.tokens))

    def restore(self):
        saved = json.loads(json.dumps(self.chat.messages))
        sequence = self.model.sequence(self.chat.sequence.tokens)
        self.chat = genloop.Chat(self.model, messages=saved, **self.settings)
        self.chat.sequence = sequence
        for each in self.said:  # states are not saved
            each.chosen, each.rewindable = [], 0


@pytest.fixture(scope="module")
def stripping_model(tmp_path_factory):
    """It has the weights of `model`."""
    folder = write_checkpoint(tmp_path_factory.mktemp("stripping"), template=STRIPPING)
    return genloop.load(folder, device="cpu", precision="fp32")


@pytest.mark.parametrize("drops", [False, True], ids=["whole", "drop_oldest"])
@pytest.mark.parametrize("strips", [False, True], ids=["plain", "stripping"])
@pytest.mark.parametrize("seed", range(6))
def test_random_operations(model, stripping_model, plain, seed, strips, drops):
    machine = Machine(stripping_model if strips else model, plain, seed, strips=strips, drops=drops)
    for _ in range(60):
        machine.step()
    assert machine.chat.messages == machine.messages()
    for chat, messages, tokens in machine.left_behind:
        assert (chat.messages, chat.sequence.tokens) == (messages, tokens)
