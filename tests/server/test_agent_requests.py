"""Requests in the shapes that Codex, Claude Code, opencode and the AI SDK send, answered by a scripted model.

`real_agents.py` runs the agents themselves.
"""

import json
import re

import anthropic
import openai
import pytest

from tests.support.scripted import DEFAULT_REPLY, call, write_scripted_model
from tests.support.server import lines_of, serving, wait_until

CONTEXT = 4096
PATCH = 'add "é"\nend'
SCRIPT = {
    "[run]": ["I will look.", *call("run", cmd="ls")],
    "[note]": call("mcp__notes__find", word="gears"),
    "[patch]": call("patch", input=PATCH),
    "[search]": call("tool_search", query="notes"),
    "[mixed]": ["<think>", "Hm, a metal.", "</think>", "\n\nIron", " is", " one.", *call("run", cmd="pwd")],
    "gears.txt": "There is one file.",
}


def parameters(name):
    return {"type": "object", "properties": {name: {"type": "string"}}, "required": [name]}


def function(name, parameter, **more):
    return {"type": "function", "name": name, "strict": False, "parameters": parameters(parameter), **more}


RUN = function("run", "cmd")
NOTES = {
    "type": "namespace",
    "name": "mcp__notes",
    "description": "A notebook.",
    "tools": [function("find", "word")],
}
PATCHER = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "add " /.+/ "\\nend"'},
}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": parameters("query")}
IMAGE_URL = "data:image/png;base64,AAAA"
IMAGE_NOTE = "[image left out: this model cannot read it]"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = write_scripted_model(tmp_path_factory.mktemp("scripted"), SCRIPT, CONTEXT)
    flags = ["--log-prompts", "--log-format", "json", "--keep-alive-seconds", 0.1, "--max-stored-mb", 1]
    with serving(model, *flags, "--threads", 1, "--max-num-seqs", 1, "--max-queued-requests", 0) as server:
        yield server


def logged(server, message):
    lines = (json.loads(line) for line in server.log().split("\n")[:-1] if line.startswith("{"))
    return [line for line in lines if line["message"] == message]


def prompt_of(server, reply):
    (line,) = wait_until(lambda: [each for each in logged(server, "request") if each["id"] == reply["id"]])
    return "".join(line["prompt"])


def was_left_out(server, what):
    return wait_until(lambda: any(what in line["what"] for line in logged(server, "left out")), 10)


def events_of(response):
    assert response.status_code == 200, response.read()
    return (json.loads(line[6:]) for line in lines_of(response) if line.startswith("data: "))


def stream(server, path, body):
    with server.http.stream("POST", path, json=body | {"stream": True}) as response:
        return list(events_of(response))


def refusal(server, path, body, status=400):
    response = server.http.post(path, json=body)
    assert response.status_code == status, response.text
    return response.json()["error"]


# Codex


def said(role, text):
    return {"type": "message", "id": "msg_1", "role": role, "content": [{"type": "input_text", "text": text}]}


def codex_body(*items, **changes):
    return {
        "model": "gpt-5.5",
        "input": [said("developer", "Be brief."), *items],
        "tools": [RUN, NOTES, PATCHER, {"type": "web_search", "external_web_access": False}],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"effort": "medium", "summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "k",
        "text": {"verbosity": "low"},
        "client_metadata": {"turn_id": "1"},
    } | changes


def codex(server, *items, **changes):
    """The response, whose items are those that Codex takes from the stream."""
    events = stream(server, "/v1/responses", codex_body(*items, **changes))
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[-1]["type"] == "response.completed", events[-1]
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    return events[-1]["response"]


def result_of(item, output):
    return {"type": f"{item['type']}_output", "call_id": item["call_id"], "output": output}


def text_of(response):
    return response["output"][-1]["content"][0]["text"]


def test_a_namespace_is_flattened_and_hosted_tools_are_left_out(server):
    question = said("user", "[note]")
    first = codex(server, question)
    (item,) = first["output"]
    assert (item["type"], item["namespace"], item["name"]) == ("function_call", "mcp__notes", "find")
    prompt = prompt_of(server, first)
    assert "A notebook." in prompt and "web_search" not in prompt
    assert was_left_out(server, "hosted tool web_search") and was_left_out(server, "text.verbosity")

    without_namespace = {name: value for name, value in item.items() if name != "namespace"}
    for sent in (item, without_namespace):
        second = codex(server, question, sent, result_of(item, "gears.txt"))
        assert text_of(second) == "There is one file."
        assert '{"name": "mcp__notes__find", "arguments": {"word": "gears"}}' in prompt_of(server, second)


