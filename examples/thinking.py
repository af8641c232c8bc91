"""Asks one question with thinking off, and then with thinking on and a budget of tokens for it.

Usage: python examples/thinking.py [MODEL] [BUDGET]     (one whose template takes enable_thinking)
"""

import sys

import genloop

QUESTION = "A box holds 12 eggs. How many eggs are in 7 boxes? Answer in one short sentence."

model = genloop.load(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM3-3B")
budget = int(sys.argv[2]) if len(sys.argv) > 2 else 300

direct = genloop.Chat(model, chat_template_kwargs={"enable_thinking": False})
print("Without thinking:", direct.send(QUESTION, max_tokens=40).text.strip())

careful = genloop.Chat(model, chat_template_kwargs={"enable_thinking": True})
thoughts = careful.send(QUESTION, max_tokens=budget, stop="</think>").text
print("Thoughts:", thoughts.removeprefix("<think>").strip())

# Whether the model or the budget ended the thoughts, the reply starts again from them, closed.
answer = careful.regenerate(prefill=thoughts.rstrip() + "\n</think>\n", max_tokens=40)
print("With thinking:", answer.text.strip())
