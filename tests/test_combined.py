"""What the README calls free to combine, all at once, against plain decoding with the adapter merged in."""

import functools
import itertools
import json
from types import SimpleNamespace

import numpy as np
import pytest

import genloop
from tests.support.architectures import write_architecture
from tests.support.drafters import forks_around
from tests.support.helpers import assert_close
from tests.support.kinds import write_adapter
from tests.support.matrix import own_sampler
from tests.support.vision import picture

WAYS = ["sequence", "chat", "engine", "chat in an engine", "batch"]
SCHEMA = {"type": "array", "items": {"enum": ["the", "other", "one", 1, 22]}, "minItems": 5, "maxItems": 5}


class Alternating(genloop.StatefulSampler):
    """Draws no random numbers, so a rewound run repeats only if its state has followed."""

    def start(self, tokens):
        return 0

    def choose(self, tokens, logits, count):
        allowed = np.flatnonzero(logits > -np.inf)
        return allowed[np.argsort(-logits[allowed])][count % min(3, len(allowed))], count + 1


def seeded():
    return genloop.Sampler(temperature=1.5, seed=3, processors=[genloop.RepetitionPenalty(1.2), genloop.Dry()])


def grammar():
    return genloop.Grammar('start: WORD " and " WORD " or " WORD "."\nWORD: /[theor]{6}/')


# Each makes a sampler, a constraint and stops.
STRATEGIES = {
    "seeded, regex": lambda: (seeded(), genloop.Regex("[theor ]{40}"), ["oo", lambda tokens: len(tokens) == 60]),
    "Mirostat, schema": lambda: (genloop.Mirostat(seed=1), genloop.JsonSchema(SCHEMA), "]!"),
    "function, grammar": lambda: (own_sampler, grammar(), "."),
    "stateful, schema": lambda: (Alternating(), genloop.JsonSchema(SCHEMA), "]!"),
}


class World:
    def __init__(self, root):
        source = write_architecture(root / "source", "llava")
        modules = [f"language_model.model.layers.{layer}.mlp.up_proj" for layer in range(2)]
        self.adapter = write_adapter(root / "adapter", source, modules)
        self.model = genloop.load(source, device="cpu", precision="fp32", threads=1)
        self.merged = genloop.load(self.adapter / "merged", device="cpu", precision="fp32", threads=1)
        self.inputs = self.model.prepare("What?", images=[picture()])
        self.wanted = functools.cache(self._wanted)

    def _wanted(self, strategy):
        """Plain decoding's result, and its sequence."""
        reference = self.merged.sequence(self.inputs)
        result = reference.generate(**options(strategy))
        assert result.finish_reason in ("stop", "eos") and len(result.tokens) > 8
        return result, reference

    def sequence(self):
        return self.model.sequence(self.inputs, adapter=self.adapter).fork()

    def chat(self):
        asked = {"role": "user", "content": [{"type": "image", "image": picture()}, {"type": "text", "text": "What?"}]}
        return genloop.Chat(self.model, messages=[asked], adapter=self.adapter)

    def generate(self, way, target, **settings):
        """Continues a sequence, or has a chat reply. In a batch, a prompt without an image or an adapter is beside."""
        if way in ("sequence", "chat"):
            return target.generate(**settings) if way == "sequence" else target.reply(**settings)
        if way == "batch":
            samplers = [genloop.Sampler(0), settings.pop("sampler")]
            return self.model.generate(["the other", target], sampler=samplers, **settings)[1]
        engine = genloop.Engine(self.model)
        engine.submit("the other", max_tokens=9)
        request = engine.submit(target, **settings)
        engine.run()
        return request.result

    def run(self, way, **settings):
        """The result, and the sequence that has it."""
        target = self.chat() if "chat" in way else self.sequence()
        result = self.generate(way, target, **settings)
        if "chat" not in way:
            return result, target
        assert target.messages[-1]["content"] == result.text
        return result, target.sequence


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    return World(tmp_path_factory.mktemp("combined"))


def options(strategy):
    sampler, constraint, stop = STRATEGIES[strategy]()
    return {"sampler": sampler, "constraint": constraint, "stop": stop, "top_logprobs": 2}


def drafters(world, text):
    """Each kind, knowing or guessing the text. The last asks for hidden states."""
    trees = forks_around(text)
    watching = SimpleNamespace(propose=trees, observe=lambda verdict: None, layers=[1])
    return [genloop.SuffixDrafter([text]), genloop.DraftModel(world.model), genloop.PromptLookup(), trees, watching]


def test_the_adapter_and_the_image_matter(world):
    others = [world.model.sequence(world.inputs), world.merged.sequence(world.merged.prepare("What?", [picture(7)]))]
    for other in others:
        assert np.abs(other.logits() - world.sequence().logits()).max() > 0.05


