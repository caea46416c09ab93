"""What generated.py and hostile.py send to Ollama's routes."""

from elinvar.server.protocols.ollama import bodies

_USER = {"role": "user", "content": "one"}
_SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
_CALL = {"id": "c", "function": {"name": "f", "arguments": {"a": 1}}}

BODIES = {"/api/chat": bodies.ChatBody, "/api/generate": bodies.GenerateBody, "/api/show": bodies.NamingBody}
POOLING_BODIES = {"/api/embed": bodies.EmbedBody, "/api/embeddings": bodies.EmbeddingsBody}
# By field: valid values.
VALUES = {
    **dict.fromkeys(["model", "name", "suffix", "images"], (None,)),
    **dict.fromkeys(["prompt", "system"], ("one", "the 😀 <|end|>")),
    "options": [
        {"num_predict": 3, "seed": 1, "temperature": 0.5, "top_k": 3, "stop": ["a"], "num_ctx": 9},
        {"num_predict": 9, "repeat_penalty": 1.2, "repeat_last_n": -1, "mirostat": 0, "min_p": 0.1},
    ],
    "keep_alive": ["5m", -1, 0],
    "format": ["json", _SCHEMA],
    "think": [False],
    "top_logprobs": [0, 3],
    "template": ["{{ .Prompt }}"],
    "context": [[5, 6]],
    "input": ["one", ["the cat", "dog " * 300]],
    "dimensions": [0, 5],
    "tools": [[{"type": "function", "function": {"name": "f", "parameters": _SCHEMA}}]],
    "messages": [
        [_USER],
        [_USER | {"images": ["YQ=="]}, {"role": "assistant", "content": "two", "thinking": "one"}],
        [
            _USER,
            {"role": "assistant", "tool_calls": [_CALL, {"function": {"name": "g"}}]},
            {"role": "tool", "tool_name": "g", "content": "1"},
            {"role": "tool", "tool_call_id": "c", "content": "2"},
        ],
    ],
}
USUAL = ("options", "prompt")
"""Fields that most requests have."""


def many_calls(count):
    """A chat whose results come in the reverse order of their calls."""
    calls = [{"function": {"name": f"f{number}"}} for number in range(count)]
    results = [{"role": "tool", "tool_name": f"f{number}"} for number in reversed(range(count))]
    return {"messages": [_USER, {"role": "assistant", "tool_calls": calls}, *results]}
