"""`python -m bench.vision IMAGE...`: SmolVLM at its default precision against transformers in fp32.

Each image is one round, and may be named several times.
"""

import sys

from bench.racing import THREADS, Peer, genloop_peer, interleaved, print_times
from genloop.bench.contender import start_all
from scripts import environments

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def main(images: list[str]) -> None:
    settings = {"source": MODEL, "threads": THREADS}
    contenders = [
        genloop_peer("genloop", settings),
        Peer("transformers", "bench.peers.transformers_vision:TransformersBackend", settings, environments.reference()),
    ]
    first_tokens = {contender.name: [] for contender in contenders}
    steps = {contender.name: [] for contender in contenders}
    shares = []
    with start_all(contenders) as workers:
        for image in images:
            answers = interleaved(workers, [["answer", image, "Describe this picture.", 32]])
            for name, [(first_token, step)] in answers.items():
                first_tokens[name].append(first_token)
                steps[name].append(step)
            second_question, _ = workers["genloop"].ask("answer_again", image, "Which colours does it have?", 2)
            shares.append(second_question / first_tokens["genloop"][-1])
    print_times({"first token": first_tokens, "decode step": steps})
    print("A new question about the same picture, as a share of the first:", *(f"{share:.1%}" for share in shares))


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(sys.argv[1:])
