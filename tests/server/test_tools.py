"""Tool calls, thinking and formats over the wire, in each model family's own spelling."""

import json

import anthropic
import jsonschema
import pytest

from tests.support import tiny
from tests.support.crashes import streams
from tests.support.server import serving
from tests.support.tool_models import FORMATS, NAMED, SCHEMA, THINK, THINK_END, TOOLS, write_tool_model

QUESTION = [{"role": "user", "content": "Think"}]
QUOTED = {"type": "grammar", "syntax": "lark", "definition": 'start: "\\"" /[é\\\\]/ LF\n%import common.LF'}


@pytest.fixture(scope="module", params=FORMATS)
def server(request, tmp_path_factory):
    with serving(write_tool_model(tmp_path_factory.mktemp("tools"), request.param)) as started:
        started.format = request.param
        yield started


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    with serving(write_tool_model(tmp_path_factory.mktemp("thinker"), "hermes")) as started:
        yield started


def ask(server, **body):
    body = {"tools": TOOLS, "seed": 0, "temperature": 2, "max_tokens": 900, "reasoning_effort": "none"} | body
    return server.chat(body.pop("messages", QUESTION), **body)["choices"]


def validate(call):
    jsonschema.validate(json.loads(call["arguments"]), SCHEMA if call["name"] == "weather" else {"const": {}})


def called(choice):
    calls = [call["function"] for call in choice["message"].get("tool_calls", [])]
    for call in calls:
        validate(call)
    return [call["name"] for call in calls]


def test_tool_choice_is_obeyed(server):
    required = [
        choice for choice in ask(server, tool_choice="required", n=24) if choice["finish_reason"] != "length"
    ]
    assert {choice["finish_reason"] for choice in required} == {"tool_calls"}
    assert {name for choice in required for name in called(choice)} == {"weather", "time"}
    assert {choice["message"]["content"] for choice in required} == {None}
    assert all(
        len(called(choice)) == 1
        for choice in ask(server, tool_choice="required", parallel_tool_calls=False, n=8)
    )
    assert all(called(choice) == ["weather"] for choice in ask(server, tool_choice=NAMED, n=8))
    plain = ask(server, tools=None, max_tokens=9)
    assert ask(server, tool_choice="none", max_tokens=9) == ask(server, tools=[], max_tokens=9) == plain


def test_parallel_calls_stream_as_they_come_whole_and_go_back_in(server):
    whole = next(
        choice
        for choice in ask(server, tool_choice="required", n=48)
        if choice["finish_reason"] == "tool_calls" and len(called(choice)) > 1
    )
    body = {
        "messages": QUESTION,
        "tools": TOOLS,
        "tool_choice": "required",
        "seed": whole["seed"],
        "temperature": 2,
        "reasoning_effort": "none",
    }
    chunks = [chunk["choices"][0] for chunk in server.stream("/v1/chat/completions", **body)]
    calls = []
    for delta in (delta for chunk in chunks for delta in chunk["delta"].get("tool_calls", [])):
        if "id" in delta:
            assert delta.pop("index") == len(calls)
            calls.append(delta)
        else:
            calls[delta["index"]]["function"]["arguments"] += delta["function"]["arguments"]
    assert calls == whole["message"]["tool_calls"] and len({call["id"] for call in calls}) == len(calls)
    assert chunks[-1]["finish_reason"] == "tool_calls" and not any(
        chunk["delta"]["content"] for chunk in chunks
    )

    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": f"result {i}"} for i, call in enumerate(calls)
    ]
    ids = server.post("/tokenize", messages=[*QUESTION, whole["message"], *results], tools=TOOLS)["tokens"]
    prompt = server.post("/detokenize", tokens=ids)["prompt"]
    assert prompt.count('"arguments": {') >= len(calls) and "result 1" in prompt and '"enum"' in prompt


def test_a_call_that_is_cut_leaves_no_markup_on_any_route(server):
    for count in (1, 3, 8, 20):
        body = {"max_tokens": count, "seed": 0, "chat_template_kwargs": {"enable_thinking": False}}
        chat = body | {"messages": QUESTION, "tools": TOOLS, "tool_choice": NAMED}
        (choice,) = server.post("/v1/chat/completions", **chat)["choices"]
        assert choice["finish_reason"] == "length" and not choice["message"]["content"]
        chunks = server.stream("/v1/chat/completions", **chat)
        assert not any(chunk["choices"][0]["delta"].get("content") for chunk in chunks)
        tools = {"tools": [{"name": "weather", "input_schema": SCHEMA}], "tool_choice": {"type": "any"}}
        blocks = server.post("/v1/messages", messages=QUESTION, **body, **tools)["content"]
        assert not any(block.get("text") for block in blocks)


