"""How much a build differs from a reference on real text: the first four windows of 512 tokens."""

import numpy as np

from tests.support.plain import log_softmax

CHARACTERS, WINDOWS, LENGTH = 40_000, 4, 512


def _windows(model, text_path):
    ids = model.encode(text_path.read_text("utf-8")[:CHARACTERS])
    return np.reshape(ids[: WINDOWS * LENGTH], (WINDOWS, LENGTH))


def _logprobs(model, window):
    with model.sequence(window) as seq:
        return log_softmax(seq.logits(last=LENGTH))


def mean_kl(reference_model, model, text_path):
    """KL(reference ‖ model) in nats, averaged over all positions."""
    means = []
    for window in _windows(reference_model, text_path):
        want, got = _logprobs(reference_model, window), _logprobs(model, window)
        means.append((np.exp(want) * (want - got)).sum(-1).mean())
    return float(np.mean(means))


def perplexity(model, text_path):
    scores = [model.sequence(window[:1]).score(window[1:]) for window in _windows(model, text_path)]
    return float(np.exp(-np.mean(scores, dtype=np.float64)))
