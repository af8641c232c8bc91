"""What the README's first command computes. As a program, it writes that to a file, for another system to compare."""

import shlex
import sys

import numpy as np

import genloop
from tests.support.helpers import ROOT


def arguments():
    """The words that the README passes to genloop."""
    lines = (ROOT / "README.md").read_text("utf-8").splitlines()
    return shlex.split(next(line for line in lines if " scripts/run.py " in line), comments=True)[2:]


def answer():
    """Its text, and the logits after the prompt and after each token."""
    _, name, prompt = arguments()
    model = genloop.load(name, device="cpu", kernels="native")
    sequence = model.sequence(model.prepare(prompt))
    stream = sequence.stream()
    logits = []
    while stream.result is None:
        logits.append(sequence.logits())
        next(stream)
    return {"text": stream.result.text, "logits": np.stack(logits)}


if __name__ == "__main__":
    np.savez(sys.argv[1], **answer())
