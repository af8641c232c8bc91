"""transformers decides what an image's tensors are, and what a model makes of them."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import genloop
from scripts.environments import reference
from scripts.exports import made_once
from tests.support.architectures import write_architecture
from tests.support.helpers import ROOT, assert_close, edit_json
from tests.support.tiny import byte_level_tokenizer
from tests.support.vision import picture, write_pipeline

pytestmark = pytest.mark.reference

SCRIPT = Path(__file__).with_name("outside_vision.py")
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SIZES = [(97, 61), (40, 130), (64, 64), (1000, 1), (3, 7), (200, 99), (33, 65), (127, 128)]
CHECKPOINTS = {
    "idefics3": ("idefics3", {}),
    "llava": ("llava", {}),
    "llava-padded": ("llava", {}),
    "llava-siglip": ("llava", {"vision_config": {"model_type": "siglip_vision_model"}}),
}
IDEFICS_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role | capitalize }}:{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{{ '\\n' }}{% endfor %}Assistant:"
)


def outside(*arguments):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([reference(), SCRIPT, *arguments], capture_output=True, encoding="utf-8", env=environment)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def case(folder, name):
    """The processor's tensors, and the model's results."""
    with np.load(folder / f"{name}.npz") as file:
        inputs = dict(file)
    return inputs, {name: inputs.pop(name) for name in ("logits", "greedy") if name in inputs}


def assert_same_tensors(got, want):
    assert set(got) == set(want) - {"attention_mask"}
    for name, array in got.items():
        np.testing.assert_array_equal(array, want[name], strict=True)


def turn(role, *parts):
    return {"role": role, "content": [part or {"type": "image"} for part in parts]}


def hd_picture():
    """Fills a grid of 2 x 3 of Phi-3-vision's tiles exactly."""
    return np.random.default_rng(0).integers(0, 256, (672, 1008, 3), np.uint8)


