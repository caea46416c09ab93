"""Real clients and agent frameworks, given nothing but a base URL. The model is too small to choose
a tool, or to stop calling one, so each forces the call and then takes the tool away."""

import asyncio
import json
import os
import subprocess
import sys
from typing import Literal

import anthropic
import pydantic
import pytest

from tests.support.server import serving

QUESTION, FOLLOW_UP = "What is the weather in Bern?", "And should I take an umbrella?"
City = Literal["Bern", "Basel"]


class Report(pydantic.BaseModel):
    city: City
    raining: bool


@pytest.fixture
def asked():
    return []


@pytest.fixture
def weather(asked):
    def weather(city: City) -> str:
        """Gives a city's weather."""
        asked.append(city)
        return "rain"

    return weather


def test_openai(small_server):
    import openai

    chat, settings = (
        small_server.client.chat.completions,
        {"model": "gpt-4o", "temperature": 0, "max_tokens": 60},
    )
    messages, tools = [{"role": "user", "content": QUESTION}], [openai.pydantic_function_tool(Report)]
    message = (
        chat.parse(
            messages=messages, tools=tools, tool_choice="required", parallel_tool_calls=False, **settings
        )
        .choices[0]
        .message
    )
    assert isinstance(message.tool_calls[0].function.parsed_arguments, Report)
    messages += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "rain"}]
    assert isinstance(
        chat.parse(messages=messages, response_format=Report, **settings).choices[0].message.parsed, Report
    )
    assert "".join(
        chunk.choices[0].delta.content for chunk in chat.create(messages=messages, stream=True, **settings)
    ).strip()

    responses, settings = (
        small_server.client.responses,
        {"model": "gpt-4o", "temperature": 0, "max_output_tokens": 40},
    )
    first = responses.parse(input=QUESTION, instructions="Be brief.", text_format=Report, **settings)
    assert isinstance(first.output_parsed, Report)
    typed, bare = (
        responses.create(input=[messages[0], reply, {"role": "user", "content": FOLLOW_UP}], **settings)
        for reply in (first.output[0], {"role": "assistant", "content": first.output_text})
    )
    assert typed.output_text == bare.output_text != ""


def test_anthropic(small_server):
    client = anthropic.Anthropic(base_url=small_server.url, api_key="unused", max_retries=0).messages
    messages, tools = (
        [{"role": "user", "content": QUESTION}],
        [{"name": "report", "input_schema": Report.model_json_schema()}],
    )
    prompt = {"model": "claude-sonnet", "system": "Be brief.", "messages": messages}
    settings = prompt | {"max_tokens": 60, "extra_body": {"temperature": 0}}
    reply = client.create(**settings, tools=tools, tool_choice={"type": "tool", "name": "report"})
    assert Report(**reply.content[0].input) and reply.stop_reason == "tool_use"
    prompt_tokens = reply.usage.input_tokens + reply.usage.cache_read_input_tokens
    assert client.count_tokens(**prompt, tools=tools).input_tokens == prompt_tokens
    result = {
        "type": "tool_result",
        "tool_use_id": reply.content[0].id,
        "content": [{"type": "text", "text": "rain"}],
    }
    messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
    assert isinstance(client.parse(**settings, output_format=Report).parsed_output, Report)
    with client.stream(**settings) as stream:
        text = "".join(stream.text_stream)
    assert text == client.create(**settings).content[0].text
    stopped = client.create(**settings, stop_sequences=[text[5:8]])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", text[5:8])
    messages[1:] = [{"role": "assistant", "content": "One, two, three,"}]
    assert client.create(**settings).content[0].text.startswith(" four")


