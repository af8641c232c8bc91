"""A chat that streams its replies and takes a turn back. Each turn computes only its new tokens.

Usage: python examples/chat.py [MODEL]
"""

import sys

import genloop

model = genloop.load(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct")
chat = genloop.Chat(model, system="Answer in one sentence.")


def ask(question):
    print(f"> {question}")
    stream = chat.stream(question, max_tokens=40)
    for step in stream:
        print(step.text, end="", flush=True)
    print(f"\n[computed {stream.result.stats.prompt_tokens} prompt tokens; the chat holds {len(chat.sequence)}]")


ask("What is the capital of France?")
ask("And of Spain?")
chat.undo()
ask("And of Italy?")
