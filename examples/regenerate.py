"""Go back to the token that the model was least sure of, and try other endings. What precedes it stays cached.

Usage: python examples/regenerate.py [MODEL]
"""

import sys

import genloop

model = genloop.load(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct")
seq = model.sequence(model.prepare("Suggest a name for a bakery, and say why."))
start = len(seq)

first = seq.generate(max_tokens=24)
print(f"greedy: {first.text!r}")

doubt = first.logprobs.index(min(first.logprobs))
print(f"kept:   {model.decode(first.tokens[:doubt])!r}")

sampler = genloop.Sampler(temperature=0.9, top_p=0.95, seed=1)
for _ in range(3):
    seq.rewind(to=start + doubt)
    print(f"ending: {seq.generate(max_tokens=16, sampler=sampler).text!r}")
