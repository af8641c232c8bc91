"""An acceptance rule of one's own: keep a drafted token if the model finds it nearly as likely as its favourite.

That takes fewer passes than matching, and the text is no longer the model's own.

Usage: python examples/lenient_acceptance.py [MODEL SMALL_MODEL]
"""

import sys

import genloop

SHARE = 0.3  # of the likeliest token's probability


def lenient(draft, probs, rng):
    path = []
    at = -1
    while True:
        p = probs(at)  # [vocab], after the sampler's settings and any constraint
        children = [node for node, parent in enumerate(draft.parents) if parent == at]
        good = [node for node in children if p[draft.tokens[node]] >= SHARE * p.max()]
        if not good:
            return path, rng.choice(len(p), p=p)
        at = max(good, key=lambda node: p[draft.tokens[node]])
        path.append(at)


names = sys.argv[1:] or ["HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"]
model, small = map(genloop.load, names)
prompt = model.prepare("Describe the sea in three sentences.")
results = {}
for name, accept in {"match": "match", "rejection": "rejection", "lenient": lenient}.items():
    sampler = genloop.Sampler(temperature=0.8, top_k=20, seed=0)
    drafting = {"drafter": genloop.DraftModel(small), "draft_tokens": 4, "accept": accept}
    results[name] = result = model.sequence(prompt).generate(max_tokens=60, sampler=sampler, **drafting)
    print(f"{name}: {len(result.tokens) / result.stats.passes:.2f} tokens a pass: {result.text!r}")
