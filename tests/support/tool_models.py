"""Tiny models whose templates write tool calls as the known families do."""

import tokenizers

from tests.support import tiny

_TOOLS = "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
_TURN = "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}"
_END = "<|end|>{% endfor %}<|start|>assistant\n"
_CALLS = "{% for call in message.tool_calls %}MARKER{{ call.function | tojson }}{% endfor %}"
_NINE = "{% if message.tool_call_id and message.tool_call_id | length != 9 %}{{ 1 / 0 }}{% endif %}"
_SINGLE = "{# ipython #}{% if message.tool_calls | length > 1 %}{{ raise_exception('one call') }}{% endif %}"
_THINKING = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
FORMATS = {
    "generic": (None, "", {}),
    "hermes": (
        "<tool_call>",
        "",
        {"<tool_call>": False, "</tool_call>": False, "<think>": False, "</think>": False},
    ),
    "llama3": ("", _SINGLE, {"<|python_tag|>": True}),
    "mistral": ("[TOOL_CALLS]", _NINE, {"[TOOL_CALLS]": True}),
    "mistral args": ("[TOOL_CALLS][ARGS]", _NINE, {"[TOOL_CALLS]": True, "[ARGS]": True}),
}
THINK, THINK_END = tiny.TOKENS + 2, tiny.TOKENS + 3
"""The tokens of the hermes model."""

SCHEMA = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}},
    "required": ["city"],
    "$defs": {"city": {"enum": ["Bern", 'a "}" </tool_call>']}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": SCHEMA, "strict": True}},
    {"type": "function", "function": {"name": "time", "strict": True}},
]
NAMED = {"type": "function", "function": {"name": "weather"}}


def write_tool_model(folder, name):
    """Its added tokens follow the tiny vocabulary, in the order above."""
    marker, check, added = FORMATS[name]
    tiny.write_model(folder, vocab_size=tiny.TOKENS + len(added))
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(
        [tokenizers.AddedToken(text, special=special, normalized=False) for text, special in added.items()]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    if marker is not None:
        template = (
            _TOOLS + _TURN + check + _CALLS.replace("MARKER", marker) + _END + _THINKING * (name == "hermes")
        )
        tiny.edit_json(folder / "tokenizer_config.json", chat_template=template)
    return folder
