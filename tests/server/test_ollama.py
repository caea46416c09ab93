"""Ollama's chat and generate on the wire, held to the bits of the OpenAI routes."""

import json
import re

import pytest

from elinvar.frontend.answers import Sample
from elinvar.frontend.chat_request import ChatRequest
from elinvar.request.events import Event
from elinvar.request.request import Request
from elinvar.sampling.params import SamplingParams
from elinvar.server.preparation.left_out import LeftOut
from elinvar.server.protocols.ollama.history import Message, chat_messages
from elinvar.server.protocols.ollama.replies import json_line
from elinvar.server.protocols.ollama.whole_calls import DeltaBuilder
from elinvar.text.chat.formats.hermes import Hermes
from elinvar.text.chat.reply import ReplySpec
from elinvar.text.chat.tools import Tool
from tests.support.server import lines_of, wait_until

QUESTION = [{"role": "user", "content": "one"}]
SHORT = {"seed": 1, "num_predict": 24}
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}


def lines(server, path, **body):
    """As curl sends it, without a JSON content type."""
    headers = {"content-type": "application/x-www-form-urlencoded"}
    with server.http.stream("POST", path, content=json.dumps(body), headers=headers) as response:
        assert (response.status_code, response.headers["content-type"]) == (200, "application/x-ndjson")
        return [json.loads(line) for line in lines_of(response)]


def chat(server, messages=QUESTION, options=None, **body):
    return server.post("/api/chat", messages=messages, stream=False, options=SHORT | (options or {}), **body)


def generate(server, **body):
    return server.post("/api/generate", stream=False, options=SHORT, **body)


@pytest.mark.parametrize(
    ("options", "fields"),
    [
        ({}, {}),
        ({"temperature": 0.7, "top_k": 40.0, "top_p": 0.9, "min_p": 0.01, "typical_p": 0.95}, None),
        ({"presence_penalty": 1, "frequency_penalty": 0.5, "repeat_penalty": 1.3, "stop": ["e", ""]}, None),
        ({"repeat_penalty": 2, "repeat_last_n": 4096}, {"repetition_penalty": 2}),
        ({"repeat_penalty": 2, "presence_penalty": 2, "repeat_last_n": 0}, {}),
        ({"repeat_last_n": 64, "mirostat": 0, "tfs_z": 1.0, "top_k": None, "num_gpu": 9, "num_ctx": 2}, {}),
    ],
)
def test_options_give_the_bits_of_chat_completions(tiny_server, options, fields):
    scored = {"logprobs": True, "top_logprobs": 2}
    expected = tiny_server.chat(
        QUESTION, seed=1, max_tokens=24, **scored, **(options if fields is None else fields)
    )
    (choice,) = expected["choices"]
    found = chat(tiny_server, options=options, **scored)
    assert found["message"] == choice["message"]
    assert found["logprobs"] == choice["logprobs"]["content"]
    assert found["done_reason"] == choice["finish_reason"]
    assert found["prompt_eval_count"] == expected["usage"]["prompt_tokens"]
    assert found["eval_count"] == expected["usage"]["completion_tokens"]


def test_a_stream_is_the_default_and_adds_up_to_the_whole(tiny_server):
    whole = generate(tiny_server, prompt="one", logprobs=True)
    *parts, last = lines(
        tiny_server, "/api/generate", model="tiny:latest", prompt="one", logprobs=True, options=SHORT
    )
    assert "".join(part["response"] for part in parts) == whole["response"]
    assert [score for part in parts for score in part["logprobs"]] == whole["logprobs"]
    assert {(part["model"], part["done"]) for part in parts} == {("tiny:latest", False)}
    assert (last["done"], last["response"], last["context"]) == (True, "", whole["context"])
    assert last["eval_count"] == len(parts)
    stages = [last[f"{stage}_duration"] for stage in ("load", "prompt_eval", "eval")]
    assert min(stages) > 0 and sum(stages) <= last["total_duration"]


