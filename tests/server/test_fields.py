"""Each field of OpenAI, vLLM and llama.cpp's server that would change an answer is obeyed, or refused."""

import json
import re

import pytest
import tokenizers

from elinvar import SamplingParams
from elinvar.server.protocols.openai import unsupported
from tests.support import tiny
from tests.support.server import serving

HELLO = [{"role": "user", "content": "one two"}]
ROUTES = {"/v1/completions": {"prompt": "one two"}, "/v1/chat/completions": {"messages": HELLO}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
INFILL = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]
DOCUMENTS = "{% for document in documents or [] %}{{ document.text }}{% endfor %}"
THINKING = "{# </think> #}<think>"

both_routes = pytest.mark.parametrize("path", ROUTES)


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    """A model that fills in, thinks and reads documents, with a short context."""
    folder = tiny.write_model(tmp_path_factory.mktemp("coder"), vocab_size=tiny.TOKENS + len(INFILL))
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(INFILL)
    tokenizer.save(str(folder / "tokenizer.json"))
    tiny.edit_json(folder / "tokenizer_config.json", chat_template=DOCUMENTS + tiny.TEMPLATE + THINKING)
    with serving(folder, "--max-model-len", 96, "--max-input-tokens", 80) as server:
        yield server


def choices(server, path, **fields):
    body = ROUTES[path] | {"seed": 1, "max_tokens": 8, "return_token_ids": True} | fields
    return server.post(path, **body)["choices"]


def refusal(server, path, **fields):
    response = server.http.post(path, json=ROUTES[path] | fields)
    assert response.status_code == 400, response.text
    return response.json()["error"]


def prompt_of(server, messages, **fields):
    ids = server.post("/tokenize", messages=messages, **fields)["tokens"]
    return server.post("/detokenize", tokens=ids)["prompt"]


@both_routes
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"top_p": 0}, {"top_k": 1}),
        ({"repeat_penalty": 50, "repeat_last_n": -1, "top_k": 3}, {"repetition_penalty": 50, "top_k": 3}),
        ({"n_cmpl": 2}, {"n": 2, "best_of": 2}),
        ({"max_tokens": None, "n_predict": 3}, {"max_tokens": 3}),
        ({"max_completion_tokens": 3.0}, {"max_tokens": 3}),
        ({"logit_bias": [[7, 100], [8, False]]}, {"logit_bias": {"7": 100, "8": -100}}),
        ({"grammar": 'root ::= "yes" | "no"'}, {"guided_grammar": 'root ::= "yes" | "no"'}),
        ({"json_schema": {"enum": [12, 34]}}, {"guided_json": {"enum": [12, 34]}}),
        ({"stop": ["", "a"], "logit_bias": {"67": 100}}, {"stop": "a", "logit_bias": {"67": 100}}),
    ],
    ids=str,
)
def test_another_servers_spelling_gives_the_same_answer(tiny_server, path, theirs, ours):
    assert choices(tiny_server, path, **theirs) == choices(tiny_server, path, **ours)
    assert choices(tiny_server, path, **theirs) != choices(tiny_server, path)


@both_routes
def test_an_unsupported_field_is_refused_by_name_unless_it_changes_nothing(tiny_server, path):
    table = unsupported.IN_CHATS if "chat" in path else unsupported.IN_COMPLETIONS
    for name in table:
        assert refusal(tiny_server, path, **{name: 2})["param"] == name
    harmless = {name: values[0] if values else None for name, values in table.items()}
    harmless |= {"stop": "", "grammar": "", "repeat_last_n": 64, "mirostat_tau": 5, "cache_prompt": True}
    assert choices(tiny_server, path, **harmless) == choices(tiny_server, path)


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"lora": [{"id": 0, "scale": 1}]}, "lora"),
        ({"repeat_penalty": 1.1, "repeat_last_n": 64}, "repeat_last_n"),
        ({"best_of": 3}, "best_of"),
        ({"thinking_token_budget": 3}, "thinking_token_budget"),
        ({"allowed_token_ids": []}, "allowed_token_ids"),
        ({"allowed_token_ids": [tiny.TOKENS]}, "allowed_token_ids"),
        ({"grammar": "root ::= x", "json_schema": {}}, "grammar"),
        ({"logit_bias": 5}, "logit_bias"),
    ],
    ids=str,
)
def test_what_cannot_be_obeyed_is_named(tiny_server, fields, name):
    assert refusal(tiny_server, "/v1/completions", **fields)["param"] == name


