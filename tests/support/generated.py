"""Seeded requests from each protocol's schema, valid and mutated.

The fields come from the server's own declarations: its pydantic bodies, Triton's table of tensors, and
the .proto files. A field that has no entry here raises KeyError, so a new one cannot go untested.
"""

import copy
import json
import struct
import typing

import numpy as np

from elinvar.server.preparation.parsing import Body
from elinvar.server.protocols.anthropic.bodies import MessagesBody, PromptBody
from elinvar.server.protocols.openai.bodies import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from elinvar.server.protocols.openai.responses.body import ResponseBody
from elinvar.server.protocols.pooling import cohere, openai, tei, vllm
from elinvar.server.protocols.tgi.bodies import GenerateBody
from elinvar.server.protocols.triton.codec import DTYPES
from elinvar.server.protocols.triton.models import MODELS
from elinvar.server.protos import POOL, message_class
from tests.support import ollama_requests, tiny

SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "integer", "minimum": 1}, "b": {"$ref": "#/$defs/b"}},
    "required": ["a"],
    "$defs": {"b": {"anyOf": [{"enum": ["x", None]}, {"type": "string", "pattern": "^a+$"}]}},
}
_CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
_USER = {"role": "user", "content": "one"}
_NAMESPACE = {"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "g"}]}
_FORMATS = [{"type": "json_object"}, {"type": "json_schema", "schema": SCHEMA}]

# By field: valid values. Flags and nested bodies need no entry.
VALUES = {
    **dict.fromkeys(["temperature", "top_p", "min_p", "typical_p"], (0.5, 1)),
    **dict.fromkeys(["repetition_penalty", "presence_penalty", "frequency_penalty"], (1.2,)),
    **dict.fromkeys(["max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens"], (2, 9)),
    **dict.fromkeys(["n", "best_of", "beam_width", "min_tokens", "top_k", "length_penalty"], (1, 2)),
    **dict.fromkeys(["logprobs", "prompt_logprobs", "top_n_tokens", "top_logprobs"], (0, 3)),
    **dict.fromkeys(["truncate", "truncate_prompt_tokens", "seed"], (1, 50)),
    **dict.fromkeys(["stop", "stop_sequences", "bad_words"], (["a", "é"], "the")),
    **dict.fromkeys(["inputs", "instructions", "cache_salt"], ("one", "the 😀 <|end|>")),
    **dict.fromkeys(["stop_token_ids", "tokens"], ([5, 6],)),
    **dict.fromkeys(["include_stop_str_in_output", "ignore_eos", "allow_empty"], (True, False)),
    **dict.fromkeys(["chat_template_kwargs", "metadata"], ({"a": [1]},)),
    **dict.fromkeys(["thinking_token_budget", "budget_tokens"], (0, 3)),
    **dict.fromkeys(["reasoning_budget_tokens", "thinking_budget_tokens"], (-1, 3)),
    **dict.fromkeys(["reasoning_effort", "effort"], ("none", "high")),
    **dict.fromkeys(["format", "output_format"], _FORMATS),
    **dict.fromkeys(["n_cmpl", "repeat_penalty"], (1,)),
    **dict.fromkeys(["n_predict", "n_probs", "value"], (0, 3)),
    **dict.fromkeys(["documents", "json_schema", "previous_response_id", "suffix", "task_budget"], (None,)),
    "allowed_token_ids": [[5, 6, tiny.END]],
    "repeat_last_n": [-1],
    "truncation_side": ["left", "right"],
    "truncation": ["auto", "disabled"],
    "include": [["message.output_text.logprobs"]],
    "verbosity": ["low"],
    "context": ["current_turn"],
    "mode": ["standard"],
    "skip_special_tokens": [False],
    "model": ["gpt-4"],
    "adapter_id": [None],
    "logprobs_mode": ["raw", "processed"],
    "logit_bias": [{"5": 3}],
    "prompt": ["one", [5, 6], ["one", "two"], [[5], [6, 7]]],
    "system": ["one", [{"type": "text", "text": "one"}]],
    "response_format": [*_FORMATS, {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}],
    "structured_outputs": [{"regex": "[a-c]{2}"}, {"choice": ["a", "b"]}, {"grammar": 'root ::= "a" | "b"'}],
    "grammar": [{"type": "regex", "value": "a+b"}, {"type": "json", "value": SCHEMA}],
    "tools": [[{"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}]],
    "tool_choice": ["auto", "none", "required", {"function": {"name": "f"}}],
    "messages": [
        [_USER],
        [{"role": "system", "content": [{"type": "text", "text": "two"}]}, _USER, _USER],
        [_USER, {"role": "assistant", "tool_calls": [_CALL]}, {"role": "tool", "tool_call_id": "c"}],
    ],
    "input": [
        "one",
        [
            {"role": "user", "content": [{"type": "input_text", "text": "one"}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "two"}]},
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "1"},
        ],
        [
            {"type": "additional_tools", "role": "developer", "tools": [_NAMESPACE]},
            {"role": "user", "content": [{"type": "input_file", "file_data": "data:text/plain;base64,YQ=="}]},
            {"type": "custom_tool_call", "call_id": "c", "namespace": "n", "name": "g", "input": "a"},
            {"type": "custom_tool_call_output", "call_id": "c", "output": [{"type": "input_image"}]},
            {"type": "tool_search_call", "call_id": "d", "arguments": {}},
            {"type": "tool_search_output", "call_id": "d", "tools": [_NAMESPACE, {"type": "web_search"}]},
            {"type": "web_search_call"},
        ],
    ],
}
_EDITS = [
    {"type": "clear_thinking_20251015", "keep": {"type": "thinking_turns", "value": 0}},
    {
        "type": "clear_tool_uses_20250919",
        "trigger": {"type": "tool_uses", "value": 0},
        "keep": {"type": "tool_uses", "value": 0},
        "clear_tool_inputs": True,
    },
]
_BLOCKS = [
    {"type": "document", "title": "one", "source": {"type": "text", "data": "two"}},
    {"type": "search_result", "source": "one", "content": [{"type": "text", "text": "two"}]},
    {"type": "tool_reference", "tool_name": "f"},
    {"type": "image", "source": {}},
]
_ADDITION = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": "g"}}}
ANTHROPIC_VALUES = VALUES | {
    "edits": [_EDITS],
    "tools": [[{"name": "f", "description": "one", "input_schema": SCHEMA}]],
    "type": ["auto", "any", "tool"],
    "name": ["f"],
    "messages": [
        [_USER],
        [_USER, {"role": "assistant", "content": [{"type": "thinking", "thinking": "one"}]}],
        [
            _USER,
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "1"}]},
        ],
        [{"role": "user", "content": _BLOCKS}, {"role": "system", "content": [_ADDITION]}],
    ],
}
_TEXTS = ("one", ["the cat", "a 😀 [SEP]", "dog " * 300])
POOLING_VALUES = {
    **dict.fromkeys(["input", "inputs"], (*_TEXTS, [5, 6], [[5], [6, 7]])),
    **dict.fromkeys(["text_1", "data_1", "items", "text_2", "data_2"], (None, None, "one")),
    **dict.fromkeys(["query", "queries", "prompt", "instruction"], ("one", "the 😀 [CLS]")),
    **dict.fromkeys(["dimensions", "top_n", "max_tokens_per_query", "max_tokens_per_doc"], (1, 5)),
    **dict.fromkeys(["truncation_side", "truncation_direction"], ("left", "right")),
    "documents": [["one", "two"], ["one", "dog " * 300], [{"text": "one", "id": 1}]],
    "texts": [["one"], _TEXTS[1]],
    "model": [None],
    "prompt_name": ["query"],
    "truncate_prompt_tokens": [-1, 9],
    "encoding_format": ["float", "base64"],
    "rank_fields": [["text"]],
    "max_chunks_per_doc": [1],
}
# By meaning: valid rows of a tensor, where one element of value 1 is not.
TENSOR_ROWS = {
    **dict.fromkeys(["max_tokens", "num_return_sequences", "beam_width"], ([1], [3])),
    **dict.fromkeys(["text_input", "cache_salt"], (["one"],)),
    **dict.fromkeys(["stop_words", "bad_words"], (["a", "the"],)),
    **dict.fromkeys(["stop_words_list", "bad_words_list"], ([[5, 6, 7], [1, 3, -1]],)),
    "input_ids": [[5, 6, 7]],
    "stop": [[False]],
    "embedding_bias": [[0.5] * tiny.TOKENS],
    "embedding_bias_words": [["one"]],
    "guided_decoding_guide_type": [["json"], ["regex"]],
    "guided_decoding_guide": [["a+b"]],
}
ODD = [
    *(None, True, False, 0, 1, -1, 100, 257, 2**31 - 1, 2**31, -(2**63) - 1, 2**64, 10**400),
    *(0.0, -0.0, 0.5, 5e-324, 1e-46, 1e39, 1e308, float("nan"), float("inf"), -float("inf")),
    *("", " ", "a", "1", "\0", "\ud800", "\n\n", "é😀", "{", "{}", "[[", "{{ 1 }}", "<|end|>", "a" * 300),
    *("#", "#/$defs/b", "(", "system", "assistant", "tool", "text", "function", "tool_use", "object"),
    *([], [[]], [None], [""], [0], [-1], [1.5], [{}], ["a", 1], [[1], "a"], [[[1]]]),
    *({}, {"": ""}, {"type": []}, {"type": {}}, {"1": float("nan")}, {"9" * 5000: 1}, {"$ref": "#"}),
    *({"messages": 1}, {"tools": 1}, {"self": 1}, {"role": []}, {"name": {}}),
]