@pytest.mark.parametrize("way", WAYS)
def test_everything_at_once(world, way, tmp_path):
    """The drafters take turns, so that each meets each strategy in some way."""
    accepted = 0
    for turn, strategy in enumerate(STRATEGIES, WAYS.index(way)):
        wanted, reference = world.wanted(strategy)
        drafter = drafters(world, list(reference.tokens))[turn % len(WAYS)]
        result, sequence = world.run(way, drafter=drafter, draft_tokens=6, **options(strategy))
        assert (result.tokens, result.text, result.parsed) == (wanted.tokens, wanted.text, wanted.parsed), strategy
        assert_close(result.logprobs, wanted.logprobs)
        assert [list(top) for top in result.top_logprobs] == [list(top) for top in wanted.top_logprobs]
        accepted += result.stats.accepted
        sequence.save(tmp_path / "saved")
        restored = world.model.restore(tmp_path / "saved")
        restored.rewind(2)
        assert_close(restored.logits(), reference.logits_at(-3))
    assert accepted


@pytest.mark.parametrize("way", ["stream", "chat", "engine", "batch"])
@pytest.mark.parametrize("strategy", ["function, grammar", "stateful, schema"])
def test_a_rewound_fork_goes_on_as_a_straight_run(world, strategy, way):
    wanted, reference = world.wanted(strategy)
    settings = options(strategy) | {"drafter": forks_around(list(reference.tokens)), "draft_tokens": 6}
    if way == "chat":
        chat = world.chat()
        chat.reply(**settings)
        chat.send("And this?", images=[picture(7)], **settings)
        chat.undo()
        chat.rewind(5)
        chat = chat.fork()
        result, sequence = chat.resume(**settings), chat.sequence
        assert chat.messages[-1]["content"] == wanted.text
    else:
        sequence = world.sequence()
        if way == "stream":
            with sequence.stream(**settings) as stream:
                stream.finish()
                stream.rewind(7)
                next(stream), next(stream)
        else:
            world.generate(way, sequence, **settings)
            sequence.rewind(5)
        sequence = sequence.fork()
        result = world.generate("sequence" if way == "stream" else way, sequence, **settings)
    assert (result.tokens, result.parsed, sequence.tokens) == (wanted.tokens[-5:], wanted.parsed, reference.tokens)
    assert_close(sequence.logits(), reference.logits())


def likely_enough(draft, probs, rng):
    nodes = list(itertools.takewhile(lambda node: probs(node - 1)[draft[node]] > 0.1, range(len(draft))))
    last = probs(len(nodes) - 1)
    return nodes, rng.choice(len(last), p=last)


@pytest.mark.parametrize("accept", ["rejection", likely_enough])
def test_an_acceptance_rule_gives_the_same_tokens_in_every_way(world, accept):
    def settings():
        drafting = {"drafter": genloop.DraftModel(world.model), "accept": accept}
        fitting = genloop.LogitBias({world.model.encode(letter)[-1]: 40 for letter in "bcd"})  # the drafter's too
        sampler = genloop.Sampler(3.0, seed=3, processors=[fitting])
        return {"sampler": sampler, "constraint": genloop.Regex("[bcd]{12}, [bc]{12}"), **drafting}

    wanted = world.merged.sequence(world.inputs).generate(**settings())
    assert 0 < wanted.stats.accepted < wanted.stats.drafted and len(wanted.parsed) == 26
    for way in WAYS:
        assert world.run(way, **settings())[0].tokens == wanted.tokens, way


def test_a_saved_chat_that_drops_turns_goes_on_with_its_images_and_adapter(world, tmp_path):
    budget = {"context_tokens": 3 * world.inputs["input_ids"].size + 40, "overflow": "drop_oldest"}
    chat = genloop.Chat(world.model, adapter=world.adapter, **budget)
    settings = {"constraint": genloop.Regex("[bcd]{4}"), "drafter": genloop.SuffixDrafter(), "max_tokens": 5}
    for turn in range(6):
        chat.send("What?", images=[picture(turn)], **settings)
        chat.sequence.save(tmp_path / "saved")
        chat = genloop.Chat(
            world.model, messages=json.loads(json.dumps(chat.messages)), adapter=world.adapter, **budget
        )
        chat.sequence = world.model.restore(tmp_path / "saved")
        chat.rewind(1)
        shown = chat.messages[-2 * chat.sequence.text.count("What?") :]
        reference = world.merged.sequence(world.merged.prepare(shown, continue_final_message=True))
        assert_close(chat.sequence.logits(), reference.logits())
    assert len(shown) < len(chat.messages) == 12


def test_beams_with_a_processor_a_stop_and_a_constraint_rank_all_that_is_allowed(world):
    b, c, d = (world.model.encode(letter)[-1] for letter in "bcd")
    reference = world.merged.sequence(world.inputs)
    endings = [(*start, d) for length in range(3) for start in itertools.product((b, c), repeat=length)]
    scores = {
        tokens: (reference.score(tokens).sum() + 2 * tokens.count(c)) / len(tokens)
        for tokens in [*endings, *itertools.product((b, c), repeat=3)]
    }
    settings = {"processors": [genloop.LogitBias({c: 2})], "stop": "d", "constraint": genloop.Regex("[bcd]{9}")}
    beams = genloop.beam_search(world.sequence(), 16, 3, **settings)
    assert [beam.tokens for beam in beams] == sorted(scores, key=scores.get, reverse=True)
    assert_close([beam.score for beam in beams], sorted(scores.values(), reverse=True))
    assert {beam.tokens for beam in beams if beam.finish_reason == "stop"} == set(endings)
