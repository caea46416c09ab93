"""Tools through `LLM.chat` and `AsyncLLM.chat`, against the same chats over HTTP."""

import asyncio
import copy
import dataclasses
import pickle
from pathlib import Path

import pytest

from elinvar import LLM, AsyncLLM, RequestError, SamplingParams
from tests.support.server import serving
from tests.support.tool_models import FORMATS, NAMED, THINK, THINK_END, TOOLS, write_tool_model

QUESTION = [{"role": "user", "content": "Think"}]
SETTINGS = {"seed": 0, "temperature": 2, "max_tokens": 150, "n": 6}
QUIET = {"chat_template_kwargs": {"enable_thinking": False}}


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    return write_tool_model(tmp_path_factory.mktemp("thinker"), "hermes")


def ask_both(llm, server, messages, settings=SETTINGS, **arguments):
    """Checks that Python and the server agree, and returns Python's samples."""
    (result,) = llm.chat(messages, SamplingParams(**settings), **arguments)
    body = {"guided_choice" if name == "choice" else name: value for name, value in settings.items()}
    choices = server.chat(messages, **body, **arguments, return_token_ids=True)["choices"]
    assert result.prompt_token_ids == choices[0]["prompt_token_ids"]
    for sample, choice in zip(result.outputs, choices, strict=True):
        assert sample.token_ids == choice["token_ids"]
        assert sample.message == choice["message"]
        assert sample.tool_calls == choice["message"].get("tool_calls", [])
        assert sample.reasoning_content == choice["message"].get("reasoning_content")
    return result.outputs


@pytest.mark.parametrize("name", FORMATS)
def test_python_and_the_server_give_the_same_tokens_and_calls(tmp_path, name):
    llm = LLM(write_tool_model(tmp_path, name))
    with serving(tmp_path) as server:
        for choice in (None, "auto", "none", NAMED):
            ask_both(llm, server, QUESTION, tools=TOOLS, tool_choice=choice)
        ask_both(llm, server, QUESTION, SETTINGS | {"choice": ["yes", "no"]}, **QUIET)
        required = {"tools": TOOLS, "tool_choice": "required", **QUIET}
        assert all(sample.tool_calls for sample in ask_both(llm, server, QUESTION, **required))
        single = ask_both(llm, server, QUESTION, **required, parallel_tool_calls=False)
        assert {len(sample.tool_calls) for sample in single} == {1}

        answer = single[0]
        result = {"role": "tool", "tool_call_id": answer.tool_calls[0]["id"], "content": "It rains."}
        history = [*QUESTION, answer.message, result]
        ask_both(llm, server, history, tools=TOOLS)
        prompt = llm.chat(history, SamplingParams(max_tokens=1), tools=TOOLS)[0].prompt_token_ids
        assert "It rains." in server.post("/detokenize", tokens=prompt)["prompt"]


def test_thinking_is_parsed_with_tools_or_with_an_empty_list_of_them(thinker):
    llm = LLM(thinker)
    settings = SETTINGS | {"logit_bias": {THINK: 100, THINK_END: 7}, "max_tokens": 900}
    with serving(thinker) as server:
        calling = ask_both(llm, server, QUESTION, settings, tools=TOOLS, tool_choice=NAMED)
        answering = ask_both(llm, server, QUESTION, settings | {"choice": ["yes"]}, tools=[])
    assert any(sample.reasoning_content and sample.tool_calls for sample in calling)
    assert any(sample.reasoning_content and sample.message["content"] == "yes" for sample in answering)
    assert all(sample.text.startswith("<think>") for sample in calling + answering)


def test_async_and_batched_chats_agree_and_survive_pickling(thinker):
    chats = [QUESTION, [{"role": "user", "content": "one"}]]
    params = SamplingParams(**SETTINGS)
    arguments = {"tools": copy.deepcopy(TOOLS), "tool_choice": "required", **QUIET}

    async def run():
        async with AsyncLLM(thinker) as llm:
            return await llm.chat(chats, params, **arguments)

    llm = LLM(thinker)
    expected = [llm.chat(chat, params, **arguments)[0] for chat in chats]
    assert all(sample.tool_calls for result in expected for sample in result.outputs)
    assert llm.chat(chats, params, **arguments) == expected
    assert pickle.loads(pickle.dumps(asyncio.run(run()))) == expected
    assert arguments["tools"] == TOOLS


def test_a_chat_without_tools_equals_the_one_that_the_first_release_pickled(thinker):
    """The file holds the settings, and what `chat` and `stream_chat` gave at commit 16785a5."""
    params, outputs, events = pickle.loads(Path(__file__).with_name("chat-16785a5.pickle").read_bytes())
    llm = LLM(thinker)
    assert llm.chat(QUESTION, params) == outputs
    assert list(llm.stream_chat(QUESTION, params)) == events
    (sample,), (released,) = llm.chat(QUESTION, params)[0].outputs, outputs[0].outputs
    assert list(dataclasses.asdict(sample)) == list(vars(released))
    assert sample.message == {"role": "assistant", "content": released.text}
    assert (sample.tool_calls, sample.reasoning_content) == ([], None)


def function(**fields):
    return [{"type": "function", "function": {"name": "f", **fields}}]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"tools": TOOLS[0]}, "tools must be a list of tools, not a dict"),
        ({"tools": "weather"}, "tools must be a list of tools, not a str"),
        ({"tools": [len]}, "tools[0] must be of the form"),
        ({"tools": [{"type": "web_search"}]}, "tools[0] has the type 'web_search'"),
        ({"tools": [{"function": "f"}]}, "tools[0] needs a name"),
        ({"tools": function(description=3)}, "tools[0].description must be a string"),
        ({"tools": function(parameters="{}")}, "tools[0].parameters must be a JSON schema"),
        ({"tools": function(parameters={"enum": {1}})}, "tools[0].parameters is not valid JSON"),
        ({"tools": function(parameters={"const": "\ud800"})}, "tools[0].parameters is not valid JSON"),
        ({"tools": function(parameters={"not": {}}, strict=True)}, "tools (f) is invalid"),
        ({"tools": TOOLS * 2}, "tools has two tools with one name"),
        ({"tools": TOOLS, "tool_choice": "weather"}, "tool_choice must be"),
        ({"tools": function(), "tool_choice": NAMED}, "tool_choice names 'weather'"),
        ({"tool_choice": "required"}, "tool_choice requires a call, but there are no tools"),
        ({"tools": TOOLS, "parallel_tool_calls": "no"}, "parallel_tool_calls must be true or false"),
        ({"messages": [{"role": "tool", "content": {"a": 1}}]}, "messages[0].content must be a string"),
        (
            {"messages": [{"role": "assistant", "tool_calls": function(arguments={"a": {1}})}]},
            "messages have a call whose arguments are not JSON",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_tools_are_refused_by_name(tiny_llm, arguments, words):
    with pytest.raises(RequestError) as refusal:
        tiny_llm.chat(**{"messages": QUESTION} | arguments)
    assert str(refusal.value).startswith(words)
