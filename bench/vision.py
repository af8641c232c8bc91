"""`python -m bench.vision IMAGE...`: SmolVLM at its default precision against transformers in fp32, a round each."""

import sys

from bench.rounds import OURS, PEER_PATH, THREADS, interleaved, print_times, started
from genloop.bench.contender import Contender
from scripts import environments

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PEER = "bench.peers.transformers_vision:TransformersRunner"

if __name__ == "__main__":
    settings, images = {"source": MODEL, "threads": THREADS}, sys.argv[1:] or sys.exit(__doc__)
    ours = Contender("genloop", OURS, settings)
    with started(ours, Contender("transformers", PEER, settings, str(environments.reference()), PEER_PATH)) as workers:
        first, steps, again = ({name: [] for name in workers} for _ in range(3))
        for image in images:
            for name, [answer] in interleaved(workers, [["answer", image, "Describe this picture.", 32]]).items():
                first[name].append(answer[0])
                steps[name].append(answer[1])
            again["genloop"].append(workers["genloop"].ask("answer", image, "Which colours does it have?", 2)[0])
        print_times({"first token": first, "decode step": steps})
        shares = (b / a for a, b in zip(first["genloop"], again["genloop"], strict=True))
        print("A new question about the same picture, as a share of the first:", *(f"{share:.1%}" for share in shares))
