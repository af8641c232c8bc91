"""Every architecture's fp32 graphs compute what transformers does."""

import hashlib
import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer

import genloop
from genloop.loading.hub import Repository
from scripts.environments import reference
from scripts.exports import made_once
from tests.support.architectures import write_architecture
from tests.support.conversion_cases import SPEECH_CASES, TEXT_CASES, VISION_CASES
from tests.support.helpers import assert_close
from tests.support.unbound import random_inputs, unbound_logits

pytestmark = pytest.mark.reference

SCRIPT = Path(__file__).with_name("outside_conversions.py")
CASES = TEXT_CASES | VISION_CASES | SPEECH_CASES
REAL = ["distilbert/distilgpt2", "HuggingFaceTB/SmolVLM-256M-Instruct", "openai/whisper-tiny"]


def ask_transformers(jobs, scratch):
    """`jobs` maps names to a checkpoint and its inputs. Returns the folder of their logits, kept for the same jobs."""
    digest, listed = hashlib.sha256(), []
    for name, (source, inputs) in jobs.items():
        np.savez(scratch / f"{name}.npz", **inputs)
        listed.append([str(source), str(scratch / f"{name}.npz"), name])
        for part in (name.encode(), (source / "config.json").read_bytes(), *inputs.values()):
            digest.update(part)
        with min(source.glob("model*.safetensors")).open("rb") as file:
            digest.update(file.read(1 << 24))
    (scratch / "jobs.json").write_text(json.dumps(listed))

    def make(folder):
        done = subprocess.run([reference(), SCRIPT, scratch / "jobs.json", folder], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]

    return made_once(f"conversions-{digest.hexdigest()[:12]}", SCRIPT, make)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    root = tmp_path_factory.mktemp("architectures")
    sources = {case: write_architecture(root / case, name, **settings) for case, (name, settings) in CASES.items()}
    jobs = {case: (source, random_inputs(source)) for case, source in sources.items()}
    jobs |= {f"{case}, {n}": (sources[case], random_inputs(sources[case], n)) for case in TEXT_CASES for n in (16, 17)}
    return jobs, ask_transformers(jobs, root)


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    jobs = {}
    for hub_id in REAL:
        source = Repository(hub_id).download_checkpoint()
        inputs = random_inputs(source, 5, tiles=1)
        text = Tokenizer.from_file(str(source / "tokenizer.json")).encode(" The café had 12 tables, and one door." * 4)
        inputs["input_ids"] = np.concatenate([inputs["input_ids"], text.ids])
        jobs[hub_id.partition("/")[2]] = source, inputs
    return jobs, ask_transformers(jobs, tmp_path_factory.mktemp("real"))


def compare(prepared, names, output, record_property):
    jobs, answers = prepared
    folder = genloop.convert(jobs[names[0]][0], output, precision="fp32")
    for name in names:
        got, want = unbound_logits(folder, **jobs[name][1]), np.load(answers / f"{name}.npy")
        record_property("max_difference", np.abs(got - want).max())
        assert_close(got, want)
    return folder


@pytest.mark.parametrize("case", TEXT_CASES)
def test_text(tiny, case, tmp_path, record_property):
    """16 and 17 tokens lie on either side of long rope's threshold."""
    folder = compare(tiny, [case, f"{case}, 16", f"{case}, 17"], tmp_path, record_property)
    tokens, want = tiny[0][case][1]["input_ids"], np.load(tiny[1] / f"{case}.npy")
    seq = genloop.load(folder, device="cpu").sequence(tokens[:30])
    # Each row is that of the sequence which ends there, so the first 16 are below the threshold.
    assert_close(seq.logits(last=30), np.concatenate([np.load(tiny[1] / f"{case}, 16.npy"), want[16:30]]))
    for position in range(30, len(tokens)):
        seq.append(tokens[position : position + 1])
        assert_close(seq.logits(), want[position])


@pytest.mark.parametrize("case", VISION_CASES | SPEECH_CASES)
def test_pipelines(tiny, case, tmp_path, record_property):
    model = genloop.load(compare(tiny, [case], tmp_path, record_property), device="cpu")
    inputs = dict(tiny[0][case][1])
    ids = inputs.pop("input_ids")
    seq = (
        model.sequence(ids, source=inputs)
        if case in SPEECH_CASES
        else model.sequence({"input_ids": ids[None], **inputs})
    )
    assert_close(seq.logits(last=20), np.load(tiny[1] / f"{case}.npy")[-20:])


@pytest.mark.real
@pytest.mark.parametrize("hub_id", REAL)
def test_real_weights(real, hub_id, tmp_path, record_property):
    compare(real, [hub_id.partition("/")[2]], tmp_path, record_property)
