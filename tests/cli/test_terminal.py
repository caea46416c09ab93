"""Piped text, schema files, the commands of `chat`, and hints for other servers' flags."""

import json
import os
import re

import pexpect
import pytest

from elinvar import SamplingParams, SetupError
from elinvar.cli import generate, hints
from elinvar.cli.chat.session import Session
from elinvar.cli.main import app
from elinvar.cli.schema_file import read_schema
from tests.support.server import COMMAND, run, serving

SCHEMA = {"type": "object", "properties": {"é": {"type": "boolean"}}, "required": ["é"]}


def test_generate_takes_piped_text_a_system_message_and_a_schema_file(tiny_model, tiny_llm, tmp_path):
    schema = {"type": "string"}
    (tmp_path / "schema.json").write_text(json.dumps(schema, indent=2), "utf-16")
    flags = [
        "--system",
        "Be brief.",
        "--json-schema",
        tmp_path / "schema.json",
        "--seed",
        1,
        "--max-tokens",
        20,
    ]
    result = run("generate", tiny_model, "--prompt", "Sum up.", *flags, input="\ufeffA text.\n")
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "A text.\n\nSum up."}]
    (expected,) = tiny_llm.chat(messages, SamplingParams(seed=1, max_tokens=20, json_schema=schema))
    assert result.stdout == expected.outputs[0].text + "\n"


def test_a_pipe_needs_no_prompt_and_a_silent_one_holds_nothing_up(monkeypatch, capsys):
    reading, writing = os.pipe()
    with open(reading) as pipe, open(writing, "w"):
        monkeypatch.setattr("sys.stdin", pipe)
        monkeypatch.setattr(generate, "_PIPE_SECONDS", 0)
        assert app.parse_args(["generate"])[1].arguments["prompt"] == "-"
        assert generate._whole_prompt("a", None) == "a"
    assert "is not used. --stdin waits" in capsys.readouterr().err
    with open(os.devnull, "w") as unreadable:  # As under nohup.
        monkeypatch.setattr("sys.stdin", unreadable)
        assert generate._whole_prompt("a", None) == "a"


@pytest.mark.parametrize(
    "content",
    [
        SCHEMA,
        {"name": "a", "strict": True, "schema": SCHEMA},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}},
    ],
)
def test_a_schema_file_may_have_openais_wrapping(tmp_path, content):
    (tmp_path / "a").write_text(json.dumps(content), "utf-8-sig")
    assert json.loads(read_schema(str(tmp_path / "a"))) == SCHEMA


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "nor a readable file"),
        ('{\n"type": "string",\n}', "line [23]"),
        ('{"age": 3}', "not a JSON schema"),
    ],
)
def test_a_bad_schema_file_is_named(tmp_path, content, words):
    if content:
        (tmp_path / "a").write_text(content)
    with pytest.raises(SetupError, match=words):
        read_schema(str(tmp_path / "a"))


class Recorder:
    """A model that keeps what it is asked."""

    name = "recorder"

    def __init__(self):
        self.asked = []

    def answer(self, messages, settings, pieces):
        self.asked.append(([message["content"] for message in messages], settings))
        pieces.append(f"answer {len(self.asked)}")
        return "[done]"


def asked_after(*typed):
    model = Recorder()
    session = Session(model, {}, "S")
    for line in typed:
        session.take(line)
    return model.asked


@pytest.mark.parametrize(
    ("typed", "last"),
    [
        (["a", "/help", "/?", "/history", "/typo", "/clear now", "b"], ["S", "a", "answer 1", "b"]),
        (["a", "/reset", "/system T", "b"], ["T", "b"]),
        (['/system ""', "a", "b", "/undo", "c"], ["a", "answer 1", "c"]),
        (["a", "/retry", "b"], ["S", "a", "answer 2", "b"]),
        (["/etc/hosts is what?"], ["S", "/etc/hosts is what?"]),
        (["/no_think a"], ["S", "/no_think a"]),
        (["//help"], ["S", "/help"]),
    ],
)
def test_commands_are_not_sent_to_the_model(typed, last):
    assert asked_after(*typed)[-1][0] == last