def beginning_a_call(server):
    """Settings under which the model soon writes its format's marker, though nothing requires a call."""
    if server.format != "generic":
        return {"logit_bias": {tiny.TOKENS: 15}}
    # Its marker is no token. Favour the marker's letters, and forbid every wrong one after a start of it.
    marker = "<tool_call>"
    letters = sorted(set(marker))
    wrong = [
        marker[:at] + letter for at in range(1, len(marker)) for letter in letters if letter != marker[at]
    ]
    tokens = [server.post("/tokenize", prompt=letter)["tokens"][0] for letter in letters]
    return {"logit_bias": dict.fromkeys(tokens, 15), "bad_words": wrong}


def test_under_auto_a_strict_tool_is_enforced_once_the_model_begins_a_call(server):
    settings = beginning_a_call(server) | {"n": 24, "max_tokens": 200}
    calls = [
        call["function"]
        for choice in ask(server, **settings)
        # The last call of an answer that was cut off may be incomplete.
        for call in choice["message"].get("tool_calls", [])[
            : -1 if choice["finish_reason"] == "length" else None
        ]
    ]
    assert calls
    for call in calls:
        validate(call)
    choices = ask(server, **settings, parallel_tool_calls=False)
    assert any(called(choice) for choice in choices if choice["finish_reason"] != "length")
    loose = [{"function": tool["function"] | {"strict": False}} for tool in TOOLS]
    assert not any("tool_calls" in choice["message"] for choice in ask(server, **settings, tools=loose))


def test_under_auto_a_custom_tools_text_is_held_to_its_grammar(server):
    tool = {"type": "custom", "custom": {"name": "f", "format": {"type": "grammar", "grammar": QUOTED}}}
    choices = ask(
        server, **beginning_a_call(server), tools=[tool], n=12, max_tokens=90, parallel_tool_calls=False
    )
    calls = [
        choice["message"]["tool_calls"][0] for choice in choices if choice["finish_reason"] == "tool_calls"
    ]
    assert calls and {call["custom"]["input"] for call in calls} <= {'"é\n', '"\\\n'}


def test_under_auto_a_reply_is_a_call_or_fits_the_format(server):
    answers = ask(
        server,
        response_format={"type": "json_schema", "json_schema": {"schema": {"enum": [7]}}},
        parallel_tool_calls=False,
        n=24,
    )
    assert {choice["message"]["content"] for choice in answers} == {None, "7"}


def test_a_call_that_is_cut_off_ends_with_length(server):
    length = len(ask(server, tool_choice=NAMED, return_token_ids=True)[0]["token_ids"])
    assert ask(server, tool_choice=NAMED, max_tokens=length - 4)[0]["finish_reason"] == "length"


def test_thinking_is_kept_apart_from_the_answer_and_its_format(thinker):
    body = {"logit_bias": {THINK: 100, THINK_END: 7}, "reasoning_effort": None, "n": 6}
    for more in ({"tools": None, "guided_choice": ["yes"]}, {"tool_choice": NAMED}):
        choices = ask(thinker, **body, **more)
        assert all(
            choice["message"]["content"] == "yes" or called(choice) == ["weather"] for choice in choices
        )
        assert any(choice["message"].get("reasoning_content") for choice in choices)
    quiet = ask(
        thinker, **body, tools=None, guided_choice=["yes"], chat_template_kwargs={"enable_thinking": False}
    )
    assert all(choice["message"] == {"role": "assistant", "content": "yes"} for choice in quiet)


def test_three_protocols_give_one_reply_streamed_or_not(thinker):
    flat, kinds = [{"type": "function", **tool["function"]} for tool in TOOLS], set()
    tools = [
        {"name": tool["name"], "input_schema": tool.get("parameters", {}), "strict": True} for tool in flat
    ]
    client = anthropic.Anthropic(base_url=thinker.url, api_key="unused", max_retries=0)
    for choice in ask(thinker, tool_choice="required", reasoning_effort=None, n=10, max_tokens=2000):
        message, extra = (
            choice["message"],
            {"extra_body": {"seed": choice["seed"], "temperature": 2}, "model": "gpt-4o"},
        )
        if choice["finish_reason"] == "length":
            continue
        calls = [(call["id"], json.loads(call["function"]["arguments"])) for call in message["tool_calls"]]
        expected = ([message["reasoning_content"]] if "reasoning_content" in message else []) + calls
        kinds |= set(map(type, expected))

        body = {"input": QUESTION, "tools": flat, "tool_choice": "required", **extra}
        with thinker.client.responses.stream(**body) as stream:
            for response in (stream.get_final_response(), thinker.client.responses.create(**body)):
                assert [
                    item.content[0].text
                    if item.type == "reasoning"
                    else (item.call_id, json.loads(item.arguments))
                    for item in response.output
                ] == expected
        body = {
            "messages": QUESTION,
            "tools": tools,
            "tool_choice": {"type": "any"},
            "thinking": {"type": "adaptive"},
            "max_tokens": 2000,
            **extra,
        }
        with client.messages.stream(**body) as stream:
            for reply in (stream.get_final_message(), client.messages.create(**body)):
                assert [
                    block.thinking if block.type == "thinking" else (block.id, block.input)
                    for block in reply.content
                ] == expected
                assert reply.stop_reason == "tool_use"
    assert kinds == {str, tuple}


