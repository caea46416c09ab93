"""Ollama's own clients and LangChain's, on `elinvar compat ollama` with several models."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import ollama
import pydantic
import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_ollama import ChatOllama, OllamaEmbeddings

from tests.support import tiny
from tests.support.scripted import DEFAULT_REPLY, call, write_scripted_model
from tests.support.server import COMMAND, running

AGENT = "agent:3b"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
SCRIPT = {
    "Is it warm?": call("weather", city="Bern"),
    "21 degrees": "It is warm.",
    "Ponder": ["<think>", "Slowly.", "</think>", "Done\x85."],
}
QUESTION = {"role": "user", "content": "Is it warm?"}
LONG = "word " * 300


def weather(city: str) -> str:
    """Tells a city's temperature.

    Args:
        city: Its name.
    """
    return "21 degrees"


class Verdict(pydantic.BaseModel):
    is_warm: bool


def spoil_the_tilde(weights):
    token = len(tiny.SPECIAL) + ord("~") - ord("!")
    weights["model.embed_tokens.weight"][token] = np.nan


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ollama")
    agent = write_scripted_model(folder / "agent", SCRIPT, context=4096)
    base = tiny.write_model(folder / "base", edit=spoil_the_tilde)
    tiny.edit_json(base / "tokenizer_config.json", chat_template=None)
    models = [f"{AGENT}={agent}", f"base={base}", f"embed={EMBEDDER}"]
    variables = {"OLLAMA_HOST": "127.0.0.1:0", "OLLAMA_CONTEXT_LENGTH": "2048", "OLLAMA_ORIGINS": "addon://*"}
    with running([*COMMAND, "compat", "ollama", *models], variables) as started:
        yield started


@pytest.fixture(scope="module")
def client(server):
    with ollama.Client(server.url) as opened:
        yield opened


def openai_vectors(server, texts, **fields):
    data = server.post("/v1/embeddings", model="embed", input=texts, **fields)["data"]
    return bits([each["embedding"] for each in data])


def bits(vectors):
    return np.array(vectors, np.float32).tobytes()


def test_a_call_comes_whole_and_its_result_goes_back(client):
    message = client.chat(AGENT, [QUESTION], tools=[weather]).message
    (only,) = message.tool_calls
    assert (message.content, only.function.name, only.function.arguments) == ("", "weather", {"city": "Bern"})
    parts = list(client.chat(AGENT, [QUESTION], tools=[weather], stream=True))
    assert [part.message.tool_calls for part in parts] == [[only], None]
    result = {"role": "tool", "tool_name": "weather", "content": weather(**only.function.arguments)}
    assert client.chat(AGENT, [QUESTION, message, result], tools=[weather]).message.content == "It is warm."


def test_thinking_is_apart_and_can_be_turned_off(client):
    pondering = [{"role": "user", "content": "Ponder"}]
    for think in (None, True, "high"):
        parts = [part.message for part in client.chat(AGENT, pondering, think=think, stream=True)]
        assert "".join(part.thinking or "" for part in parts) == "Slowly."
        assert "".join(part.content for part in parts) == "Done\x85."
    assert client.generate(AGENT, "Ponder").thinking == "Slowly."
    assert client.chat(AGENT, pondering, think=False, options={"num_predict": 9}).message.thinking is None


def test_a_model_without_a_template_continues_the_prompt(server, client):
    expected = server.complete(model="base", prompt="one", seed=1, max_tokens=8)["choices"][0]["text"]
    first = client.generate("base:latest", "one", options={"seed": 1, "num_predict": 8})
    assert first.response == expected
    second = client.generate("base", "one", context=first.context, options={"num_predict": 1})
    assert second.prompt_eval_count == len(first.context) + first.prompt_eval_count


def test_vectors_have_the_bits_of_the_openai_route(server, client):
    texts = ["one", "Two words, or a few more."]
    reply = client.embed("embed", texts)
    assert bits(reply.embeddings) == openai_vectors(server, texts)
    assert reply.prompt_eval_count == 3 + 10
    assert bits(client.embed("embed", texts, dimensions=8).embeddings) == openai_vectors(
        server, texts, dimensions=8
    )
    assert bits([client.embeddings("embed", "one").embedding]) == openai_vectors(server, ["one"])
    assert client.embed("embed", keep_alive="5m").embeddings == []


def test_a_long_text_is_truncated_only_on_request(server, client):
    with pytest.raises(
        ollama.ResponseError, match=r"input\[1\] has 302 tokens, but the limit is 256.*truncate"
    ):
        client.embed("embed", ["one", LONG])
    truncated = client.embed("embed", LONG, truncate=True)
    assert bits(truncated.embeddings) == openai_vectors(server, ["word " * 254])


@pytest.mark.parametrize(("model", "given"), [("embed", []), ("embed", ""), ("embed", [""]), (AGENT, "one")])
def test_nothing_to_embed_or_no_embedder_is_refused(client, model, given):
    with pytest.raises(ollama.ResponseError, match=r"^(input|model).*status code: 400"):
        client.embed(model, given)


def test_the_models_are_described(server, client):
    names = [AGENT, "base:latest", "embed:latest"]
    assert (
        [each.model for each in client.list().models] == [each.model for each in client.ps().models] == names
    )
    assert [client.show(name).capabilities for name in names] == [
        ["completion", "tools", "thinking"],
        ["completion"],
        ["embedding"],
    ]
    shown = client.show("embed")
    assert (shown.modelinfo["bert.context_length"], shown.modelinfo["bert.embedding_length"]) == (256, 384)
    assert (shown.details.family, shown.details.parameter_size[:3]) == ("bert", "22.")
    older = server.post("/api/show", name=AGENT)
    assert older["model_info"]["llama.context_length"] == 2048 and "<tool_call>" in older["template"]
    assert re.fullmatch(r"\d+\.\d+\.\d+", server.http.get("/api/version").json()["version"])
    assert (server.http.get("/").text, server.http.head("/").status_code) == ("Ollama is running", 200)


def test_an_empty_request_unloads_and_loads_a_model(client):
    def loaded():
        return [each.model for each in client.ps().models]

    assert client.generate("base", keep_alive=0).done_reason == "unload"
    assert loaded() == [AGENT, "embed:latest"]
    assert client.chat("base").done_reason == "load"
    assert "base:latest" in loaded()
    assert client.generate("embed").done_reason == "load"
    with pytest.raises(ollama.ResponseError, match=r"is an embedder.*status code: 400"):
        client.generate("embed", "one")


def test_a_served_model_can_be_pulled_and_the_store_says_what_to_do(client, tmp_path):
    assert client.pull("embed").status == "success"
    assert [part.status for part in client.pull(AGENT, stream=True)] == ["success"]
    (tmp_path / "blob").write_bytes(b"GGUF")
    for attempt in (
        lambda: client.pull("other"),
        lambda: client.push(AGENT),
        lambda: client.create("new", from_=AGENT),
        lambda: client.copy(AGENT, "new"),
        lambda: client.delete(AGENT),
        lambda: client.create_blob(tmp_path / "blob"),
    ):
        with pytest.raises(ollama.ResponseError, match=r"no model store.*(start it|upload)"):
            attempt()


@pytest.mark.parametrize(
    ("origin", "status"), [("addon://abc", 200), ("http://localhost:3000", 200), ("https://example.com", 403)]
)
def test_pages_are_allowed_as_in_ollama(server, origin, status):
    assert server.http.get("/api/tags", headers={"origin": origin}).status_code == status


def test_langchain_chats_calls_tools_and_embeds(server):
    model = ChatOllama(
        model=AGENT, base_url=server.url, validate_model_on_init=True, num_ctx=8192, keep_alive=-1
    )
    answer = model.invoke("Hello")
    assert (answer.content, answer.usage_metadata["output_tokens"]) == (DEFAULT_REPLY, 2)
    assert model.invoke("Ponder", reasoning=True).additional_kwargs["reasoning_content"] == "Slowly."
    assert isinstance(
        model.model_copy(update={"seed": 1}).with_structured_output(Verdict).invoke("Hello"), Verdict
    )

    with_tools = model.bind_tools([weather])
    history = [HumanMessage(QUESTION["content"]), with_tools.invoke(QUESTION["content"])]
    (asked,) = history[-1].tool_calls
    assert (
        with_tools.invoke([*history, ToolMessage(weather(**asked["args"]), tool_call_id=asked["id"])]).content
        == "It is warm."
    )

    embeddings = OllamaEmbeddings(model="embed", base_url=server.url, validate_model_on_init=True)
    assert bits(embeddings.embed_documents(["one", "two"])) == openai_vectors(server, ["one", "two"])


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("npm"), reason="needs Node.js and npm")
def test_the_javascript_client(server, tmp_path):
    install = ["npm", "install", "--prefix", tmp_path, "--no-package-lock", "--no-audit", "--no-fund"]
    subprocess.run([*install, "--no-update-notifier", "--ignore-scripts", "ollama@0.6"], check=True)
    program = shutil.copy(Path(__file__).with_name("ollama_client.mjs"), tmp_path)
    found = json.loads(subprocess.check_output(["node", program, server.url]))
    assert found["calls"] == [{"index": 0, "name": "weather", "arguments": {"city": "Bern"}}]
    assert (found["answer"], found["thinking"]) == ("It is warm.", "Slowly.")
    assert bits(found["vectors"]) == openai_vectors(server, ["one"])
    assert (found["names"][0], found["capabilities"], found["pulled"]) == (AGENT, ["embedding"], ["success"])
    assert found["unknown"][0] == 404 and AGENT in found["unknown"][1]
    assert found["deleted"][0] == 400 and "no model store" in found["deleted"][1]


def test_a_failure_in_a_stream_is_its_last_line(client):
    text = ""
    with pytest.raises(ollama.ResponseError, match="generation failed"):
        for part in client.generate("base", "one", format={"const": "ab~cd"}, stream=True):
            text += part.response
    assert text.endswith("ab~")