@both_routes
def test_no_limit_on_tokens_runs_to_the_end_of_the_context(coder, path):
    (choice,) = choices(coder, path, max_tokens=-1, ignore_eos=True)
    assert len(choice["prompt_token_ids"]) + len(choice["token_ids"]) == 96
    assert (choice["finish_reason"], choice["stop_reason"]) == ("length", "max_model_len")


@both_routes
def test_only_allowed_tokens_are_generated(tiny_server, path):
    for search in ({"n": 2}, {"n": 2, "use_beam_search": True}):
        for choice in choices(tiny_server, path, allowed_token_ids=[70, 71], max_tokens=16, **search):
            assert len(choice["token_ids"]) == 16 and set(choice["token_ids"]) <= {70, 71}


def test_allowed_tokens_narrow_a_grammar(tiny_llm):
    letters = tiny_llm._input_processor.encode("b", add_special_tokens=False)
    params = SamplingParams(regex="[a-c]{9}", allowed_token_ids=letters)
    assert tiny_llm.generate("one", params)[0].outputs[0].text == "b" * 9


@both_routes
def test_truncation_keeps_either_end(tiny_server, path):
    whole = choices(tiny_server, path)[0]["prompt_token_ids"]
    for side, kept in (("left", whole[-1:]), ("right", whole[:1])):
        (choice,) = choices(tiny_server, path, truncate_prompt_tokens=1, truncation_side=side)
        assert choice["prompt_token_ids"] == kept


def test_a_suffix_is_filled_in(coder):
    prefix, suffix, middle, separator = range(tiny.TOKENS, tiny.TOKENS + 4)
    before, after = (
        coder.post("/tokenize", prompt=text, add_special_tokens=False)["tokens"] for text in ("one two", "in")
    )
    (choice,) = choices(coder, "/v1/completions", suffix="in", logit_bias={separator: 100})
    assert choice["prompt_token_ids"] == [prefix, *before, suffix, *after, middle]
    assert (choice["text"], choice["stop_reason"]) == ("", separator)


@both_routes
@pytest.mark.parametrize("tokens", [90, 200, 100_000])
def test_a_full_context_is_reported_in_openais_words(coder, path, tokens):
    text = "x" * tokens if tokens > 100 else "x" * (tokens - 30 * ("chat" in path))
    error = refusal(coder, path, prompt=text, messages=[{"role": "user", "content": text}])
    assert error["code"] == "context_length_exceeded"
    assert error["message"].startswith("This model's maximum context length is ")


def test_documents_reach_a_template_that_has_a_place_for_them(coder, tiny_server):
    documents = [{"title": "A", "text": "Gears turn."}]
    assert prompt_of(coder, HELLO, documents=documents).startswith("Gears turn.")
    assert refusal(tiny_server, "/v1/chat/completions", documents=documents)["param"] == "documents"


def test_thinking_can_be_left_out_of_a_reply(coder):
    (shown,), (hidden,) = (choices(coder, "/v1/chat/completions", include_reasoning=b) for b in (True, False))
    assert shown["message"].pop("reasoning_content")
    assert shown == hidden


@pytest.mark.parametrize(
    "message",
    [{"role": "user"}, {"role": "user", "text": "a"}, {"role": "system"}, {"role": "assistant", "parts": []}],
    ids=str,
)
def test_a_message_without_content_is_refused(tiny_server, message):
    error = refusal(tiny_server, "/v1/chat/completions", messages=[message, *HELLO])
    assert error["param"] == "messages[0].content"