BODIES = {
    "/v1/completions": CompletionBody,
    "/v1/chat/completions": ChatBody,
    "/v1/responses": ResponseBody,
    "/v1/messages": MessagesBody,
    "/v1/messages/count_tokens": PromptBody,
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
    "/chat_tokenize": ChatBody,
    "/": GenerateBody,
    "/generate": GenerateBody,
    "/generate_stream": GenerateBody,
    **ollama_requests.BODIES,
}
POOLING_BODIES = {
    "/v1/embeddings": openai.EmbeddingsBody,
    "/v1/rerank": cohere.RerankBody,
    "/v2/rerank": cohere.RerankBody,
    "/embed": tei.EmbedBody,
    "/rerank": tei.RerankBody,
    "/score": vllm.ScoreBody,
    **ollama_requests.POOLING_BODIES,
}
"""For a server with an embedder and a reranker."""
HTTP_ROUTES = [*BODIES, "/invocations", *(f"/v2/{name}" for name in ("infer", "generate", "generate_stream"))]
GRPC_METHODS = {
    f"/{service}/{method.name}": method.input_type
    for service in ("inference.GRPCInferenceService", "jetstream_proto.Orchestrator")
    for method in POOL.FindServiceByName(service).methods
}


def http_request(rng, route):
    """A path and its body."""
    if route.startswith("/v2") and route not in POOLING_BODIES:
        model = rng.choice(list(MODELS.values()))
        path = route.replace("/v2", f"/v2/models/{model.name}")
        tensors = _tensors(rng, model)
        body = {each["name"]: each["data"] for each in tensors}
        if route == "/v2/infer":
            output = {"name": rng.choice(list(model.outputs)), "parameters": {"binary_data": True}}
            body = {"id": "a", "inputs": tensors, "outputs": rng.choice([None, [output]])}
    elif route.startswith("/api/"):
        path = route
        body = _body(rng, (BODIES | POOLING_BODIES)[route], ollama_requests.VALUES, ollama_requests.USUAL)
    elif route in POOLING_BODIES:
        path = route
        body = _body(rng, POOLING_BODIES[route], POOLING_VALUES)
    else:
        path = route
        kind = BODIES.get(route) or rng.choice([CompletionBody, ChatBody, GenerateBody])
        body = _body(rng, kind, ANTHROPIC_VALUES if "messages" in route else VALUES)
    return path, _damaged(rng, json.dumps(_mutated(rng, body)).encode())