def test_a_custom_tool_gets_its_text(server):
    question = said("user", "[patch]")
    events = stream(server, "/v1/responses", codex_body(question))
    (item,) = events[-1]["response"]["output"]
    assert (item["type"], item["name"], item["input"]) == ("custom_tool_call", "patch", PATCH)
    deltas = [event["delta"] for event in events if event["type"] == "response.custom_tool_call_input.delta"]
    assert "".join(deltas) == PATCH
    second = codex(server, question, item, result_of(item, "gears.txt"))
    assert json.dumps({"input": PATCH}, ensure_ascii=False) in prompt_of(server, second)


def test_a_custom_tool_is_held_to_its_grammar(tiny_server):
    tool = PATCHER | {"format": {"type": "grammar", "syntax": "regex", "definition": 'a"[0-9]{3}\n'}}
    body = {"input": "one", "tools": [tool], "tool_choice": {"type": "custom", "name": "patch"}, "seed": 1}
    (item,) = tiny_server.post("/v1/responses", **body, max_output_tokens=200)["output"]
    assert re.fullmatch('a"[0-9]{3}\n', item["input"])


def test_a_search_loads_deferred_tools(server):
    deferred = NOTES | {"tools": [function("find", "word", defer_loading=True)]}
    question = said("user", "[search]")
    first = codex(server, question, tools=[SEARCH, deferred])
    (item,) = first["output"]
    assert (item["type"], item["execution"]) == ("tool_search_call", "client")
    assert item["arguments"] == {"query": "notes"} and "find" not in prompt_of(server, first)
    found = {"type": "tool_search_output", "call_id": item["call_id"], "tools": [deferred]}
    second = codex(server, question, item, found, said("user", "[note]"), tools=[SEARCH, deferred])
    assert second["output"][0]["namespace"] == "mcp__notes"


def test_tools_may_come_as_an_item(server):
    own = {"type": "namespace", "name": "functions", "tools": [PATCHER]}
    item = {"type": "additional_tools", "role": "developer", "tools": [own, NOTES]}
    (called,) = codex(server, item, said("user", "[patch]"), tools=None, parallel_tool_calls=False)["output"]
    assert (called["namespace"], called["name"], called["input"]) == ("functions", "patch", PATCH)


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "find"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "find"}]},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "namespace", "name": "mcp__notes"}]},
    ],
)
def test_a_choice_reaches_into_a_namespace(tiny_server, choice):
    body = codex_body(said("user", "one"), tool_choice=choice, max_output_tokens=70, seed=1)
    assert {item["namespace"] for item in tiny_server.post("/v1/responses", **body)["output"]} == {
        "mcp__notes"
    }


def test_unreadable_items_become_notes(server):
    viewed = {"type": "function_call", "call_id": "c", "name": "run", "arguments": "{}"}
    files = [
        {"type": "input_file", "filename": "a.txt", "file_data": "data:text/plain;base64,T2lsIGl0Lg=="},
        {"type": "input_file", "filename": "a.pdf", "file_data": "data:application/pdf;base64,AAAA"},
    ]
    response = codex(
        server,
        {"role": "user", "content": files},
        {"type": "web_search_call", "status": "completed"},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "I decline."}]},
        {"type": "compaction", "encrypted_content": "x"},
        {"type": "function_call_output", "name": "timer", "output": "It rang."},
        viewed,
        result_of(viewed, [{"type": "input_image", "image_url": IMAGE_URL}]),
    )
    prompt = prompt_of(server, response)
    for text in ("a.txt\nOil it.", "[file left", "[web_search_call left", "I decline.", "[compaction left"):
        assert text in prompt
    assert "timer: It rang." in prompt
    assert f"tool\n{IMAGE_NOTE}" in prompt and was_left_out(server, "image")


def test_silences_are_filled_with_events_that_change_nothing(server):
    """Codex's idle timer counts only events."""
    with server.paused(), server.client.responses.stream(model="gpt-5", input="Hi") as events:
        assert [next(events).type for _ in range(4)] == ["response.created"] + ["response.in_progress"] * 3
    wait_until(server.is_idle)
    endless = {"logit_bias": {"70": 100}, "max_tokens": CONTEXT}
    with server.client.responses.stream(model="gpt-5", input="Hi", extra_body=endless) as events:
        deltas = (event for event in events if event.type == "response.output_text.delta")
        text = next(deltas).delta
        with server.paused():
            while (event := next(deltas)).delta:
                text += event.delta
        assert event.snapshot == text
    wait_until(server.is_idle)