def test_a_random_seed_is_reported_and_repeats_the_answer(tiny_server):
    first = chat(tiny_server, options={"seed": -1})
    assert chat(tiny_server, options={"seed": first["seed"]})["message"] == first["message"]
    assert chat(tiny_server, options={"seed": -1})["seed"] != first["seed"]


def test_formats_are_those_of_chat_completions(tiny_server):
    for given, asked in [
        ("json", {"type": "json_object"}),
        (SCHEMA, {"type": "json_schema", "schema": SCHEMA}),
    ]:
        expected = tiny_server.chat(QUESTION, seed=1, max_tokens=24, response_format=asked)["choices"][0]
        assert chat(tiny_server, format=given)["message"] == expected["message"]
    assert chat(tiny_server, format="")["message"] == chat(tiny_server)["message"]


def test_generate_is_a_chat_unless_it_is_raw(tiny_server):
    system = [{"role": "system", "content": "two"}]
    templated = generate(tiny_server, prompt="one", system="two")
    assert templated["response"] == chat(tiny_server, system + QUESTION)["message"]["content"]
    continued = tiny_server.complete(prompt="one", seed=1, max_tokens=24)["choices"][0]["text"]
    raw = generate(tiny_server, prompt="one", raw=True)
    assert raw["response"] == continued and "context" not in raw
    assert generate(tiny_server, prompt="one", template="{{ .Prompt }}")["response"] == continued


def test_a_context_goes_before_the_next_prompt(tiny_server):
    first = generate(tiny_server, prompt="one")
    assert len(first["context"]) == first["prompt_eval_count"] + first["eval_count"]
    second = generate(tiny_server, prompt="two", context=first["context"])
    own = tiny_server.post("/tokenize", messages=[{"role": "user", "content": "two"}])["tokens"]
    assert second["context"][: second["prompt_eval_count"]] == first["context"] + own


def test_an_assistants_last_text_is_continued(tiny_server):
    begun = [*QUESTION, {"role": "Assistant", "content": "the"}]
    expected = tiny_server.chat(
        [*QUESTION, {"role": "assistant", "content": "the"}],
        seed=1,
        max_tokens=24,
        continue_final_message=True,
    )
    assert chat(tiny_server, begun)["message"] == expected["choices"][0]["message"]
    assert chat(tiny_server, [*QUESTION, {"role": "assistant"}])["message"] == chat(tiny_server)["message"]


@pytest.mark.parametrize(
    ("path", "body", "reason"),
    [
        ("/api/chat", {"messages": [], "keep_alive": "10m"}, "load"),
        ("/api/chat", {"keep_alive": 0}, "unload"),
        ("/api/generate", {"prompt": "", "keep_alive": -1}, "load"),
        ("/api/generate", {"keep_alive": "0s"}, "unload"),
    ],
)
def test_a_request_without_input_only_loads_or_unloads(tiny_server, path, body, reason):
    reply = tiny_server.post(path, **body)
    assert (reply["done"], reply["done_reason"]) == (True, reason) and "eval_count" not in reply


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("chat", {"options": {"mirostat": 2}}, "options.mirostat is not supported"),
        ("chat", {"options": {"repeat_penalty": 1.1, "repeat_last_n": 64}}, "options.repeat_last_n is not"),
        ("chat", {"options": {"repeat_penalty": 1.1, "penalize_newline": False}}, "options.penalize_newline"),
        ("chat", {"options": {"repeat_penalty": "high"}}, "options.repeat_penalty must be a number"),
        ("chat", {"options": {"num_predict": 1.5}}, "options.num_predict must be an integer"),
        ("chat", {"format": "yaml"}, 'format must be "json" or'),
        ("chat", {"format": {"type": "nothing"}}, "format "),
        ("chat", {"think": True}, "think .* does not support thinking"),
        ("chat", {"think": 1}, "think must be true, false"),
        ("chat", {"top_logprobs": 2}, "top_logprobs needs logprobs"),
        ("chat", {"messages": [QUESTION[0] | {"images": ["YQ=="]}]}, r"messages\[0\].content has image"),
        (
            "chat",
            {"messages": [{"role": "user", "content": "a" * 5000}], "truncate": True},
            r"the input length exceeds the context length: messages has 50\d\d tokens, .* 4096",
        ),
        ("generate", {"prompt": "a" * 5000}, r"the input .*: prompt has 50\d\d tokens, .* 4096"),
        ("generate", {"images": ["YQ=="]}, "images are not supported"),
        ("generate", {"template": "[INST] {{ .Prompt }}"}, "template is not supported"),
        ("generate", {"raw": True, "system": "two"}, "system cannot be combined with raw"),
        ("generate", {"suffix": "two"}, "suffix is not supported by this model"),
        ("generate", {"context": [10**6]}, "context "),
        ("embed", {"input": "one"}, "model 'owner/tiny' is a text generator"),
    ],
)
def test_what_is_not_obeyed_is_refused_by_name(tiny_server, path, body, cause):
    usual = {"chat": {"messages": QUESTION}, "generate": {"prompt": "one"}}.get(path, {})
    response = tiny_server.http.post(f"/api/{path}", json=usual | body)
    assert response.status_code == 400 and re.match(cause, response.json()["error"]), response.text


