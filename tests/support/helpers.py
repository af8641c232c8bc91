"""Small things that many tests need."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
FRANCE = [504, 3575, 282, 4649, 314]  # "The capital of France is", for SmolLM2
PARIS = [7042, 30, 7042, 314, 260, 3995]  # its greedy continuation


def assert_close(got, want):
    """The promise for fp32 logits."""
    assert np.shape(got) == np.shape(want)
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-3, equal_nan=False)


def assert_fresh(sequence, plain):
    assert_close(sequence.logits(), plain.logits(sequence.tokens)[-1])


def some_tokens(count, seed=0):
    """Ids of the tiny model, none of them a control token."""
    return np.random.default_rng(seed).integers(3, 260, count).tolist()


def greedy_tokens(plain, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(plain.logits(tokens)[-1].argmax()))
    return tokens[len(prompt) :]


def forced(tokens):
    """A sampler that chooses these tokens in turn."""
    remaining = list(tokens)
    return lambda history, logits: remaining.pop(0)


def forcing(tokens):
    """The options that make a generation exactly these tokens, unless something ends it sooner."""
    return {"sampler": forced(tokens), "max_tokens": len(tokens)}


def copy_of(folder, parent, name="model"):
    return Path(shutil.copytree(folder, parent / name))


def fresh_checkout(folder):
    """The working tree as a clone would have it: without what git ignores."""
    listing = subprocess.check_output(["git", "ls-files", "-zco", "--exclude-standard"], cwd=ROOT, text=True)
    for name in (name for name in listing.split("\0") if (ROOT / name).is_file()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    return folder


def without_compilers(folder):
    """An environment whose PATH is `folder`, with only Python and git in it."""
    folder.mkdir()
    (folder / "git").symlink_to(shutil.which("git"))
    (folder / "python3").symlink_to(Path(sys.executable).resolve())
    kept = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "GENLOOP_ISA")}
    return kept | {"PATH": str(folder), "CC": "absent", "GENLOOP_CACHE": str(folder.with_name("cache"))}


def edit_json(path, change):
    value = json.loads(path.read_text("utf-8"))
    change(value)
    path.write_text(json.dumps(value), "utf-8")


def python(*args, timeout=300, **options):
    """Runs this Python in a new process, which must succeed, and returns its stdout."""
    command = [sys.executable, *map(str, args)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8", timeout=timeout, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def without_wines_noise(output):
    """A process's bytes as text. Under Wine, onnxruntime finds no graphics adapter and says so as it starts."""
    return output.decode().replace("Failed to create DXGI factory.\n", "")


def wanting(model, text, after):
    """A sampler that spells `text` from position `after` while the mask lets it, and else takes what ends soonest."""
    spellings = [model.decode([token], special=True) for token in range(model.vocab_size)]

    def choose(tokens, logits):
        written = model.decode(tokens[after:].tolist(), special=True)
        rest = text[len(written) :] if text.startswith(written) else ""
        allowed = np.flatnonzero(np.isfinite(logits)).tolist()
        fitting = [token for token in allowed if spellings[token] and rest.startswith(spellings[token])]
        endings = [token for token in allowed if token in model.eos_ids or spellings[token] in ('"', "}", "]")]
        return max(fitting, key=lambda token: len(spellings[token])) if fitting else (endings or allowed)[0]

    return choose