def grpc_request(rng, method):
    message = message_class(GRPC_METHODS[method])()
    if method.endswith("Infer"):
        model = rng.choice(list(MODELS.values()))
        message.model_name = model.name
        for tensor in _tensors(rng, model):
            message.inputs.add(name=tensor["name"], datatype=tensor["datatype"], shape=tensor["shape"])
            message.raw_input_contents.append(_raw(rng, tensor))
    elif "Decode" in method:
        message.max_tokens = 3
        message.text_content.text = "one"
    while message.DESCRIPTOR.fields and rng.random() < 0.5:
        _set_field(rng, message)
    return _damaged(rng, message.SerializeToString())


def _body(rng, kind, values, usual=()):
    body = {}
    for attribute, field in kind.model_fields.items():
        name = field.alias or attribute
        types = typing.get_args(field.annotation)
        nested = [each for each in types if isinstance(each, type) and issubclass(each, Body)]
        if nested and name not in ("messages", "edits"):
            choices = [_body(rng, nested[0], values)]
        else:
            choices = [True, False] if bool in types else values[name]
        is_usual = name.startswith("max_") or name in ("parameters", "messages", "input", "tools", "stream")
        is_usual = is_usual or name in usual or (kind is vllm.ScoreBody and name in ("queries", "documents"))
        # Each further field is a further reason for a refusal.
        rare = min(0.15, 4 / len(kind.model_fields))
        if field.is_required() or rng.random() < (0.7 if is_usual else rare):
            body[name] = copy.deepcopy(rng.choice(choices))
    return body


