"""With the lowest versions that pyproject.toml allows, everything works and gives the same answers."""

import json
import os
import subprocess
import sys
import tomllib

import openpyxl
import pytest

from tests.support import tiny, tool_models
from tests.support.environments import ROOT, environment_with_elinvar
from tests.support.gguf_files import write_gguf
from tests.support.hub import serving_hub
from tests.support.server import COMMAND, serving
from tests.support.triton import decode, infer, streaming

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

HELLO = [{"role": "user", "content": "Hello"}]
# llguidance before 1.8 allows other tokens for the first two.
SCHEMAS = [{"type": "integer", "multipleOf": 7}, tool_models.SCHEMA, {"type": "string", "format": "date"}]


@pytest.fixture(scope="module")
def lowest(tmp_path_factory):
    """The command `elinvar`, in an environment with each dependency's lowest version that has a wheel."""
    python = environment_with_elinvar(tmp_path_factory.mktemp("lowest"))
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    flags = ["--quiet", "--python", python, "--resolution", "lowest-direct", "--only-binary", ":all:"]
    subprocess.run([sys.executable, "-m", "uv", "pip", "install", *flags, *dependencies], check=True)
    return [python, "-m", "elinvar"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tool_models.write_tool_model(tmp_path_factory.mktemp("models") / "hermes", "hermes")


def output_of(command, *arguments, env=None, typed=""):
    done = subprocess.run(
        [*command, *map(str, arguments)],
        input=typed,
        capture_output=True,
        text=True,
        env=os.environ | (env or {}),
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    return done.stdout


def answers_of(server):
    seeded = {"seed": 1, "max_tokens": 40}
    long_prompt = "one two three 12345 " * 4000
    formats = [{"type": "json_schema", "json_schema": {"name": "a", "schema": schema}} for schema in SCHEMAS]
    chunks = server.stream("/v1/chat/completions", messages=HELLO, **seeded)
    response = server.post("/v1/responses", input="Hello", temperature=0, max_output_tokens=16)
    refused = server.http.post("/v1/completions", json={"prompt": "one", "temperature": "hot"})
    with streaming(server) as stream:
        stream.send("a", text_input="one", max_tokens=8, seed=1, stream=True)
        streamed = stream.until_final()
    assert server.metrics() and server.http.get("/ui").status_code == 200
    return {
        "fingerprint": server.complete(prompt="one", **seeded)["system_fingerprint"],
        "completion": server.complete(prompt="one", logprobs=2, echo=True, n=2, **seeded)["choices"],
        "stream": "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks),
        "formats": [server.chat(HELLO, response_format=each, n=4, **seeded)["choices"] for each in formats],
        "regex": server.complete(prompt="one", guided_regex="[a-f]{3}-[0-9]+", **seeded)["choices"],
        "calls": server.chat(HELLO, tools=tool_models.TOOLS, tool_choice="required", seed=1, max_tokens=200)[
            "choices"
        ],
        "tokens": server.post("/tokenize", prompt=long_prompt)["tokens"],
        "refusal": (refused.status_code, refused.json()["error"]["param"]),
        "responses": [item["content"] for item in response["output"]],
        "anthropic": server.post("/v1/messages", messages=HELLO, temperature=0, max_tokens=8)["content"],
        "tgi": server.post("/generate", inputs="one", parameters={"max_new_tokens": 8}),
        "triton": server.post("/v2/models/ensemble/generate", text_input="one", max_tokens=8)["text_output"],
        "triton's gRPC": infer(server, text_input="one", max_tokens=8, seed=1),
        "triton's stream": "".join(response["text_output"][0] for response in streamed),
        "jetstream": decode(server, "one"),
    }


def test_every_protocol(lowest, model):
    with serving(model, command=lowest) as old, serving(model) as new:
        assert answers_of(old) == answers_of(new)


def test_batch_on_a_converted_model(lowest, model, tmp_path):
    book = openpyxl.Workbook()
    for row in [("prompt", "system", "max_tokens"), ("one", None, 8), ("Hello", "Be brief.", 8)]:
        book.active.append(row)
    book.save(tmp_path / "rows.xlsx")

    def results(command, folder):
        output_of(command, "convert", model, "--output", folder / "int4", "--quantization", "int4")
        output_of(
            command, "batch", folder / "int4", "--input", tmp_path / "rows.xlsx", "--output", folder / "out"
        )
        lines = (folder / "out").read_text().splitlines()
        return [json.loads(line)["response"]["body"]["choices"] for line in lines]

    assert results(lowest, tmp_path / "old") == results(COMMAND, tmp_path / "new")


def test_chat_with_a_gguf_file(lowest, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
    rotary = {"rope_type": "default", "rope_theta": 10000.0}
    folder = tiny.write_model(tmp_path / "folder", "float32", rope_parameters=rotary, **sizes)
    file = write_gguf(folder, tmp_path / "model.gguf", lambda name: "Q5_0")

    def chat(command, cache):
        flags = ["--seed", 1, "--max-tokens", 20]
        return output_of(command, "chat", file, *flags, typed="Hello\n", env={"XDG_CACHE_HOME": str(cache)})

    assert chat(lowest, tmp_path / "old") == chat(COMMAND, tmp_path / "new")


def test_a_download_and_a_start_from_the_cache(lowest, model, tmp_path):
    flags = ["--prompt", "one", "--seed", 1, "--max-tokens", 20]
    expected = output_of(lowest, "generate", model, *flags[2:], typed="one")
    assert output_of(COMMAND, "generate", model, *flags) == expected
    with serving_hub(model, tmp_path / "cache") as hub:
        assert output_of(lowest, "generate", "owner/model", *flags, env=hub.env) == expected
        hub.downloads.clear()
        assert output_of(lowest, "generate", "owner/model", *flags, env=hub.env) == expected
        assert hub.downloads == []


def test_bench_as_a_client(lowest, tiny_server):
    flags = ["--rate", 200, "--requests", 10, "--output-tokens", 5, "--json"]
    (result,) = json.loads(output_of(lowest, "bench", tiny_server.url, *flags))
    assert round(result["output_tokens_per_second"] * result["seconds"]) == 50
