"""Runs in the reference environment: `outside.py TASK FOLDER RESULT.npy`, with the task's argument as JSON on stdin."""

import json
import sys

import numpy as np


def transformers_logits(folder, tokens):
    """`tokens` maps each subfolder to its ids. The results are flattened and joined."""
    import torch
    from transformers import AutoModelForCausalLM

    results = []
    for name, ids in tokens.items():
        model = AutoModelForCausalLM.from_pretrained(f"{folder}/{name}", dtype=torch.float32)
        with torch.no_grad():
            results.append(model(torch.tensor([ids])).logits.numpy().ravel())
    return np.concatenate(results)


def template_ids(folder, conversations):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    encoded = [
        tokenizer.apply_chat_template(each, add_generation_prompt=True, return_dict=True) for each in conversations
    ]
    return [token for each in encoded for token in each["input_ids"]]


def transformers_beams(folder, job):
    """For each search and beam: the score, then the new tokens, padded with -1."""
    import torch
    from transformers import AutoModelForCausalLM

    model, prompt, rows = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), job["prompt"], []
    for options in job["searches"]:
        fixed = {"max_new_tokens": job["count"], "num_return_sequences": options["num_beams"], "do_sample": False}
        found = model.generate(
            torch.tensor([prompt]), return_dict_in_generate=True, output_scores=True, **fixed, **options
        )
        for tokens, score, beams in zip(found.sequences, found.sequences_scores, found.beam_indices, strict=True):
            new = tokens[len(prompt) :][: int((beams >= 0).sum())].tolist()
            rows.append([float(score), *new, *[-1] * (job["count"] - len(new))])
    return np.array(rows)


def genai_greedy(folder, job):
    """The new tokens, with text as the prompt so that genai's tokenizer is tried too."""
    import onnxruntime_genai as og

    model = og.Model(folder)
    prompt = og.Tokenizer(model).encode(job["prompt"])
    params = og.GeneratorParams(model)
    params.set_search_options(max_length=len(prompt) + job["count"], do_sample=False)
    generator = og.Generator(model, params)
    generator.append_tokens(prompt)
    while not generator.is_done():
        generator.generate_next_token()
    return generator.get_sequence(0)[len(prompt) :].copy()


if __name__ == "__main__":
    np.save(sys.argv[3], globals()[sys.argv[1]](sys.argv[2], json.load(sys.stdin)))
