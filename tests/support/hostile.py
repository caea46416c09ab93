"""Single requests that try to harm the others: one or more of each kind, on every protocol.

They are for `write_model`'s model, on a server with the default limits. `POOLING_CASES` need those of
`write_pooling_models` beside it.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass

import grpc
import numpy as np
from tritonclient.grpc import service_pb2

from tests.support import encoders, ollama_requests, tiny

CONTEXT = 1 << 17
BODY = 32 << 20
CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
EMBEDDINGS = "/v1/embeddings"
TRITON = "/v2/models/ensemble/generate"
INFER = "/inference.GRPCInferenceService/ModelInfer"
DECODE = "/jetstream_proto.Orchestrator/Decode"
# The model's template does whatever a request's variables ask for, as a careless one might.
TEMPLATE = (
    "{% if spin %}{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}{% endif %}"
    "{% if grow %}{{ 'x' * grow }}{% endif %}" + tiny.TEMPLATE
)
_GRPC_STATUSES = {grpc.StatusCode.INVALID_ARGUMENT: 400, grpc.StatusCode.RESOURCE_EXHAUSTED: 429}


def write_model(folder):
    tiny.write_model(folder, max_position_embeddings=CONTEXT, num_hidden_layers=1)
    tiny.edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    return folder


def write_pooling_models(folder):
    """An embedder and a reranker, as arguments of `serve`."""
    embedder = encoders.write_embedder(folder / "embedder", pipeline={"prompts": {"query": "query: "}})
    return [f"embedder={embedder}", f"reranker={encoders.write_reranker(folder / 'reranker')}"]


@dataclass(frozen=True)
class Case:
    path: str
    make_body: Callable[[], dict | bytes]
    cause: str | None = None
    """A pattern that its 400 matches. Without one, it is answered."""
    is_slow: bool = False
    """Only the benchmark sends it."""

    def body(self):
        body = self.make_body()
        return body if isinstance(body, bytes) else json.dumps(body, separators=(",", ":")).encode()


def send(server, path, body):
    """The status, the reply's last bytes, and its size. The rest is not kept."""
    if path not in (INFER, DECODE):
        with server.http.stream("POST", path, content=body) as response:
            return response.status_code, *_tail(response.iter_raw())
    with grpc.insecure_channel(server.grpc_address, [("grpc.max_receive_message_length", -1)]) as channel:
        try:
            return 200, *_tail(channel.unary_stream(path)(body))
        except grpc.RpcError as error:
            return _GRPC_STATUSES.get(error.code(), 500), error.details(), 0


def _tail(chunks):
    tail, size = b"", 0
    for chunk in chunks:
        tail = (tail + chunk)[-2000:]
        size += len(chunk)
    return tail.decode(errors="replace"), size


def chained_schema(links=1500):
    """It is flat as JSON, and would overflow llguidance's stack."""
    chain = {f"d{i}": {"allOf": [{"$ref": f"#/$defs/d{i + 1}"}]} for i in range(links)}
    return {"$defs": chain | {f"d{links}": {"type": "object"}}, "$ref": "#/$defs/d0"}


def crashing_grammar():
    """A schema inside a grammar reaches llguidance as it is."""
    return f"start: %json {json.dumps(chained_schema())}"


def chat(**fields):
    return {"messages": [{"role": "user", "content": "one"}], "max_tokens": 8, "seed": 1} | fields


def completion(**fields):
    return {"prompt": "one", "max_tokens": 8, "seed": 1, "ignore_eos": True} | fields


