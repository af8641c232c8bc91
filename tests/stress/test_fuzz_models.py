"""Damaged configs, adapters and saved sequences give a right result or a GenloopError."""

import json
import os

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import genloop
from genloop.core.saving import _checksum
from tests.stress import mutations
from tests.stress.fuzzing import fuzz
from tests.support import kinds, parakeet, traced
from tests.support.architectures import PIPELINES, TEXT, write_architecture
from tests.support.helpers import assert_close, copy_of, some_tokens
from tests.support.vision import picture, write_pipeline

SOUND = parakeet.melody([1, 2, 3])
OPTIONS = {"device": "cpu", "threads": 1}


def mutate_file(path, rng, notes):
    notes.append(path.name)
    if path.suffix == ".json" and rng.random() < 0.92:
        path.write_text(json.dumps(mutations.of_json(json.loads(path.read_bytes()), rng, notes)))
    elif path.suffix == ".safetensors" and rng.random() < 0.6:
        save_file(mutations.of_tensors(load_file(path), rng, notes), path)
    else:
        path.write_bytes(mutations.of_bytes(path.read_bytes(), rng, notes))


def checked_logits(sequence):
    """The next step's logits, which must be the same when they are computed with all the others."""
    sequence.logits()
    sequence.append(5)
    logits = sequence.logits()
    assert np.isfinite(logits).all()
    np.testing.assert_allclose(
        sequence.logits(last=len(sequence))[-1], logits, rtol=1e-2, atol=1e-3 * abs(logits).max()
    )
    return logits


def use(model):
    """Does the model's job. For text, returns logits."""
    if hasattr(model, "loop"):
        model.transcribe(SOUND, 16000).format("srt")
    elif "encoder" in model.stages:
        model.transcribe(SOUND, 16000, timestamps=True, max_tokens=4, fallback=()).format("srt")
    elif "vision" in model.stages:
        checked_logits(model.sequence(model.prepare("Hi", images=[picture()])))
    else:
        model.sequence(model.prepare("Hi") if model.has_chat_template else "Hi").generate(2)
        return checked_logits(model.sequence(some_tokens(20)))
    return None


def configs(source, is_export):
    """An export's graph decides its logits, so no config may change them."""
    options = OPTIONS | ({} if is_export else {"precision": "fp32"})
    want = use(genloop.load(source, **options))
    names = sorted(path.name for path in source.iterdir() if path.suffix in (".json", ".txt", ".safetensors"))
    weights = [6 if name in ("config.json", "genai_config.json") else 3 if "processor" in name else 1 for name in names]

    def case(rng, folder, notes):
        os.environ["GENLOOP_CACHE"] = str(folder / "cache")
        copy = copy_of(source, folder)
        mutate_file(copy / rng.choices(names, weights)[0], rng, notes)
        got = use(genloop.load(copy, **options))
        if is_export and want is not None:
            assert_close(got, want)

    return case


def _converted(name):
    return lambda root: genloop.convert(write_architecture(root / "source", name), root / "model", precision="fp32")


def _parakeet(layout):
    return lambda root: parakeet.write_parakeet(root, layout, parakeet.tuned_weights("tdt"))


EXPORTS = {
    "genai": _converted("llama"),
    "genai whisper": _converted("whisper"),
    "genai llava": _converted("llava"),
    "optimum": lambda root: traced.write_export(root, {"model.onnx": traced.Traced().model()}),
    "transformers.js images": lambda root: write_pipeline(root, "idefics3", "transformers.js"),
    "mobius images": lambda root: write_pipeline(root, "llava", "mobius"),
    "phi3v": lambda root: write_pipeline(root, "phi3v"),
    **{f"{layout} parakeet": _parakeet(layout) for layout in ("genai", "onnx-asr", "sherpa-onnx")},
}


@pytest.mark.parametrize("kind", EXPORTS)
def test_exports(kind, tmp_path):
    fuzz(300 if kind == "genai" else 100, tmp_path, configs, EXPORTS[kind](tmp_path / "export"), True)


@pytest.mark.parametrize("name", [*TEXT, *PIPELINES])
def test_checkpoints(name, tmp_path):
    fuzz(100, tmp_path, configs, write_architecture(tmp_path / "checkpoint", name), False)


def adapters(path, adapter):
    model = genloop.load(path, **OPTIONS)
    want = checked_logits(model.sequence([7, 8], adapter=adapter))

    def case(rng, folder, notes):
        copy = copy_of(adapter, folder)
        mutate_file(rng.choice(sorted(copy.iterdir())), rng, notes)
        got = checked_logits(model.sequence([7, 8], adapter=copy))
        if notes[0].endswith(".json") and notes[1].startswith(("/r ", "/target_modules", "/peft_type")):
            assert_close(got, want)

    return case


def test_adapters(folder, checkpoint, tmp_path):
    settings = {"alpha_pattern": {"q_proj": 3}, "use_rslora": False, "target_modules": ["q_proj", "up_proj"]}
    adapter = kinds.write_adapter(tmp_path / "adapter", checkpoint, settings["target_modules"], merge=False, **settings)
    fuzz(500, tmp_path, adapters, folder, adapter)


def saved_sequences(path, saved):
    """With a new checksum, other tokens or features make another valid file. No other change may alter the logits."""
    model, other = (genloop.load(path, **OPTIONS) for _ in range(2))
    want = checked_logits(model.restore(saved))
    with safe_open(saved, "numpy") as file:
        header = file.metadata()

    def case(rng, folder, notes):
        tensors, metadata, chance = load_file(saved), header, rng.random()
        if chance < 0.1:
            metadata = {key: ascii(value).strip("'") for key, value in mutations.of_json(header, rng, notes).items()}
        elif chance < 0.35 and "given" in tensors:
            facts = mutations.of_json(json.loads(tensors["given"].tobytes()), rng, notes)
            tensors["given"] = np.frombuffer(json.dumps(facts).encode(), np.uint8)
        elif chance < 0.85:
            tensors = mutations.of_tensors(tensors, rng, notes)
        is_same = chance < 0.1 or not notes or (notes[0].startswith("cache") and not notes[0].endswith("filled"))
        save_file(tensors, folder / "file", metadata | {"checksum": _checksum(tensors)})
        if not notes:
            (folder / "file").write_bytes(mutations.of_bytes(saved.read_bytes(), rng, notes))
        # A forged cache or forged features are trusted, and would be reused for the cases that follow.
        sequence = (model if is_same else other).restore(folder / "file")
        sequence.append(5)
        got = sequence.logits()
        assert np.isfinite(got).all()
        if is_same:
            assert_close(got, want)

    return case


@pytest.mark.parametrize(
    "kind", ["plain", "hybrid", "adapters", "further inputs", "images", "cross-attention to images", "encoder-decoder"]
)
def test_saved_sequences(kind, world, folder, tmp_path):
    made = None if kind == "plain" else world(kind)
    model = genloop.load(path := made.path if made else folder, **OPTIONS)
    sequence = model.sequence(some_tokens(40), **made.ways[:2][-1].options if made else {})
    if made and made.pictures:
        sequence.append(made.pictures(model, 1)[0])
    sequence.save(tmp_path / "saved")
    fuzz(400, tmp_path, saved_sequences, path, tmp_path / "saved")