@pytest.mark.parametrize(
    ("message", "words"),
    [
        ({"content": [{"type": "refusal", "refusal": "Not that."}]}, "Not that."),
        ({"content": None, "refusal": "Not that."}, "Not that."),
        ({"function_call": {"name": "wind", "arguments": '{"turns": 3}'}}, '{"turns": 3}'),
        ({"tool_calls": [{"id": "1", "type": "custom", "custom": {"name": "a", "input": "Oil"}}]}, "Oil"),
        ({}, "assistant\n<|end|>"),
    ],
    ids=str,
)
def test_every_form_of_an_earlier_reply_reaches_the_prompt(tiny_server, message, words):
    assert words in prompt_of(tiny_server, [*HELLO, {"role": "assistant"} | message, *HELLO])


def test_an_image_is_refused_once_and_then_becomes_a_note(tiny_server):
    shown = {"role": "user", "content": [{"type": "text", "text": "Look."}, IMAGE]}
    assert "image" in refusal(tiny_server, "/v1/chat/completions", messages=[shown])["message"]
    result = {"role": "tool", "tool_call_id": "1", "content": "Done."}
    for messages in ([shown, *HELLO], [*HELLO, result, shown], [*HELLO, result | {"content": [IMAGE]}]):
        assert "[image left out" in prompt_of(tiny_server, messages)


def test_a_custom_tools_call_has_its_text(tiny_server):
    grammar = {"type": "grammar", "grammar": {"syntax": "regex", "definition": '"[a-z]{3}\n'}}
    tools = [{"type": "custom", "custom": {"name": "note", "format": grammar}}]
    choice = {"type": "custom", "custom": {"name": "note"}}
    body = {"model": "tiny", "messages": HELLO, "tools": tools, "tool_choice": choice, "seed": 1}
    (call,) = tiny_server.client.chat.completions.create(**body).choices[0].message.tool_calls
    assert (call.type, call.custom.name) == ("custom", "note")
    assert re.fullmatch(grammar["grammar"]["definition"], call.custom.input)

    deltas = (chunk["choices"][0]["delta"] for chunk in tiny_server.stream("/v1/chat/completions", **body))
    parts = [part for delta in deltas for part in delta.get("tool_calls", ())]
    assert {part["index"] for part in parts} == {0}
    assert "".join(part["custom"]["input"] for part in parts) == call.custom.input


def test_tokens_can_be_spelt_as_ids(tiny_server):
    (text,) = choices(tiny_server, "/v1/completions", n_probs=2, return_tokens_as_token_ids=True)
    assert text["logprobs"]["tokens"] == [f"token_id:{token}" for token in text["token_ids"]]
    assert all(key.startswith("token_id:") for top in text["logprobs"]["top_logprobs"] for key in top)
    (chat,) = choices(tiny_server, "/v1/chat/completions", n_probs=2, return_tokens_as_token_ids=True)
    entries = chat["logprobs"]["content"]
    assert [entry["token"] for entry in entries] == [f"token_id:{token}" for token in chat["token_ids"]]
    assert all(top["token"].startswith("token_id:") for entry in entries for top in entry["top_logprobs"])


def test_a_chat_tells_of_its_prompt_at_the_top_level(tiny_server):
    asked = {"return_token_ids": True, "prompt_logprobs": 1, "return_prompt_text": True, "max_tokens": 2}
    whole = tiny_server.chat(HELLO, **asked)
    first, *later = tiny_server.stream("/v1/chat/completions", messages=HELLO, **asked)
    for reply in (whole, first):
        assert reply["prompt_text"] == prompt_of(tiny_server, HELLO)
        for name in ("prompt_token_ids", "prompt_logprobs"):
            assert reply[name] == whole["choices"][0][name]
    assert "prompt_token_ids" not in json.dumps(later)