def text(length):
    return ("the one in two " * (length // 15 + 1))[:length]


def ids(length, start=0):
    return [3 + (start + 7 * i + i // 251) % 256 for i in range(length)]


def infer(model="ensemble", **tensors):
    request = service_pb2.ModelInferRequest(model_name=model)
    for name, value in tensors.items():
        if isinstance(value, str):
            request.inputs.add(name=name, datatype="BYTES", shape=[1, 1])
            request.raw_input_contents.append(len(value).to_bytes(4, "little") + value.encode())
        else:
            array = np.array(value, np.int32, ndmin=2)
            request.inputs.add(name=name, datatype="INT32", shape=array.shape)
            request.raw_input_contents.append(array.tobytes())
    return request.SerializeToString()


def _filled(start, item, end):
    return start + item * ((BODY - 100) // len(item)) + end


def _long_words(count=256):
    return [f"{i:04}" + "a" * 1020 for i in range(count)]


def _schema_format():
    return {"type": "json_schema", "json_schema": {"schema": chained_schema()}}


def _tool(key):
    return {"name": "f", key: chained_schema(), "strict": True}


_TOO_DEEP = "is invalid or not supported: .* too many levels"
_MEMORY = "needed too much memory .--max-request-mb"
_COST = "where --max-request-mb allows 200"
_GRAMMAR = "the grammar failed|is invalid or not supported"
_LOGPROBS = {"n": 16, "max_tokens": 500, "logprobs": True, "top_logprobs": 100, "ignore_eos": True}

CASES = {
    # Libraries
    "crashing schema": Case(
        CHAT, lambda: chat(response_format=_schema_format()), f"response_format {_TOO_DEEP}"
    ),
    "crashing tool, Responses": Case(
        "/v1/responses", lambda: {"input": "one", "tools": [_tool("parameters")]}, rf"tools \(f\) {_TOO_DEEP}"
    ),
    "crashing tool, Messages": Case(
        "/v1/messages", lambda: chat(tools=[_tool("input_schema")]), rf"tools \(f\) {_TOO_DEEP}"
    ),
    "crashing schema, TGI": Case(
        "/generate",
        lambda: {"inputs": "one", "parameters": {"grammar": {"type": "json", "value": chained_schema()}}},
        f"grammar {_TOO_DEEP}",
    ),
    "crashing schema, Triton": Case(
        INFER,
        lambda: infer(
            text_input="one",
            max_tokens=8,
            guided_decoding_guide_type="json_schema",
            guided_decoding_guide=json.dumps(chained_schema()),
        ),
        f"guided_decoding_guide {_TOO_DEEP}",
    ),
    "crashing schema, Ollama": Case(
        "/api/chat", lambda: chat(format=chained_schema()), f"format {_TOO_DEEP}"
    ),
    "crashing grammar": Case(
        CHAT,
        lambda: chat(guided_grammar=crashing_grammar()),
        "guided_grammar crashed the library that read it",
    ),
    "deep grammar": Case(
        COMPLETIONS,
        lambda: completion(guided_grammar="root ::= " + "(" * 50_000 + '"a"' + ")" * 50_000),
        "guided_grammar",
    ),
    "exploding regex": Case(
        COMPLETIONS, lambda: completion(guided_regex="((a{1000}){1000}){1000}"), _GRAMMAR, is_slow=True
    ),
    "ambiguous grammar": Case(
        COMPLETIONS,
        lambda: completion(guided_grammar="start: s\ns: s s | C\nC: /[a-z]/", n=4, max_tokens=2000),
        _GRAMMAR,
        is_slow=True,
    ),
    "endless template": Case(
        CHAT,
        lambda: chat(chat_template_kwargs={"spin": True}),
        "messages took too long .--max-prepare-seconds",
    ),
    "swelling template": Case(
        CHAT, lambda: chat(chat_template_kwargs={"grow": 10**10}), f"messages {_MEMORY}"
    ),
    # Bodies
    "32 MiB of objects": Case(COMPLETIONS, lambda: _filled(b'{"user":[', b"{},", b"{}]}"), _MEMORY),
    "32 MiB of brackets": Case("/invocations", lambda: b"[" * BODY, "--max-json-depth"),
    "32 MiB of token ids": Case(
        "/detokenize", lambda: _filled(b'{"tokens":[', b"5,", b"5]}"), _MEMORY, is_slow=True
    ),
    "32 MiB of tensors, gRPC": Case(
        INFER, lambda: _filled(b"", b"\x2a\x00", b""), f"{_MEMORY}|too many parts"
    ),
    "32 MiB of token ids, JetStream": Case(
        DECODE,
        lambda: b"\x20\x08\x32\x85\x80\x80\x0f\x0a\x80\x80\x80\x0f" + b"\x05" * (30 << 20),
        f"{_MEMORY}|too large",
        is_slow=True,
    ),
    "30 MB of metadata, repeated": Case(
        "/v1/responses",
        lambda: {"input": "one", "max_output_tokens": 8, "stream": True, "metadata": {"a": text(30 * 10**6)}},
        is_slow=True,
    ),
    "references to 5,000 responses": Case(
        "/v1/responses",
        lambda: {"input": [{"id": f"msg_{number:032x}0"} for number in range(5000)]},
        "input has references to more than",
    ),
    "4M characters": Case(COMPLETIONS, lambda: completion(prompt=text(4 << 20)), "has at least .* tokens"),
    "4M characters, truncated": Case(
        COMPLETIONS, lambda: completion(prompt=text(4 << 20), truncate_prompt_tokens=100), is_slow=True
    ),
    "4M characters, TGI's tokenize": Case("/tokenize", lambda: {"inputs": text(4 << 20)}, is_slow=True),
    "80,000 messages": Case(
        "/v1/messages/count_tokens",
        lambda: {"messages": [{"role": "user", "content": "one"}] * 80_000},
        is_slow=True,
    ),
    "40,000 calls without ids, Ollama": Case(
        "/api/chat", lambda: ollama_requests.many_calls(40_000), "has at least|too long", is_slow=True
    ),
    "a context of 4M tokens, Ollama": Case(
        "/api/generate", lambda: {"prompt": "one", "context": [5] * 4_000_000}, "exceeds the", is_slow=True
    ),
    # Replies
    "800,000 log-probabilities": Case(CHAT, lambda: chat(**_LOGPROBS)),
    "800,000 log-probabilities, streamed": Case(CHAT, lambda: chat(**_LOGPROBS, stream=True), is_slow=True),
    "10M log-probabilities": Case(
        COMPLETIONS, lambda: completion(n=200, max_tokens=500, logprobs=100), is_slow=True
    ),
    "1.6M log-probabilities of a prompt": Case(
        COMPLETIONS,
        lambda: completion(prompt=ids(16_000), echo=True, logprobs=100, stream=True),
        is_slow=True,
    ),
    "TGI's best of 64, in detail": Case(
        "/generate",
        lambda: {
            "inputs": text(4000),
            "parameters": {"best_of": 64, "do_sample": True, "seed": 1, "max_new_tokens": 200}
            | {"top_n_tokens": 100, "decoder_input_details": True},
        },
        is_slow=True,
    ),
    "1,024 rows of 4 sequences, Triton": Case(
        INFER,
        lambda: infer(
            "tensorrt_llm", input_ids=[ids(1000)] * 1024, request_output_len=8, num_return_sequences=4
        ),
        is_slow=True,
    ),
    # Cost
    "13G log-probabilities": Case(CHAT, lambda: chat(**_LOGPROBS | {"n": 256, "max_tokens": 10**5}), _COST),
    "1,024 prompts with long bad words": Case(
        COMPLETIONS, lambda: completion(prompt=["one"] * 1024, bad_words=_long_words()), _COST
    ),
    "256 prompts of 256 beams": Case(
        COMPLETIONS, lambda: completion(prompt=["one"] * 256, beam_width=256), "--max-queued-requests"
    ),
    "256 beams of 100,000 tokens": Case(
        TRITON, lambda: {"text_input": "one", "max_tokens": 10**5, "beam_width": 256}, _COST
    ),
    "1,024 prompts of 2,500 tokens": Case(
        COMPLETIONS, lambda: completion(prompt=[text(5600)] * 1024, max_tokens=1), is_slow=True
    ),
    # Steps
    "4,096 samples": Case(COMPLETIONS, lambda: completion(prompt=["one"] * 16, n=256), is_slow=True),
    "16 prompts of 256 beams": Case(
        COMPLETIONS, lambda: completion(prompt=["one"] * 16, beam_width=256), is_slow=True
    ),
    "256 beams of 150 tokens": Case(
        COMPLETIONS, lambda: completion(n=256, beam_width=256, max_tokens=150), is_slow=True
    ),
    "256 samples of 30,000 tokens' prompt": Case(
        COMPLETIONS, lambda: completion(prompt=ids(30_000), n=256, repetition_penalty=1.1), is_slow=True
    ),
    "beams with 4,000 stop tokens": Case(
        COMPLETIONS, lambda: completion(beam_width=4, stop_token_ids=ids(200) * 20, min_tokens=8)
    ),
    "256 long stop strings": Case(
        COMPLETIONS, lambda: completion(stop=_long_words(), n=64, max_tokens=50), is_slow=True
    ),
    "256 long bad words": Case(
        COMPLETIONS, lambda: completion(bad_words=_long_words(), n=64, max_tokens=50), is_slow=True
    ),
    "30 MB of cache salt": Case(COMPLETIONS, lambda: completion(cache_salt=text(30 * 10**6)), is_slow=True),
}

POOLING_CASES = {
    "4M characters to embed": Case(EMBEDDINGS, lambda: {"input": text(4 << 20)}, "has at least .* tokens"),
    "4M characters to embed, truncated": Case("/embed", lambda: {"inputs": text(4 << 20)}),
    "4M characters to embed, truncated on the left": Case(
        "/embed", lambda: {"inputs": text(4 << 20), "truncation_direction": "left"}, is_slow=True
    ),
    "4M characters in one word to embed": Case(
        "/embed", lambda: {"inputs": "a" * (4 << 20)}, _MEMORY, is_slow=True
    ),
    "a document of 800,000 control tokens": Case(
        "/v2/rerank", lambda: {"query": "one", "documents": ["[SEP]" * 800_000]}, is_slow=True
    ),
    "a long prompt before 60,000 texts": Case(
        EMBEDDINGS,
        lambda: {"input": ["a"] * 60_000, "prompt": text(60_000), "truncate": True},
        "cannot be truncated",
    ),
    "70,000 texts": Case(EMBEDDINGS, lambda: {"input": ["a"] * 70_000}, "where --max-texts allows"),
    "a long query with 65,536 documents": Case(
        "/v2/rerank", lambda: {"query": text(4 << 20), "documents": ["a"] * 65_536}, _COST, is_slow=True
    ),
    "32 MiB of texts": Case(
        "/embed", lambda: _filled(b'{"inputs":[', b'"ab",', b'"a"]}'), f"{_MEMORY}|--max-texts", is_slow=True
    ),
    "32 MiB of token ids to embed": Case(
        EMBEDDINGS, lambda: _filled(b'{"input":[', b"5,", b"5]}"), f"{_MEMORY}|tokens, but", is_slow=True
    ),
    "65,536 vectors": Case(EMBEDDINGS, lambda: {"input": ["a"] * 65_536}, is_slow=True),
    "65,536 cosines": Case(
        "/score", lambda: {"model": "embedder", "queries": "a", "documents": ["a"] * 65_536}, is_slow=True
    ),
    "10,000 texts of 1,000 characters": Case(
        "/embed", lambda: {"inputs": [text(1000)] * 10_000}, is_slow=True
    ),
    "28 MB of documents, returned": Case(
        "/v1/rerank",
        lambda: {"query": "one", "documents": [text(4 * 10**6)] * 7, "truncation": True},
        is_slow=True,
    ),
}
