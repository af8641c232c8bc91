"""The shared speech clips, and a count of word errors."""

import re

import numpy as np

from genloop.speech.audio import Audio


def read_clips(data):
    """By name: the path, the samples at 16 kHz, and the words."""
    clips = {}
    for line in (data / "speech/transcripts.tsv").read_text("utf-8").splitlines():
        name, words = line.split("\t")
        with Audio(path := data / "speech" / name) as audio:
            clips[path.stem] = path, audio.read(0, 10**9), words
    return clips


def word_errors(text, truth):
    """Substitutions, insertions and deletions, whatever the case and punctuation."""
    got, want = (re.findall(r"[\w']+", each.lower()) for each in (text, truth))
    row = np.arange(len(got) + 1)
    for count, word in enumerate(want, 1):
        best = np.concatenate([[count], np.minimum(row[1:] + 1, row[:-1] + [word != each for each in got])])
        row = np.minimum.accumulate(best - np.arange(len(best))) + np.arange(len(best))
    return int(row[-1])