def test_thinking_goes_back_to_the_model_apart_from_its_answer():
    class Thinker(Recorder):
        def answer(self, messages, settings, pieces):
            self.asked = messages
            pieces += ["<think>\nHm", "\n</think>\n\nYes"]
            return "[done]"

    model = Thinker()
    session = Session(model, {}, None)
    session.take("a")
    session.take("b")
    assert model.asked[1] == {"role": "assistant", "reasoning_content": "Hm", "content": "Yes"}


def test_settings_change_only_to_valid_values(capsys):
    typed = ["/set parameter top_k 3", "/set seed=4", "/set top-p 9", "/set stop a b", "/set seed none", "a"]
    assert asked_after(*typed)[0][1] == {"top_k": 3, "stop": "a b"}
    assert "top_p must be" in capsys.readouterr().err


def test_a_saved_conversation_loads_and_is_not_overwritten(tmp_path, capsys):
    file = tmp_path / "my chat.json"
    asked = asked_after("é", f"/save {file}", "/clear", "/system T", f"/save {file}", f"/load {file}", "b")
    assert asked[-1][0] == ["S", "é", "answer 1", "b"]
    assert "File exists" in capsys.readouterr().err


def test_chat_in_a_terminal_with_a_running_server(tiny_server):
    # The model is made to write the code that sets a window's title.
    arguments = [*COMMAND[1:], "chat", tiny_server.url, "--choice", "\x1b]0;title\x07"]
    with pexpect.spawn(COMMAND[0], arguments, env=os.environ | {"TERM": "xterm"}, timeout=100) as terminal:

        def answer_to(keys):
            terminal.send(keys)
            terminal.expect_exact("\n> ")
            return terminal.before.decode()

        assert "owner/tiny at http" in answer_to("")
        assert "/retry" in answer_to("/help\r")
        shown = answer_to('"""one\rtwo"""\r')
        assert "\\x1b]0;title\\x07" in shown and "\x1b]" not in shown
        assert "user: one\r\ntwo" in answer_to("/history\r")
        terminal.sendeof()
        terminal.expect(pexpect.EOF)
    assert terminal.exitstatus == 0


@pytest.mark.slow
def test_chat_sends_the_servers_key(tiny_model):
    with serving(tiny_model, "--api-key", "key") as server:
        refused = run("chat", server.url, input="Hi\n")
        answered = run("chat", server.url, "--choice", "Yes", input="Hi\n", env={"ELINVAR_API_KEY": "key\n"})
    assert refused.returncode == 1 and "give its key with --api-key" in refused.stderr
    assert (answered.returncode, answered.stdout) == (0, "Yes\n")


def test_chat_with_a_server_gives_the_local_models_answers(tiny_server, tiny_llm):
    result = run("chat", "--url", tiny_server.url + "/v1", "--seed", 1, "--max-tokens", 9, input="Hi\n")
    params = SamplingParams(temperature=0.6, top_p=0.9, repetition_penalty=1.05, seed=1, max_tokens=9)
    assert (
        result.stdout == tiny_llm.chat([{"role": "user", "content": "Hi"}], params)[0].outputs[0].text + "\n"
    )


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("serve --ctx_size=4096", "--ctx-size is called --max-model-len"),
        ("serve --temp 1", "each request gives its own"),
        ("generate --temp 1", "is called --temperature"),
        ("generate -a name", "is not for generate, but for serve, as --served-model-name"),
        ("serve --quantization awq", "not needed for a model that is stored so"),
        ("serve --embedding", "files say what it is for"),
        ("serve --task score", "generate, embed and rerank"),
        ("run a/b", "elinvar chat"),
    ],
)
def test_another_servers_flag_gets_a_hint(line, words):
    (hint,) = hints.hints_for(app, line.split())
    assert words in hint


def test_hints_replace_the_parsers_guess():
    result = run("serve", "--dtype", "bfloat16", "-ngl", 99)
    assert result.returncode and "--dtype is not needed" in result.stderr and "-ngl has no" in result.stderr
    assert "--kv-cache-dtype" not in result.stderr


def test_hints_name_only_flags_that_exist_and_are_only_for_those_that_do_not():
    ours = set().union(*(hints._flags_of(app, command) for command in hints._MODEL_COMMANDS))
    texts = [*hints._RENAMED, *hints._EXPLAINED, *hints._VALUES, *hints._COMMANDS.values()]
    assert set(re.findall(r"--[a-z-]+", " ".join(texts))) <= ours
    assert not ours & {*hints._OUR_NAMES, *hints._EXPLANATIONS}
