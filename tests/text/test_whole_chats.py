"""Nothing that a client sends is lost in rendering, with real templates."""

import json
import re

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from elinvar import RequestError
from elinvar.text.chat.template import ChatTemplate
from elinvar.text.chat.tools import read_tools
from tests.support.real_templates import FAMILIES, template_source

TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
NAMES = [
    *FAMILIES,
    *("deepseek_r1_distill", "deepseekv3", "gemma3", "llama3_1", "mistral", "phi3", "qwen2_5"),
    *(
        "mistralai-Mistral-Nemo-Instruct-2407",
        "Mistral-Small-3.2-24B-Instruct-2506",
        "HuggingFaceTB-SmolLM3-3B",
    ),
]
TOOLS = read_tools([{"name": "KEEPtool", "description": "d"}], "auto", None).shown
SHAPES = ["ssu", "suasu", "uuau", "sucr", "sucru", "suCrrau", "sutr", "sutrtrau", "suTrru", "ucrautr", "ur"]
"""System, user, assistant and result; `c` is a call, `t` one with text, and capitals have two calls."""


def chat_of(shape):
    messages = []
    unanswered = []
    for index, letter in enumerate(shape):
        role = {"s": "system", "u": "user", "r": "tool"}.get(letter, "assistant")
        message = {"role": role, "content": "" if letter in "cC" else f"KEEP{index}text"}
        if letter in "cCtT":
            unanswered = [f"KEEP{index}call{count}" for count in range(1 + letter.isupper())]
            functions = [{"name": "KEEPtool", "arguments": json.dumps({"a": each})} for each in unanswered]
            message["tool_calls"] = [{"id": f"{index}.{n}", "function": f} for n, f in enumerate(functions)]
            unanswered = [call["id"] for call in message["tool_calls"]]
        if letter == "r":
            message["tool_call_id"] = unanswered.pop(0) if unanswered else "0"
        messages.append(message)
    return messages


@pytest.mark.parametrize("name", NAMES)
def test_every_text_call_result_and_tool_reaches_the_prompt(name):
    template = ChatTemplate(template_source(name), TOKENS)
    for shape in SHAPES:
        messages = chat_of(shape)
        prompt = template.render(messages, tools=TOOLS)
        sent = {*re.findall(r"KEEP\w+", json.dumps(messages)), "KEEPtool"}
        assert {word for word in sent if word not in prompt} == set(), shape


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "gemma4_v3"])
def test_plain_and_continued_chats_are_those_of_transformers(name):
    source = template_source(name)
    template = ChatTemplate(source, TOKENS)
    asked = chat_of("suau")
    (expected,), _ = render_jinja_template(
        [asked], chat_template=source, add_generation_prompt=True, **TOKENS
    )
    assert template.render(asked) == expected
    for begun in ("It is", "It is "):
        messages = [*asked, {"role": "assistant", "content": begun}]
        (expected,), _ = render_jinja_template(
            [messages], chat_template=source, continue_final_message=True, **TOKENS
        )
        assert template.render_continued(messages) == expected


@pytest.mark.parametrize("name", [name for name in NAMES if "deepseek" not in name])  # Theirs cut it out.
def test_the_thinking_behind_a_call_reaches_the_prompt_for_its_result(name):
    template = ChatTemplate(template_source(name), TOKENS)
    for key in ("reasoning_content", "reasoning", "thinking"):
        question, call, result = chat_of("ucr")
        prompt = template.render([question, call | {key: "KEEPthought"}, result], tools=TOOLS)
        assert prompt.count("KEEPthought") == bool(template.thinking_format), key


def test_each_of_several_results_follows_its_own_call_in_harmony():
    messages = chat_of("uCrr")
    messages[1]["tool_calls"][1]["function"]["name"] = "second"
    prompt = ChatTemplate(template_source("gptoss"), TOKENS).render([*messages[:2], *messages[:1:-1]])
    assert re.findall(r"<\|start\|>functions\.(\w+).*?(KEEP\w+)", prompt) == [
        ("KEEPtool", "KEEP2text"),
        ("second", "KEEP3text"),
    ]


def test_a_reply_in_channels_can_come_back_as_it_was_written():
    template = ChatTemplate(template_source("gptoss"), TOKENS)
    question, answer, follow_up = chat_of("uau")
    written = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>KEEP1text"
    assert template.render([question, answer | {"content": written}, follow_up]) == template.render(
        chat_of("uau")
    )


def test_what_no_form_brings_into_the_prompt_is_refused_by_name():
    with pytest.raises(RequestError, match=r"leaves out messages\[0\].content"):
        ChatTemplate("{{ messages[-1].content }}", {}).render(chat_of("uau"))