def _tensors(rng, model):
    tensors = []
    rows = rng.choice([1, 1, 2])
    for name, spec in model.inputs.items():
        if spec.required or rng.random() < 0.1:
            one = np.ones(1, DTYPES[spec.datatype]).tolist()
            row = rng.choice(TENSOR_ROWS.get(spec.meaning or name, [one]))
            array = np.array([row] * rows, DTYPES[spec.datatype])
            described = {"name": name, "datatype": spec.datatype, "shape": list(array.shape)}
            tensors.append(described | {"data": array.ravel().tolist()})
    return tensors


def _raw(rng, tensor):
    if tensor["datatype"] == "BYTES":
        return b"".join(struct.pack("<I", len(text)) + text.encode() for text in tensor["data"])
    data = np.array(tensor["data"], DTYPES[tensor["datatype"]]).tobytes()
    return rng.choice([b"\xff" * len(data), b"\0" * len(data), rng.randbytes(len(data)), *[data] * 20])


def _set_field(rng, message):
    """Gives one field of a protobuf message, at any depth, an odd value of its type."""
    field = rng.choice(message.DESCRIPTOR.fields)
    current = getattr(message, field.name)
    is_list = hasattr(current, "append")
    if field.message_type and is_list:
        _set_field(rng, rng.choice(current) if current and rng.random() < 0.8 else current.add())
    elif field.message_type:
        _set_field(rng, current["a"] if field.message_type.GetOptions().map_entry else current)
    else:
        numbers = [0, 1, 2, 300, 2**31 - 1] + ([] if "uint" in field.name else [-1])
        by_type = {
            field.TYPE_STRING: ["", "1", "ensemble", "BYTES", "FP16", "seed", "é\n" * 600],
            field.TYPE_BYTES: [b"", b"\xff", b"\xff" * 4],
            field.TYPE_BOOL: [True, False],
        }
        value = rng.choice(by_type.get(field.type, numbers))
        current.append(value) if is_list else setattr(message, field.name, value)


def _mutated(rng, body):
    """The JSON value, or one with some of its parts replaced, removed or repeated."""
    root = [body]
    while rng.random() < 0.6:
        container, key = rng.choice(list(_places(root)))
        action = rng.random()
        if action < 0.1 and container is not root:
            del container[key]
        elif action < 0.15 and isinstance(container, list):
            container.append(copy.deepcopy(container[key]))
        else:
            alike = [each for each in ODD if type(each) is type(container[key])]
            container[key] = copy.deepcopy(rng.choice(rng.choice([ODD, alike])))
    return root[0]


def _places(container):
    for key in container if isinstance(container, dict) else range(min(len(container), 8)):
        yield container, key
        if isinstance(container[key], dict | list):
            yield from _places(container[key])


def _damaged(rng, data):
    if rng.random() > 0.05:
        return data
    at = rng.randrange(len(data) + 1)
    return data[:at] + rng.choice([b"", rng.randbytes(1) + data[at + 1 :], data[at // 2 :]])