# The AI SDK, and stored responses


def test_the_ai_sdk_refers_to_earlier_items(server):
    question = {"role": "user", "content": [{"type": "input_text", "text": "[run]"}]}
    first = server.post("/v1/responses", input=[question], tools=[RUN])
    text, called = first["output"]
    result = result_of(called, "gears.txt")
    references = [{"type": "item_reference", "id": text["id"]}, {"id": called["id"]}]
    bodies = [
        {"input": [question, text, called, result]},
        {"input": [question, *references, result]},
        {"input": [result], "previous_response_id": first["id"]},
    ]
    replies = [server.post("/v1/responses", tools=[RUN], **body) for body in bodies]
    assert {text_of(reply) for reply in replies} == {"There is one file."}
    assert len({prompt_of(server, reply) for reply in replies}) == 1


def test_a_continued_conversation_has_the_bits_of_a_whole_one(tiny_server):
    responses = tiny_server.client.responses
    settings = {"model": "gpt-5", "max_output_tokens": 12, "top_logprobs": 2, "extra_body": {"seed": 5}}
    picture = [{"type": "input_image", "image_url": IMAGE_URL, "detail": "auto"}]
    history, previous = [], None
    for content in ("one", picture, "two"):
        question = {"role": "user", "content": content}
        history.append(question)
        whole = responses.create(input=history, store=False, **settings)
        continued = responses.create(input=[question], previous_response_id=previous, **settings)
        assert continued.output[0].content == whole.output[0].content
        assert whole.output[0].content[0].logprobs
        if previous:
            responses.delete(previous)
        history += whole.output
        previous = continued.id


def test_instructions_are_not_carried_over(server):
    first = server.post("/v1/responses", input="Hi", instructions="Be brief.")
    second = server.post("/v1/responses", input="And?", previous_response_id=first["id"])
    assert "Be brief." not in prompt_of(server, second) and DEFAULT_REPLY in prompt_of(server, second)


def test_a_response_can_be_read_listed_and_deleted(server):
    responses = server.client.responses
    items = [{"role": "user", "content": str(number)} for number in range(5)]
    with responses.stream(model="gpt-5", input=items, metadata={"a": "b"}) as events:
        created = events.get_final_response()
    stored = responses.retrieve(created.id)
    assert (stored.output_text, stored.usage, stored.metadata) == (DEFAULT_REPLY, created.usage, {"a": "b"})

    listed = list(responses.input_items.list(created.id, limit=2))
    assert [item.content[0].text for item in listed] == list("43210")
    again = server.post("/v1/responses", input=[{"id": item.id} for item in reversed(listed)])
    assert prompt_of(server, again) == prompt_of(server, {"id": created.id})
    counted = responses.input_tokens.count(model="gpt-5", input=items)
    assert counted.input_tokens == created.usage.input_tokens

    responses.delete(created.id)
    for action in (responses.retrieve, responses.delete, responses.input_items.list):
        with pytest.raises(openai.NotFoundError, match=f"Response with id '{created.id}' not found"):
            action(created.id)
    reference = {"type": "item_reference", "id": created.output[0].id}
    assert "Item with id" in refusal(server, "/v1/responses", {"input": [reference]}, 404)["message"]


def test_the_store_is_bounded(server):
    def create(size, **body):
        return server.post("/v1/responses", input="Hi", metadata={"a": "a" * size}, **body)

    def is_stored(response):
        return server.http.get(f"/v1/responses/{response['id']}").status_code == 200

    for unstored in (create(1, store=False), create(130_000)):
        assert unstored["store"] is False and not is_stored(unstored)
    used, unused = create(1), create(1)
    for _ in range(9):
        assert create(120_000)["store"] and is_stored(used)
    for missing in (unused["id"], "resp_1"):
        error = refusal(server, "/v1/responses", {"input": "Hi", "previous_response_id": missing})
        assert (error["code"], error["param"]) == ("previous_response_not_found", "previous_response_id")


