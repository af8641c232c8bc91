"""Runs in the reference environment: `outside_templates.py TASK FOLDER RESULT.npy`, with JSON on stdin."""

import json
import sys

import numpy as np
from transformers import PreTrainedTokenizerFast


def applied(tokenizer, messages, options):
    """The text and its ids, or None where the template fails."""
    options = dict(options)
    variables = options.pop("chat_template_kwargs", {})
    options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False, **options, **variables)
    except Exception:
        return None
    return text, tokenizer.encode(text, add_special_tokens=False)


def rendered(folder, jobs):
    """`jobs` maps each subfolder to pairs of messages and options."""
    results = {}
    for name, cases in jobs.items():
        tokenizer = PreTrainedTokenizerFast.from_pretrained(f"{folder}/{name}")
        results[name] = [applied(tokenizer, messages, options) for messages, options in cases]
    return json.dumps(results)


if __name__ == "__main__":
    np.save(sys.argv[3], globals()[sys.argv[1]](sys.argv[2], json.load(sys.stdin)))