def make_tiny(folder):
    for seed, (width, height) in enumerate(SIZES):
        noise = np.random.default_rng(seed).integers(0, 128, (height, width, 3), np.uint8)
        Image.fromarray(picture(seed, width, height) // 2 + noise).save(folder / f"{seed}.png")
    for name, (architecture, settings) in CHECKPOINTS.items():
        write_architecture(folder / name, architecture, **settings)
    padded = {"image_processor_type": "LlavaImageProcessor", "do_pad": True}
    edit_json(folder / "llava-padded/preprocessor_config.json", lambda config: config.update(padded))
    (source := folder / "idefics").mkdir()
    (tokenizer := byte_level_tokenizer()).add_special_tokens(["<image>", "<fake_token_around_image>"])
    tokenizer.save(str(source / "tokenizer.json"))
    names = {"bos_token": "<|im_start|>", "eos_token": "<|pad|>", "pad_token": "<|pad|>"}
    (source / "tokenizer_config.json").write_text(json.dumps(names))
    (source / "chat_template.jinja").write_text(IDEFICS_TEMPLATE)
    mean, std = [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]
    np.save(folder / "hd.npy", ((hd_picture() / 255 - mean) / std).transpose(2, 0, 1).astype(np.float32))
    outside("tiny", folder)


@pytest.fixture(scope="module")
def tiny():
    return made_once("vision-tiny", SCRIPT, make_tiny)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_tiny_checkpoints(tiny, name, record_property):
    model, paths = genloop.load(tiny / name, device="cpu", precision="fp32"), sorted(tiny.glob("*.png"))
    for path in paths:
        assert_same_tensors(model.prepare("?", images=[path]), case(tiny, f"{name}-{path.stem}")[0])
    theirs, want = case(tiny, name)
    messages = [turn("user", None, "One?"), turn("assistant", "Yes."), turn("user", "And ", None, None, "these?")]
    assert_same_tensors(model.prepare(messages, images=paths[:3]), theirs)
    seq = model.sequence(theirs)
    record_property("max_difference", np.abs(seq.logits(last=len(seq)) - want["logits"]).max())
    assert_close(seq.logits(last=len(seq)), want["logits"])


def test_what_a_processor_returns_is_appended_as_it_is(tiny):
    differences = json.loads(outside("appended", tiny).splitlines()[-1])
    assert len(differences) == 8
    assert max(differences.values()) < 1e-3, differences


def test_the_tiles_of_phi(tiny, tmp_path):
    model = genloop.load(write_pipeline(tmp_path, "phi3v"), device="cpu")
    overview, *tiles = model.prepare("?", images=[hd_picture()], max_tiles=7)["pixel_values"][0]
    np.testing.assert_allclose(np.block([tiles[:3], tiles[3:]]), np.load(tiny / "hd.npy"), rtol=0, atol=1e-6)
    np.testing.assert_allclose(overview, np.load(tiny / "overview.npy"), rtol=0, atol=1e-5)


def test_idefics(tiny, record_property):
    model, paths = genloop.load(tiny / "idefics", device="cpu"), sorted(tiny.glob("*.png"))
    first = turn("user", None, "One? " * 70)
    (three, want), (other, want_other) = case(tiny, "idefics-three"), case(tiny, "idefics-other")
    assert_same_tensors(model.prepare([first, turn("user", None, None, "These?")], images=paths[:3]), three)
    for name in ("none", "other", "three"):
        inputs, results = case(tiny, f"idefics-{name}")
        seq = model.sequence(inputs)
        rows = seq.logits(last=len(seq))
        record_property("max_difference", np.abs(rows - results["logits"]).max())
        assert_close(rows, results["logits"])
        assert seq.generate(12).tokens == tuple(results["greedy"])

    ids = three["input_ids"][0]
    images = np.flatnonzero(ids == model.tokenizer.token_to_id("<image>"))
    assert images[1] > 256  # more than one chunk
    for length in (len(ids), images[2] + 1, images[2], images[1] + 1, images[1], images[0] + 9):
        seq.rewind(to=int(length))
        assert_close(seq.logits(), want["logits"][length - 1])
    for count in (1, 1, 7, 1, 3):  # with no mask given, these go on seeing the first image
        seq.append(ids[len(seq) : len(seq) + count])
        assert_close(seq.logits(), want["logits"][len(seq) - 1])
    start = len(seq)
    seq.append(
        {
            "input_ids": other["input_ids"][:, start:],
            "pixel_values": other["pixel_values"][:, 1:],
            "image_attention_mask": other["image_attention_mask"][:, start:, 1:],
        }
    )
    assert_close(seq.logits(last=len(seq) - start), want_other["logits"][start:])
    assert seq.generate(12).tokens == tuple(want_other["greedy"])


@pytest.fixture(scope="module")
def smolvlm(shared_data):
    answers = made_once("vision-smolvlm", SCRIPT, lambda folder: outside("smolvlm", folder, shared_data / "images"))
    return genloop.load(SMOLVLM, device="cpu", precision="fp32"), answers


@pytest.mark.real
@pytest.mark.parametrize("name", ["camera.png", "chelsea.png", "rocket.jpg"])
def test_smolvlm(smolvlm, shared_data, name, record_property):
    (model, answers), path = smolvlm, shared_data / "images" / name
    for form, options in {"whole": {}, "unsplit": {"max_tiles": 1}, "small": {"resolution": 700}}.items():
        inputs = model.prepare("Describe this picture.", images=[path], **options)
        theirs, want = case(answers, f"{path.stem}-{form}")
        assert_same_tensors(inputs, theirs)
        if want:
            seq = model.sequence(inputs)
            record_property("max_difference", np.abs(seq.logits() - want["logits"]).max())
            assert_close(seq.logits(), want["logits"])
            assert seq.generate(24).tokens == tuple(want["greedy"])