def test_logprobs_are_those_of_the_text(server):
    body = {
        "input": "[mixed]",
        "tools": [RUN],
        "include": ["message.output_text.logprobs"],
        "top_logprobs": 2,
    }
    whole = server.post("/v1/responses", **body)
    assert [item["type"] for item in whole["output"]] == ["reasoning", "message", "function_call"]
    (part,) = whole["output"][1]["content"]
    assert [score["token"] for score in part["logprobs"]] == ["\n\nIron", " is", " one."]
    assert all(len(score["top_logprobs"]) == 2 for score in part["logprobs"])
    events = stream(server, "/v1/responses", body)
    deltas = [event for event in events if event["type"] == "response.output_text.delta"]
    assert [score for event in deltas for score in event["logprobs"]] == part["logprobs"]
    assert events[-1]["response"]["output"][1]["content"] == [part]


def test_truncation_drops_the_oldest_turns(server):
    items = [said("developer", "Be brief.")]
    for number in range(10):
        items += [said("user", f"Question {number}" + "." * 500), said("assistant", f"Answer {number}")]
    items.append(said("user", "And?"))
    prompt = prompt_of(server, server.post("/v1/responses", input=items, truncation="auto"))
    assert prompt.startswith("<|start|>system\nBe brief.<|end|><|start|>user\nQuestion 5")
    assert was_left_out(server, "oldest messages")


def test_sampling_fields_are_those_of_chat_completions(tiny_server):
    messages = [{"role": "user", "content": "one"}]
    settings = {"seed": 3, "max_tokens": 30, "min_p": 0.2, "presence_penalty": 1, "logit_bias": {"70": 3}}
    expected = tiny_server.chat(messages, **settings)["choices"][0]["message"]["content"]
    assert text_of(tiny_server.post("/v1/responses", input=messages, **settings)) == expected
    assert tiny_server.post("/v1/messages", messages=messages, **settings)["content"][0]["text"] == expected


# Claude Code


def text_block(text):
    return {"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}


def claude_body(*messages, nonce=0, **changes):
    header = f"x-anthropic-billing-header: cc_version=2.1.0.{nonce}; cc_entrypoint=cli; cch={nonce};"
    return {
        "model": "claude-opus-5",
        "system": [text_block(header), text_block("Oil the gears. " * 20)],
        "messages": list(messages),
        "tools": [
            {"name": "run", "input_schema": parameters("cmd")},
            {"name": "fetch", "input_schema": parameters("url"), "defer_loading": True},
        ],
        "metadata": {"user_id": str(nonce)},
        "max_tokens": 128000,
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "medium"},
    } | changes


def claude(server, *messages, **changes):
    client = anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0)
    with client, client.beta.messages.stream(**claude_body(*messages, **changes)) as events:
        return events.get_final_message().model_dump(exclude_none=True)


def user(*content):
    return {
        "role": "user",
        "content": [text_block(each) if isinstance(each, str) else each for each in content],
    }


def tool_round(number, *content):
    used = {"type": "tool_use", "id": f"c{number}", "name": "run", "input": {"cmd": f"command {number}"}}
    thinking = {"type": "thinking", "thinking": f"thought {number}", "signature": ""}
    result = {"type": "tool_result", "tool_use_id": used["id"], "content": user(*content)["content"]}
    return [{"role": "assistant", "content": [thinking, used]}, user(result)]


def test_the_second_turn_reads_the_first_from_the_cache(server):
    environment = {"role": "system", "content": [text_block("On Linux.")], "output_config": {"effort": "low"}}
    first = claude(server, user("[run]"), environment, nonce=1)
    used = first["content"][-1]
    assert (first["stop_reason"], used["name"], used["input"]) == ("tool_use", "run", {"cmd": "ls"})
    result = {"type": "tool_result", "tool_use_id": used["id"], "content": "gears.txt"}
    messages = [
        user("[run]"),
        environment | {"content": "On Linux."},
        {"role": "assistant", "content": first["content"]},
        user(result),
    ]
    second = claude(server, *messages, nonce=2)
    assert second["content"][0]["text"] == "There is one file."
    first_length, length = (
        reply["usage"]["input_tokens"] + reply["usage"]["cache_read_input_tokens"]
        for reply in (first, second)
    )
    assert second["usage"]["cache_read_input_tokens"] >= (first_length - 1) // 32 * 32
    assert server.post("/v1/messages/count_tokens", **claude_body(*messages))["input_tokens"] == length
    assert "billing" not in prompt_of(server, second) and was_left_out(server, "billing header")


