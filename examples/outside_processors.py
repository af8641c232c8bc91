"""Logits processors from transformers and Outlines, through one small adapter. Needs torch, transformers and outlines.

Usage: python examples/outside_processors.py [HUB_ID]
"""

import sys

import outlines
import torch
import transformers
from outlines.backends import get_regex_logits_processor

import genloop


def adapted(processor):
    """Theirs take a batch of torch tensors; ours take one row of NumPy."""

    def process(tokens, logits):
        input_ids = torch.tensor(tokens)[None]  # [1, length]
        scores = torch.from_numpy(logits)[None]  # [1, vocab]
        return processor(input_ids, scores)[0].numpy()

    return process


name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
model = genloop.load(name)


def answer(question, processor):
    sampler = genloop.Sampler(temperature=0, processors=[adapted(processor)])
    return model.sequence(model.prepare(question)).generate(max_tokens=24, sampler=sampler).text


no_paris = transformers.NoBadWordsLogitsProcessor([model.encode(" Paris"), model.encode("Paris")])
print(repr(answer("What is the capital of France?", no_paris)))

# Outlines wants a model only to learn its tokenizer and tensor library, so one without weights will do.
with torch.device("meta"):
    shell = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(name))
wrapped = outlines.from_transformers(shell, transformers.AutoTokenizer.from_pretrained(name))
four_digits = get_regex_logits_processor(None, wrapped, "[0-9]{4}")
print(repr(answer("In which year did the Second World War end?", four_digits)))
