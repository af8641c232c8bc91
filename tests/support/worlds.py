"""Every kind of model, each with what the state machine needs to check it on any device."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import genloop
from tests.support import kinds
from tests.support.architectures import write_architecture
from tests.support.machine import Way, run_machine
from tests.support.plain import PlainModel
from tests.support.unbound import random_inputs, unbound_logits
from tests.support.vision import PlainVision, picture, write_pipeline

ROWS = np.random.default_rng(0).normal(0, 0.3, (1, 700, kinds.HIDDEN)).astype(np.float32)
GAIN = np.array([1.5], np.float32)


@dataclass
class World:
    path: Path
    ways: list
    pictures: object = None

    def check(self, load, **options):
        run_machine(lambda: load(self.path), self.ways, 1e-3, pictures=self.pictures, **options)


def _edited(edits, threshold, checkpoint, folder, root):
    path = kinds.edited(folder, root, *edits)
    return World(path, [Way(PlainModel(path, threshold).logits)])


def _hidden_long_rope(*places):
    """Only the config tells of its threshold."""
    world = _edited([functools.partial(kinds.long_rope, threshold=280, recognisable=False)], 280, *places)
    rope = {"original_max_position_embeddings": 280, "rope_scaling": {"type": "longrope", "long_factor": [2]}}
    (world.path / "config.json").write_text(json.dumps(rope))
    return world


def _architecture(name, threshold, checkpoint, folder, root):
    path = genloop.convert(write_architecture(root / "source", name), root / "model", precision="fp32")
    return World(path, [Way(PlainModel(path, threshold).logits)])


def _adapted(checkpoint, folder, root):
    """The first two adapters share a graph."""
    ways = [Way(PlainModel(folder).logits)]
    for seed, modules in enumerate([["q_proj", "v_proj"], ["q_proj", "v_proj"], ["_proj"]]):
        adapter = kinds.write_adapter(root / str(seed), checkpoint, modules, seed)
        merged = genloop.convert(adapter / "merged", adapter / "converted", precision="fp32")
        ways.append(Way(PlainModel(merged).logits, {"adapter": adapter}))
    return World(folder, ways)


def by_history(tokens):
    return ROWS[:, None, (len(tokens) + int(tokens[-1])) % 700]


def _steered(checkpoint, folder, root):
    plain = PlainModel(path := kinds.edited(folder, root, kinds.steered))

    def way(steering, rows, gain, **options):
        options["inputs"] = {"steering": steering, "gain": gain}
        return Way(lambda tokens: plain.logits(tokens, steering=rows(tokens), gain=gain), options)

    ways = [
        way(ROWS[:, :9], lambda tokens: ROWS[:, np.minimum(np.arange(len(tokens)), 8)], GAIN),
        way(ROWS, lambda tokens: ROWS[:, : len(tokens)], -GAIN, outputs=["steered"]),
        way(by_history, lambda tokens: np.hstack([by_history(tokens[: n + 1]) for n in range(len(tokens))]), GAIN),
    ]
    return World(path, ways)


class _Pictured(int):
    """A token that stands for features."""

    features: np.ndarray


def _seeing(family, checkpoint, folder, root):
    plain = PlainVision(write_pipeline(root, family))

    def pictures(model, seed):
        inputs = model.prepare("What is this?", images=[picture(seed), picture(seed + 1, 20, 50)][: 1 + seed % 2])
        tokens = inputs["input_ids"][0].tolist()
        for position, features in plain.placed(inputs).items():
            tokens[position] = _Pictured(tokens[position])
            tokens[position].features = features
        return inputs, tokens

    def fresh(tokens):
        return plain.logits(tokens, {n: each.features for n, each in enumerate(tokens) if isinstance(each, _Pictured)})

    return World(root, [Way(fresh)], pictures)


def _encoder_decoder(checkpoint, folder, root):
    source = write_architecture(root / "source", "whisper", max_target_positions=400)
    path = genloop.convert(source, root / "model", precision="fp32")
    features = random_inputs(path)["input_features"]
    sources = [{"input_features": features}, {"input_features": -features}]
    return World(path, [Way(functools.partial(unbound_logits, path, **each), {"source": each}) for each in sources])


WORLDS = {
    "concat": functools.partial(_edited, [kinds.concatenating], 0),
    "hybrid": functools.partial(_edited, [kinds.hybrid], 0),
    "concat hybrid": functools.partial(_edited, [kinds.concatenating, kinds.hybrid], 0),
    "uneven layers": functools.partial(_edited, [kinds.uneven], 0),
    "shared layers": functools.partial(_edited, [kinds.borrowing], 0),
    "one stock layer": functools.partial(_edited, [kinds.uneven, kinds.soft_capped], 0),
    "long rope": functools.partial(_architecture, "phi3", 16),
    "late long rope": functools.partial(_edited, [functools.partial(kinds.long_rope, threshold=280)], 280),
    "hidden long rope": _hidden_long_rope,
    "window": functools.partial(_architecture, "mistral", 0),
    "layers without rope": functools.partial(_architecture, "smollm3", 0),
    "adapters": _adapted,
    "further inputs": _steered,
    "images": functools.partial(_seeing, "idefics3"),
    "cross-attention to images": functools.partial(_seeing, "idefics"),
    "encoder-decoder": _encoder_decoder,
}