def test_reminders_stay_in_place_as_part_of_a_turn(server):
    """Many templates would move a system message to the start, and so spoil the cache."""
    reminder = {"role": "system", "content": "It is late."}
    prompt = prompt_of(server, claude(server, user("Hi"), reminder, *tool_round(1, "Done."), reminder))
    assert prompt.count("<|start|>system") == 1
    for text in ("Hi", "Done."):
        assert f"{text}\n\n<system-reminder>\nIt is late." in prompt


def test_unreadable_blocks_become_notes(server):
    source = {"type": "base64", "media_type": "image/png", "data": "AAAA"}
    image = {"type": "image", "source": source}
    readable = [
        {"type": "document", "title": "Manual", "source": {"type": "text", "data": "Wind it."}},
        {"type": "search_result", "title": "Oil", "source": "a.txt", "content": [text_block("Use little.")]},
    ]
    searched = [{"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}, {"type": "novel"}]
    body = claude_body(
        user(image, {"type": "document", "source": source}, *readable),
        {"role": "assistant", "content": searched},
        user("Go on."),
        *tool_round(1, "Loaded.", image),
        tools=[{"type": "web_search_20250305", "name": "web_search"}],
    )
    prompt = prompt_of(server, server.post("/v1/messages", **body))
    for text in (
        "[file left",
        "Manual\nWind it.",
        "Oil\na.txt\nUse little.",
        "[server_tool_use",
        "[novel left",
    ):
        assert text in prompt
    assert f"user\n{IMAGE_NOTE}" in prompt and f"Loaded.\n{IMAGE_NOTE}" in prompt
    assert was_left_out(server, "hosted tool web_search_20250305")


def test_the_conversation_changes_the_tools(server):
    def offered(*messages):
        prompt = prompt_of(server, server.post("/v1/messages", **claude_body(user("Hi"), *messages)))
        return re.findall(r'"function": {"name": "(\w+)"', prompt)

    def change(kind, **tool):
        return {"role": "system", "content": [{"type": kind, "tool": tool}]}

    assert offered() == ["run"]
    assert offered(*tool_round(1, {"type": "tool_reference", "tool_name": "fetch"})) == ["run", "fetch"]
    added = change("tool_addition", type="tool_definition", definition={"name": "wait", "input_schema": {}})
    assert offered(added, change("tool_removal", type="tool_reference", name="run")) == ["wait"]


def test_a_system_message_may_last_one_turn(server):
    messages = [user("Hi"), {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}]
    assert "Hurry." in prompt_of(server, claude(server, *messages))
    assert "Hurry." not in prompt_of(server, claude(server, *messages, user("And?")))


def test_old_results_and_thinking_are_cleared_on_request(server):
    messages = [each for n in range(3) for each in (user("Go."), *tool_round(n, f"result {n}" + "." * 90))]
    edits = [
        {"type": "clear_thinking_20251015"},
        {
            "type": "clear_tool_uses_20250919",
            "trigger": {"type": "input_tokens", "value": 100},
            "keep": {"type": "tool_uses", "value": 2},
            "clear_tool_inputs": True,
        },
    ]
    reply = claude(server, *messages, context_management={"edits": edits})
    kept = re.findall(r"(?:thought|command|result) \d", prompt_of(server, reply))
    assert kept == ["command 1", "result 1", "thought 2", "command 2", "result 2"]
    thinking, results = reply["context_management"]["applied_edits"]
    assert (thinking["cleared_thinking_turns"], results["cleared_tool_uses"]) == (2, 1)
    edits[1]["clear_at_least"] = {"type": "input_tokens", "value": results["cleared_input_tokens"] + 1}
    assert "result 0" in prompt_of(server, claude(server, *messages, context_management={"edits": edits}))


def test_a_request_may_only_fill_the_cache(server):
    for path, body, no_answer, output in [
        ("/v1/messages", {"messages": [user("a" * 99)], "max_tokens": 5}, {"max_tokens": 0}, "content"),
        ("/v1/responses", {"input": "b" * 99}, {"prompt_cache_options": {"prewarm": True}}, "output"),
    ]:
        assert server.post(path, **body | no_answer)[output] == []
        usage = server.post(path, **body)["usage"]
        assert (usage.get("cache_read_input_tokens") or usage["input_tokens_details"]["cached_tokens"]) >= 96


# opencode


def test_opencode(server):
    tools = [{"type": "function", "function": {"name": "run", "parameters": parameters("cmd")}}]
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "[run]"}]
    body = {
        "max_tokens": 32000,
        "tools": tools,
        "tool_choice": "auto",
        "stream_options": {"include_usage": True},
    }
    with server.client.chat.completions.stream(model="gpt-5", messages=messages, **body) as events:
        (called,) = events.get_final_completion().choices[0].message.tool_calls
    function = {"name": called.function.name, "arguments": called.function.arguments}
    assert function == {"name": "run", "arguments": '{"cmd":"ls"}'}
    messages += [
        {"role": "assistant", "content": "", "tool_calls": [{"id": called.id, "function": function}]},
        {"role": "tool", "tool_call_id": called.id, "content": "gears.txt"},
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": IMAGE_URL}}]},
    ]
    *chunks, last = server.stream("/v1/chat/completions", messages=messages, **body)
    assert (
        "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks) == "There is one file."
    )
    assert last["usage"]["prompt_tokens_details"]["cached_tokens"]