def test_anthropics_two_ways_to_send_a_key(tiny_model):
    body = {"model": "claude-sonnet", "messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    with serving(tiny_model, "--api-key", "secret") as server:
        for key in ("api_key", "auth_token"):
            assert (
                anthropic.Anthropic(base_url=server.url, **{key: "secret"})
                .messages.create(**body)
                .stop_reason
                == "max_tokens"
            )
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            anthropic.Anthropic(base_url=server.url, api_key="wrong").messages.create(**body)


@pytest.fixture
def base_url(small_server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{small_server.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "unused")


@pytest.mark.slow
def test_openai_agents(base_url, weather, asked):
    import agents

    agents.set_tracing_disabled(True)
    settings = agents.ModelSettings(temperature=0, max_tokens=60)
    forced = settings.resolve(agents.ModelSettings(tool_choice="weather"))

    async def converse():
        tools = [agents.function_tool(weather, is_enabled=lambda context, agent: not asked)]
        first = await agents.Runner.run(
            agents.Agent("a", tools=tools, output_type=Report, model_settings=forced), QUESTION
        )
        history = [*first.to_input_list(), {"role": "user", "content": FOLLOW_UP}]
        second = agents.Runner.run_streamed(agents.Agent("b", model_settings=settings), history)
        events = [event.data async for event in second.stream_events() if event.type == "raw_response_event"]
        assert (
            "".join(event.delta for event in events if event.type == "response.output_text.delta")
            == second.final_output
            != ""
        )
        return first.final_output

    assert isinstance(asyncio.run(converse()), Report) and asked


@pytest.mark.slow
def test_pydantic_ai(base_url, weather, asked):
    import pydantic_ai

    settings = {"temperature": 0, "max_tokens": 60}
    forced = settings | {"extra_body": {"tool_choice": {"type": "function", "name": "weather"}}}

    async def converse():
        agent = pydantic_ai.Agent(
            "openai:gpt-4o",
            tools=[pydantic_ai.Tool(weather, prepare=lambda context, tool: None if asked else tool)],
            output_type=pydantic_ai.NativeOutput(Report),
        )
        first = await agent.run(QUESTION, model_settings=lambda context: settings if asked else forced)
        by_tool = await pydantic_ai.Agent("openai:gpt-4o", output_type=Report).run(
            QUESTION, model_settings=settings | {"parallel_tool_calls": False}
        )
        assert isinstance(first.output, Report) and isinstance(by_tool.output, Report) and asked
        async with pydantic_ai.Agent("openai:gpt-4o").run_stream(
            FOLLOW_UP, message_history=first.all_messages(), model_settings=settings
        ) as second:
            assert "".join([text async for text in second.stream_text(delta=True)]).strip()

    asyncio.run(converse())


@pytest.mark.slow
@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain(base_url, weather, asked, use_responses_api):
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    model, function = (
        ChatOpenAI(temperature=0, max_tokens=60, use_responses_api=use_responses_api),
        tool(weather),
    )
    call = model.bind_tools([function], tool_choice="weather").invoke(QUESTION)
    history = [QUESTION, call, function.invoke(call.tool_calls[0])]
    assert asked and isinstance(model.with_structured_output(Report).invoke(history), Report)
    assert "".join(chunk.text for chunk in model.stream([*history, FOLLOW_UP])).strip()


@pytest.mark.slow
def test_lm_eval_scores_alike_at_any_concurrency(small_server, small_model, tmp_path):
    rows = [
        {"question": f"{a} + {a} =", "choices": [str(2 * a), str(a + 9)], "answer": 0} for a in range(1, 9)
    ]
    (tmp_path / "sums.json").write_text(json.dumps(rows))
    task = {
        "task": "sums",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "sums.json")}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    script = f"""
import json, lm_eval
from lm_eval.tasks import TaskManager
for clients in (1, 16):
    url = "{small_server.url}/v1/completions"
    settings = dict(model={small_model!r}, base_url=url, num_concurrent=clients)
    manager = TaskManager(include_defaults=False)
    found = lm_eval.simple_evaluate("local-completions", settings, [{task!r}], task_manager=manager)
    print(json.dumps([found["results"], [sample["resps"] for sample in found["samples"]["sums"]]]))
"""
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
    one, sixteen = subprocess.check_output(
        [sys.executable, "-c", script], env=os.environ | offline
    ).splitlines()[-2:]
    assert one == sixteen and len(json.loads(one)[1]) == len(rows)
