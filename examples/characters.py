"""A game's characters share their lore, talk at once, act through a schema, and are saved. Run it again to go on.

Usage: python examples/characters.py [MODEL [FOLDER]]
"""

import json
import sys
from pathlib import Path

import genloop

LORE = (
    "You live in Saltmere, a fishing village under a dark lighthouse. Its keeper vanished at midwinter, and three "
    "boats have since been lost on the reef. Strangers are rare and not trusted. Stay in character, and be brief."
)
ROLES = {"Mara": "the innkeeper", "Odo": "a smuggler", "Wren": "the keeper's daughter"}
FIELDS = {"action": {"enum": ["greet", "trade", "flee"]}, "say": {"type": "string", "maxLength": 60}}
SCHEMA = {"type": "object", "properties": FIELDS, "required": [*FIELDS], "additionalProperties": False}

model = genloop.load(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct")
saves = Path(sys.argv[2] if len(sys.argv) > 2 else "saltmere")
saves.mkdir(exist_ok=True)


def character(name, seed):
    """The lore comes first, so that it is computed and cached once for all of them."""
    system = f"{LORE} You are {name}, {ROLES[name]}."
    chat = genloop.Chat(model, system, sampler=genloop.Sampler(0.7, seed=seed), overflow="drop_oldest")
    if (saves / f"{name}.json").exists():
        chat.messages = json.loads((saves / f"{name}.json").read_bytes())
        chat.sequence = model.restore(saves / f"{name}.safetensors")  # spares computing them again
    return chat


cast = {name: character(name, seed) for seed, name in enumerate(ROLES)}
engine = genloop.Engine(model)
move = genloop.JsonSchema(SCHEMA)
for event in ["A stranger walks in. What do you do?", "The stranger asks about the lighthouse."]:
    print(event)
    for chat in cast.values():
        chat.messages.append({"role": "user", "content": event})
    requests = {name: engine.submit(chat, constraint=move) for name, chat in cast.items()}
    engine.run()  # each pass gives every character a token
    for name, request in requests.items():
        print(f"  {name}: {request.result.parsed}")

for name, chat in cast.items():
    chat.sequence.save(saves / f"{name}.safetensors")
    (saves / f"{name}.json").write_text(json.dumps(chat.messages))
