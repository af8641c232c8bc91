"""Tiny models with real chat templates, and conversations to give them."""

import json
import re

from tokenizers import AddedToken

from tests.support.helpers import edit_json
from tests.support.tiny import byte_level_tokenizer, write_checkpoint

TEMPLATES = [
    "HuggingFaceTB-SmolLM3-3B",
    "LFM2.5-Instruct",
    "Qwen-Qwen2.5-7B-Instruct",
    "Qwen-Qwen3-0.6B",
    "Qwen3.5-4B",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
    "google-gemma-4-31B-it",
    "meta-llama-Llama-3.1-8B-Instruct",
    "microsoft-Phi-3.5-mini-instruct",
    "mistralai-Mistral-Nemo-Instruct-2407",
    "openai-gpt-oss-120b",
]
_MARKER = re.compile(r"<[|\uff5c][^\s<>'+]+>|<\w+\|>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call|tool_response)>")


def markers_in(source):
    return sorted(set(_MARKER.findall(source)))


def write_templated(folder, source, *, special=True, markers=None):
    """A checkpoint in which the template's markers are added tokens. As in Qwen's, `<think>` is never special."""
    tokenizer = byte_level_tokenizer()
    for marker in markers or markers_in(source):
        if tokenizer.token_to_id(marker) is None:
            is_special = special and not re.fullmatch(r"</?\w+>", marker)
            tokenizer.add_tokens([AddedToken(marker, special=is_special, normalized=False)])
    write_checkpoint(folder, tokenizer=tokenizer, template=source, vocab_size=320, max_position_embeddings=4096)
    edit_json(folder / "tokenizer_config.json", lambda config: config.update(tokenizer_class="PreTrainedTokenizerFast"))
    return folder


def read_template(shared_data, name):
    return (shared_data / "templates" / f"{name}.jinja").read_text("utf-8")


def write_phi3(folder, shared_data):
    """A tiny random model with Phi-3's tokenizer."""
    write_checkpoint(folder, vocab_size=32064, eos_token_id=[32000, 32007], num_hidden_layers=1)
    for path in (shared_data / "tokenizers" / "phi-3-mini").iterdir():
        (folder / path.name).write_bytes(path.read_bytes())
    return folder


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def tool(name="weather", description="The weather in a city, in °C & <b>words</b>.", parameter="city"):
    properties = {
        parameter: {"type": "string", "description": "Its name"},
        "unit": {"type": "string", "enum": ["C", "F"], "description": "Of degrees", "default": "C"},
        "days": {"type": "array", "items": {"type": "integer"}, "description": "Which days"},
    }
    parameters = {"type": "object", "properties": properties, "required": [parameter]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def call(arguments, name="weather"):
    return {"id": "call12345", "type": "function", "function": {"name": name, "arguments": arguments}}


def result(content):
    return said("tool", content, tool_call_id="call12345", name="weather")


ASKED = said("user", "How warm is Zürich?")
_ARGUMENTS = {"city": 'Zürich "<old>"', "days": [1, 2], "exact": True, "note": None}
_CALLED = said("assistant", "", tool_calls=[call(_ARGUMENTS)])
_THANKS = said("user", "Thanks")
CONVERSATIONS = {
    "one message": [ASKED],
    "system": [said("system", "Be brief.\n"), said("user", " café 🙂\r\n\t日本 {{ 1 }} a < b [1] ")],
    "turns": [ASKED, said("assistant", " Warm.\n"), said("user", "")],
    "prefill": [ASKED, said("assistant", "It is")],
    "prefill with a space": [said("system", "S"), ASKED, said("assistant", '{"warm": ')],
    "empty prefill": [ASKED, said("assistant", "")],
    "thoughts in the content": [ASKED, said("assistant", "<think>\nHm.\n</think>\n\nWarm."), _THANKS],
    "thoughts beside it": [ASKED, said("assistant", "Warm.", reasoning_content="Hm.")],
    "a call": [ASKED, _CALLED],
    "a result": [ASKED, _CALLED, result("21 °C")],
    "an answer": [ASKED, _CALLED, result("21"), said("assistant", "Warm."), _THANKS],
    "two calls": [ASKED, said("assistant", "", tool_calls=[call({"city": "A"}), call({})]), result("1"), result("2")],
    "arguments as text": [ASKED, said("assistant", "So:", tool_calls=[call(json.dumps(_ARGUMENTS))]), result("21")],
    "a dict as a result": [ASKED, _CALLED, result({"degrees": 21.5, "sky": ["<clear>", None]})],
    "a list as a result": [ASKED, _CALLED, result([1, {"a": "é"}])],
    "a number as a result": [ASKED, _CALLED, result(21)],
    "null calls": [ASKED, said("assistant", "Warm.", tool_calls=None), _THANKS],
    "no calls": [ASKED, said("assistant", "Warm.", tool_calls=[]), _THANKS],
    "null content": [ASKED, said("assistant", None, tool_calls=[call(_ARGUMENTS)]), result("21")],
    "no content": [ASKED, {"role": "assistant", "tool_calls": [call(_ARGUMENTS)]}, result("21")],
    "nothing but a role": [ASKED, {"role": "assistant"}, _THANKS],
}
OPTIONS = {
    "plain": {},
    "tools": {"tools": [tool(), tool("clock")]},
    "no tools": {"tools": []},
    "thinking": {"chat_template_kwargs": {"enable_thinking": True, "reasoning_effort": "high"}},
    "no thinking": {"tools": [tool()], "chat_template_kwargs": {"enable_thinking": False, "date_string": "1 May"}},
    "no generation prompt": {"add_generation_prompt": False},
    "continued": {"continue_final_message": True},
}