def test_another_name_is_not_found(tiny_server):
    response = tiny_server.http.post("/api/chat", json={"model": "a:3b"})
    assert response.status_code == 404 and "'owner/tiny' is" in response.json()["error"]


def test_what_has_no_effect_is_logged(tiny_server):
    chat(tiny_server, options={"num_ctx": 2, "temprature": 0}, max_tokens=1)
    wait_until(
        lambda: re.search(r"left out.*max_tokens.*options.num_ctx.*options.temprature", tiny_server.log())
    )


def test_no_character_can_end_a_line_early():
    text = "a\x85b\u2028c\u2029d\n"
    (line,) = b"".join(json_line({"response": text})).decode().splitlines()
    assert json.loads(line) == {"response": text}


def test_results_find_their_calls_by_id_by_tool_or_by_order():
    calls = [{"function": {"name": name, "arguments": {}}} for name in ("f", "g", "g", "h")]
    calls[2]["id"] = "own"
    results = [{"tool_call_id": "own"}, {"tool_name": "g"}, {}, {"tool_call_id": "unknown"}]
    given = [{"role": "assistant", "tool_calls": calls}, *({"role": "tool"} | each for each in results)]
    asking, *answers = chat_messages(LeftOut(), [Message.model_validate(each) for each in given])
    ids = [call["id"] for call in asking["tool_calls"]]
    assert [ids.index(answer["tool_call_id"]) for answer in answers] == [2, 1, 0, 3]


@pytest.mark.parametrize(
    ("arguments", "reason", "expected", "text"),
    [
        (
            '{\n"a": 1.10, "b": 99999999999999999999}}</tool_call>',
            "stop",
            [b'{"a":1.10,"b":99999999999999999999}'],
            "",
        ),
        ('{"a": "hal', "length", [], ""),
        ('{"a": yes}}</tool_call>', "stop", [], '{"name": "f", "arguments": {"a": yes}}'),
    ],
)
def test_only_a_whole_call_is_a_call(arguments, reason, expected, text):
    request = Request(prompt=(5,), params=SamplingParams(), seed=0, allow_empty=True)
    spec = ReplySpec(calls=Hermes(), tools={"f": Tool("f", None, {}, False)})
    event = Event(
        index=0, seed=0, text='<tool_call>{"name": "f", "arguments": ' + arguments, finish_reason=reason
    )
    sample = Sample(0, has_logprobs=False)
    sample.count(event)
    sample.keep(event)
    delta = DeltaBuilder(ChatRequest(request, spec)).push(sample)
    assert ([bytes(call["function"]["arguments"]) for call in delta.calls], delta.text) == (expected, text)
