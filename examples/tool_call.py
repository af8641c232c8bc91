"""Lets a model call Python functions. A grammar admits only calls that name a tool and fit its parameters.

Usage: python examples/tool_call.py [MODEL]     (one that writes its calls as JSON between <tool_call> tags)
"""

import json
import sys

import genloop


def temperature(city: str) -> dict[str, int]:
    """The temperature in a city right now."""
    return {"celsius": {"Oslo": 4, "Lima": 23, "Cairo": 31}[city]}


def multiply(a: int, b: int) -> dict[str, int]:
    """The product of two integers."""
    return {"product": a * b}


def record(**properties: object) -> dict[str, object]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


PARAMETERS = {
    temperature: record(city={"type": "string", "enum": ["Oslo", "Lima", "Cairo"]}),
    multiply: record(a={"type": "integer"}, b={"type": "integer"}),
}
functions = {function.__name__: function for function in PARAMETERS}
tools = [
    {"type": "function", "function": {"name": function.__name__, "description": function.__doc__, "parameters": schema}}
    for function, schema in PARAMETERS.items()
]
calls = [record(name={"const": function.__name__}, arguments=schema) for function, schema in PARAMETERS.items()]
one_call = genloop.Grammar(rf"""start: <tool_call> "\n" call "\n" </tool_call>
call: %json {json.dumps({"anyOf": calls})}""")

model = genloop.load(sys.argv[1] if len(sys.argv) > 1 else "ibm-granite/granite-4.0-350m")
chat = genloop.Chat(model, tools=tools)
for question in ("How warm is it in Lima?", "What is 1234 times 567?"):
    written = chat.send(question, constraint=one_call).text
    call = json.loads(written.removeprefix("<tool_call>").removesuffix("</tool_call>"))
    result = functions[call["name"]](**call["arguments"])
    chat.messages.append({"role": "tool", "content": json.dumps(result)})
    print(f"{question}\n  call: {call}\n  result: {result}\n  answer: {chat.reply(max_tokens=60).text}")