def test_every_protocol_takes_a_format(tiny_server):
    schema, post = {"const": {"a": [1]}}, tiny_server.post
    chat = [
        {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}},
        {"structured_outputs": {"json": json.dumps(schema)}},
        {"guided_regex": r'\{"a":\[1\]\}'},
    ]
    texts = [tiny_server.chat("a", **body)["choices"][0]["message"]["content"] for body in chat]
    guide = {"guided_decoding_guide_type": "json_schema", "guided_decoding_guide": json.dumps(schema)}
    texts += [
        tiny_server.complete(prompt="a", guided_json=schema)["choices"][0]["text"],
        post("/generate", inputs="a", parameters={"grammar": {"type": "json", "value": schema}})[
            "generated_text"
        ],
        post(
            "/v2/models/ensemble/generate",
            text_input="a",
            max_tokens=30,
            end_id=tiny.END,
            exclude_input_in_output=True,
            **guide,
        )["text_output"],
        post("/v1/responses", input="a", text={"format": {"type": "json_schema", "schema": schema}})[
            "output"
        ][0]["content"][0]["text"],
        post(
            "/v1/messages",
            messages=QUESTION,
            max_tokens=30,
            output_config={"format": {"type": "json_schema", "schema": schema}},
        )["content"][0]["text"],
    ]
    assert all(json.loads(text) == {"a": [1]} for text in texts)
    assert (
        tiny_server.chat("a", response_format={"type": "json_object"}, max_tokens=1)["choices"][0]["message"][
            "content"
        ]
        == "{"
    )


def test_a_format_outlives_a_crash(tiny_model):
    bodies = [
        {"prompt": "one", "seed": seed, "n": 2, "max_tokens": 1500, "guided_regex": "([a-z]{3} [0-9],){400}"}
        for seed in range(2)
    ]
    with serving(tiny_model, "--speculate", "ngram") as server:
        assert streams(server, bodies=bodies) == streams(server, lambda: server.worker().kill(), bodies)
        assert server.metrics()["elinvar_worker_restarts_total"] == 1


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        (
            "chat/completions",
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 3}}}},
            "response_format is invalid",
        ),
        ("chat/completions", {"response_format": {"type": "json_schema"}}, "response_format must"),
        ("chat/completions", {"guided_regex": "a", "guided_choice": ["a"]}, "cannot be combined"),
        ("chat/completions", {"tools": TOOLS * 2}, "two tools with one name"),
        ("chat/completions", {"tools": TOOLS[1:], "tool_choice": NAMED}, "not among the tools"),
        ("chat/completions", {"tool_choice": "required"}, "no tools"),
        ("chat/completions", {"tools": [{"function": {"name": "a b"}}]}, "tools[0] needs a name"),
        (
            "chat/completions",
            {"tools": [{"function": {"name": "f", "strict": True, "parameters": {"not": {}}}}]},
            "tools (f) is invalid",
        ),
        (
            "chat/completions",
            {"tools": [{"type": "custom", "name": "f", "format": {"type": "grammar"}}]},
            "tools[0].format must",
        ),
        (
            "responses",
            {"tools": [{"type": "custom", "name": "f", "format": QUOTED | {"definition": "start: absent"}}]},
            "tools (f) has a grammar that is invalid",
        ),
        ("chat/completions", {"messages": [{"role": "assistant", "tool_calls": [3]}]}, "tool_calls must"),
        ("responses", {"previous_response_id": "resp_1"}, "not found"),
        ("responses", {"input": []}, "input must"),
        ("messages", {"max_tokens": -2}, "max_tokens"),
        ("embeddings", {}, "needs an embedder"),
        ("audio/speech", {}, "audio"),
    ],
)
def test_refusals_name_their_cause(tiny_server, path, body, words):
    response = tiny_server.http.post(
        f"/v1/{path}", json={"messages": QUESTION, "input": "a", "max_tokens": 5} | body
    )
    assert response.status_code == 400 and words in response.json()["error"]["message"]
