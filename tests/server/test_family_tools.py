"""Each family's calls and thinking through a real server, with its real template and small random weights."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import jsonschema
import pytest

from elinvar import LLM, RequestError, SamplingParams
from tests.support import tiny
from tests.support.real_templates import token_id, write_family_model
from tests.support.server import serving

pytestmark = pytest.mark.slow

QUESTION = [{"role": "user", "content": "Think"}]
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"enum": ["Bern", 'a "}" b']},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "days": {"type": "array", "items": {"type": "integer", "minimum": 1, "maximum": 9}, "maxItems": 2},
    },
    "required": ["city", "code", "days"],
}
TOOL = {"name": "weather", "parameters": SCHEMA}
BUDGET = 12
MINISTRAL = "mistralai-Ministral-3-14B-Reasoning-2512"
THINKING = {
    "qwen3_5_think": "</think>",
    "gemma4_v10": "<channel|>",
    "gptoss": None,
    "lfm2_2_5_v4": "</think>",
    "glm4_7": "</think>",
    "muse_glimmer": "<|eom|>",
    MINISTRAL: "[/THINK]",
}
"""By template: the token that ends thinking, unless it is the tiny tokenizer's own."""
OPENING = {"gemma4_v10": "<|channel>", "lfm2_2_5_v4": "<think>", MINISTRAL: "[THINK]"}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        name: write_family_model(tmp_path_factory.mktemp("model"), name) for name in [*THINKING, "phi4_mini"]
    }


@pytest.mark.parametrize("name", [*THINKING, "phi4_mini"])
def test_a_forced_call_is_the_same_on_every_protocol(folders, name):
    with serving(folders[name]) as server:
        same = {"seed": 1, "temperature": 2}
        named = {"type": "function", "function": {"name": "weather"}}
        body = {
            "tools": [{"type": "function", "function": TOOL}],
            "tool_choice": named,
            "reasoning_effort": "high",
        }
        (choice,) = server.chat(QUESTION, **body, **same, thinking_token_budget=BUDGET)["choices"]
        message = choice["message"]
        (call,) = message["tool_calls"]
        arguments = json.loads(call["function"]["arguments"])
        jsonschema.validate(arguments, SCHEMA)
        assert (choice["finish_reason"], message["content"]) == ("tool_calls", None)

        chunks = server.stream(
            "/v1/chat/completions", messages=QUESTION, **body, **same, reasoning_budget_tokens=BUDGET
        )
        deltas = [delta for chunk in chunks for delta in chunk["choices"][0]["delta"].get("tool_calls", [])]
        assert len(deltas) > 3
        assert "".join(delta["function"]["arguments"] for delta in deltas) == call["function"]["arguments"]

        with server.client.responses.stream(
            model="gpt-4o",
            input=QUESTION,
            tools=[{"type": "function", **TOOL}],
            tool_choice={"type": "function", "name": "weather"},
            reasoning={"effort": "high"},
            extra_body=same | {"thinking_token_budget": BUDGET},
        ) as stream:
            item = stream.get_final_response().output[-1]
        assert (item.call_id, json.loads(item.arguments)) == (call["id"], arguments)

        with (
            anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0) as client,
            client.messages.stream(
                model="gpt-4o",
                messages=QUESTION,
                max_tokens=900,
                tools=[{"name": "weather", "input_schema": SCHEMA}],
                tool_choice={"type": "tool", "name": "weather"},
                thinking={"type": "enabled", "budget_tokens": BUDGET},
                output_config={"effort": "high"},
                extra_body=same,
            ) as stream,
        ):
            *thoughts, block = stream.get_final_message().content
        assert (block.id, block.input) == (call["id"], arguments)
        assert "".join(each.thinking for each in thoughts) == message.get("reasoning_content", "")

        result = {"role": "tool", "tool_call_id": call["id"], "content": "It rains"}
        ids = server.post("/tokenize", messages=[*QUESTION, message, result], tools=body["tools"])["tokens"]
        prompt = server.post("/detokenize", tokens=ids)["prompt"]
        assert arguments["code"] in prompt and "It rains" in prompt

    if name == "gptoss":
        llm = LLM(folders[name])
        (output,) = llm.chat(QUESTION, SamplingParams(**same, thinking_token_budget=BUDGET), **body)
        assert output.outputs[0].message == message