# Errors


@pytest.mark.parametrize("streamed", [False, True])
def test_a_full_context_is_reported_as_clients_expect(server, streamed):
    text = "a" * CONTEXT
    error = refusal(server, "/v1/responses", codex_body(said("user", text), stream=streamed))
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")
    error = refusal(server, "/v1/messages", claude_body(user(text), stream=streamed))
    tokens, most = map(
        int, re.match(r"prompt is too long: (\d+) tokens > (\d+) maximum", error["message"]).groups()
    )
    assert error["type"] == "invalid_request_error" and tokens > most == CONTEXT


def test_an_answer_that_reaches_the_end_of_the_context_says_so(server):
    body = {"max_tokens": CONTEXT, "ignore_eos": True}
    messages = [{"role": "user", "content": "a" * (CONTEXT - 30)}]
    assert (
        server.post("/v1/messages", messages=messages, **body)["stop_reason"]
        == "model_context_window_exceeded"
    )
    assert server.post("/v1/responses", input=messages, **body)["status"] == "incomplete"


def test_a_waiting_stream_pings_and_a_full_queue_asks_for_a_retry(server):
    body = claude_body(user("Hi"), stream=True)
    with server.paused(), server.http.stream("POST", "/v1/messages", json=body) as response:
        events = events_of(response)
        assert [next(events)["type"] for _ in range(3)] == ["message_start", "ping", "ping"]
        assert refusal(server, "/v1/messages", body, 429)["type"] == "rate_limit_error"
        refused = server.http.post("/v1/responses", json=codex_body(said("user", "Hi"), stream=True))
        assert (refused.status_code, refused.json()["error"]["code"]) == (429, "rate_limit_exceeded")
        assert refused.headers["retry-after"] == "1"
    wait_until(server.is_idle)


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("responses", {"background": True}, "background is not"),
        ("responses", {"conversation": "conv_1"}, "conversation is not"),
        ("responses", {"context_management": [{"type": "compaction"}]}, "context_management is not"),
        ("responses", {"reasoning": {"mode": "pro"}}, "reasoning.mode must"),
        ("responses", {"n": 2}, "n must be 1"),
        ("responses", {"mirostat": 2}, "mirostat is not"),
        ("responses", {"input": None}, "input is required"),
        ("responses", {"input": [{"type": "function_call"}]}, "input[0] is a function_call, which needs"),
        (
            "responses",
            {"tools": [{"type": "web_search"}, {"type": "shell"}]},
            "tools[1] has the type 'shell'",
        ),
        ("responses", {"tools": [NOTES | {"tools": [RUN | {"strict": 1}]}]}, "tools[0].tools[0].strict must"),
        ("responses", {"tools": [RUN, RUN]}, "two tools with one name"),
        ("responses", {"tool_choice": {"type": "web_search"}}, "hosted tool 'web_search'"),
        ("responses/compact", {}, "compactions are not"),
        ("messages", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "'bash_20250124'"),
        ("messages", {"context_management": {"edits": [{"type": "compact_20260112"}]}}, "edits[0] has"),
        ("messages", {"output_config": {"task_budget": {"total": 1}}}, "task_budget is not"),
        ("messages", {"thread": {"type": "create"}}, "thread is not"),
        ("messages", {"messages": [{"role": "user", "text": "Hi"}]}, "messages[0].content"),
        ("messages", {"messages": [user({"type": "tool_use"})]}, "tool_use block, which needs"),
    ],
)
def test_what_cannot_be_obeyed_is_refused_by_name(server, path, body, words):
    valid = {"messages": [user("Hi")], "input": "Hi", "max_tokens": 5}
    assert words in refusal(server, f"/v1/{path}", valid | body)["message"]
