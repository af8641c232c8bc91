"""Runs in the reference environment, as outside.py does."""

import json
import sys

import numpy as np
import torch
import transformers


def warped(path, chains):
    """[chains, rows, vocab]: the logits in that file after each chain of (name, setting)."""
    results = []
    for chain in chains:
        scores = torch.from_numpy(np.load(path))
        for name, setting in chain:
            scores = getattr(transformers, f"{name}LogitsWarper")(setting)(None, scores)
        results.append(scores.numpy())
    return np.stack(results)


if __name__ == "__main__":
    np.save(sys.argv[3], globals()[sys.argv[1]](sys.argv[2], json.load(sys.stdin)))