def endless_thinking(name):
    """Biases under which the model thinks at once, in letters, and never stops by itself."""
    bias = dict.fromkeys(range(tiny.TOKENS, token_id(name, THINKING[name] or "<|call|>") + 1), -100)
    bias |= dict.fromkeys(range(67, 93), 30)
    return bias | ({token_id(name, OPENING[name]): 32} if name in OPENING else {})


@pytest.mark.parametrize("name", THINKING)
def test_thinking_ends_when_its_budget_is_spent(folders, name):
    end = token_id(name, THINKING[name]) if THINKING[name] else tiny.END
    # The format makes the model choose between a header for thinking and one for the answer.
    settings = {"choice": ["yes"], "logit_bias": endless_thinking(name), "n": 12, "seed": 0, "temperature": 4}
    llm = LLM(folders[name])
    for budget in (0, 5):
        params = SamplingParams(**settings, thinking_token_budget=budget, max_tokens=80)
        samples = llm.chat(QUESTION, params, tools=[], reasoning_effort="high")[0].outputs
        assert {sample.message["content"] for sample in samples} == {"yes"}
        thinkers = [sample for sample in samples if end in sample.token_ids]
        assert max(len(sample.reasoning_content or "") for sample in thinkers) == budget


def test_a_budget_without_a_format_leaves_the_thinking_before_it_as_it_was(folders):
    name = "qwen3_5_think"
    end = token_id(name, "</think>")
    settings = {"logit_bias": endless_thinking(name), "seed": 0, "max_tokens": 20}
    llm = LLM(folders[name])
    free, bound, beam = (
        llm.chat(QUESTION, SamplingParams(**settings, **more))[0].outputs[0].token_ids
        for more in ({}, {"thinking_token_budget": 7}, {"thinking_token_budget": 7, "beam_width": 2})
    )
    assert end not in free and bound[:8] == [*free[:7], end] and bound.count(end) == 1
    assert beam.index(end) == 7
    with pytest.raises(RequestError, match="thinking_token_budget applies only to chats"):
        llm.generate("a", SamplingParams(thinking_token_budget=7))


def test_a_budget_gives_the_same_bits_in_a_crowd_with_drafts_and_after_a_crash(folders):
    name = "qwen3_5_think"
    bias = endless_thinking(name) | {67: 36}  # It repeats itself, so that drafts are accepted.
    bodies = [
        {"seed": budget, "thinking_token_budget": budget, "max_tokens": 700, "logit_bias": bias}
        for budget in (2, 33, 650)
    ]
    llm = LLM(folders[name])
    alone = [llm.chat(QUESTION, SamplingParams(**body, logprobs=0))[0].outputs[0] for body in bodies]
    assert [sample.token_ids.index(token_id(name, "</think>")) for sample in alone] == [2, 33, 650]

    with serving(folders[name], "--speculate", "ngram") as server:
        begun = threading.Barrier(len(bodies), action=server.worker().kill)

        def read(body):
            logprobs = []
            for count, chunk in enumerate(
                server.stream("/v1/chat/completions", messages=QUESTION, logprobs=True, **body)
            ):
                logprobs += [
                    each["logprob"] for each in (chunk["choices"][0]["logprobs"] or {}).get("content", [])
                ]
                if count == 3:
                    begun.wait(120)
            return logprobs

        with ThreadPoolExecutor(len(bodies)) as pool:
            assert list(pool.map(read, bodies)) == [[each.logprob for each in s.logprobs] for s in alone]
        assert server.metrics()["elinvar_accepted_drafts_total"] > 0


def test_a_chat_stops_at_the_token_that_only_the_template_names(tmp_path):
    folder = tiny.write_model(tmp_path, eos_token_id=0)
    tiny.edit_json(folder / "tokenizer_config.json", eos_token="<|pad|>")
    params = SamplingParams(seed=0, max_tokens=9, logit_bias={tiny.END: 100})
    llm = LLM(folder)
    (answer,) = llm.chat(QUESTION, params)[0].outputs
    assert (answer.finish_reason, answer.stop_reason) == ("stop", tiny.END)
    assert llm.generate("a", params)[0].outputs[0].finish_reason == "length"
