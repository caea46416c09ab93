"""SmolLM3's real template and tokenizer, over small random weights."""

import json
import shutil
from datetime import datetime
from types import SimpleNamespace

import pytest
import transformers

from elinvar.checkpoint.hub import find_folder
from tests.support import tiny
from tests.support.server import serving

FILES = ["chat_template.jinja", "tokenizer.json", "tokenizer_config.json"]
THINK, THINK_END, CALL, END = 128002, 128003, 128015, 128012
SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Zürich"]}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Today's", "parameters": SCHEMA}}
]
QUESTION = [{"role": "user", "content": "Is it raining?"}]
CALLED = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Zürich"}}}
HISTORY = [
    {"role": "system", "content": "Be brief."},
    *QUESTION,
    {"role": "assistant", "content": "\nI will look.", "tool_calls": [CALLED]},
    {"role": "tool", "content": "It rains."},
]
# The template ignores `tool_calls`, so Transformers has to be given the call as the model wrote it.
CALL_TEXT = '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>'
WRITTEN_HISTORY = [*HISTORY[:2], {"role": "assistant", "content": f"\nI will look.\n{CALL_TEXT}"}, HISTORY[3]]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tiny.write_model(tmp_path_factory.mktemp("smollm3"), vocab_size=128256, eos_token_id=END)
    source = find_folder("HuggingFaceTB/SmolLM3-3B", revision=None, before_weights=None)
    for name in FILES:
        shutil.copyfile(source / name, folder / name)
    return folder


@pytest.fixture(scope="module")
def server(model):
    with serving(model, "--template-date", "2025-07-08") as started:
        yield started


def test_prompts_are_those_of_transformers(model, server, monkeypatch):
    reference = transformers.PreTrainedTokenizerFast.from_pretrained(model)
    clock = SimpleNamespace(now=lambda: datetime(2025, 7, 8))
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)
    for messages in (QUESTION, HISTORY, [{"role": "system", "content": "/no_think"}, *QUESTION]):
        written = WRITTEN_HISTORY if messages is HISTORY else messages
        for tools in (None, TOOLS):
            for variables in ({}, {"enable_thinking": False}, {"xml_tools": [TOOLS[0]["function"]]}):
                expected = reference.apply_chat_template(
                    written, tools=tools, add_generation_prompt=True, **variables
                )
                found = server.post(
                    "/tokenize", messages=messages, tools=tools, chat_template_kwargs=variables
                )
                assert found["tokens"] == expected["input_ids"]


@pytest.mark.parametrize("thinks", [True, False])
def test_thinking_and_a_call_are_parsed(server, thinks):
    choices = server.chat(
        QUESTION,
        tools=[{"function": TOOLS[0]["function"] | {"strict": True}}],
        parallel_tool_calls=False,
        chat_template_kwargs={"enable_thinking": thinks},
        logit_bias={THINK: 100 if thinks else -100, THINK_END: 13, CALL: 13},
        bad_words=["<think><think>"],
        n=6,
        seed=0,
        max_tokens=120,
    )["choices"]
    messages = [choice["message"] for choice in choices if choice["finish_reason"] == "tool_calls"]
    assert messages
    assert any(message.get("reasoning_content") for message in messages) == thinks
    for message in messages:
        (call,) = message["tool_calls"]
        assert (
            call["function"] | {"arguments": json.loads(call["function"]["arguments"])} == CALLED["function"]
        )
