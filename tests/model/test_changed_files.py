"""A file that changes on disk never reaches the answers of a model that is loaded."""

import os
import pickle
import shutil

import pytest

from elinvar import LLM, SamplingParams, SetupError
from elinvar.backend.cpu import CpuBackend
from elinvar.checkpoint.folder import SIDE_FILES, ModelFolder
from elinvar.model.loading.loader import load_model
from elinvar.request.fingerprint import check_same_files
from elinvar.request.options import EngineOptions
from elinvar.text.tokenizer import Tokenizer
from elinvar.tools.convert import convert_model
from tests.support import tiny
from tests.support.gguf_files import write_gguf
from tests.support.server import serving, wait_until

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "now"}}]
PARAMS = SamplingParams(seed=0, max_tokens=8, logprobs=1)


def write_source(folder):
    tiny.write_model(folder, dtype="float32", rope_parameters={"rope_type": "default", "rope_theta": 10000.0})
    (folder / "chat_template.jinja").write_text("Chat: " + tiny.TEMPLATE)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("Tools: " + tiny.TEMPLATE)
    return folder


def write_converted(folder):
    convert_model(str(write_source(folder.with_name("source"))), folder, EngineOptions(quantization="int8"))
    return folder


def write_as_gguf(folder):
    return write_gguf(write_source(folder), folder / "model.gguf")


def overwrite(path):
    with path.open("r+b") as file:
        file.write(b"{" * path.stat().st_size)


def replace(path):
    path.with_name("new").write_text("{}")
    path.with_name("new").replace(path)


def behaviour(llm):
    structured = SamplingParams(seed=0, max_tokens=8, regex="[a-z]+")
    return (
        llm.fingerprint,
        llm.chat(HELLO, PARAMS),
        llm.chat(HELLO, structured),
        llm.chat(HELLO, PARAMS, tools=TOOLS),
    )


@pytest.mark.parametrize("write", [write_source, write_converted, write_as_gguf])
@pytest.mark.parametrize("change", [overwrite, replace, lambda path: os.truncate(path, 0), os.unlink])
@pytest.mark.slow
def test_a_loaded_model_keeps_its_answers(tmp_path, write, change):
    model = write(tmp_path / "model")
    expected = behaviour(LLM(model))
    unused = LLM(model)
    for path in [path for path in tmp_path.rglob("*") if path.is_file()]:
        change(path)
    assert behaviour(unused) == expected


def test_a_folder_is_pickled_with_its_files(tmp_path):
    folder = ModelFolder(write_source(tmp_path / "model"))
    expected = {name: folder.file(name).read_bytes() for name in SIDE_FILES if folder.file(name).exists()}
    shutil.rmtree(tmp_path / "model")
    copy = pickle.loads(pickle.dumps(folder))
    assert {name: copy.read_bytes(name) for name in SIDE_FILES if copy.has(name)} == expected


def test_weights_that_change_while_they_load_are_refused(tmp_path):
    folder = ModelFolder(write_source(tmp_path / "model"))
    with pytest.raises(SetupError, match="changed while it was being loaded"):
        load_model(
            folder, CpuBackend(1), None, lambda done: os.utime(folder.path / "model.safetensors", (0, 0))
        )


def test_a_worker_that_has_read_other_files_than_the_frontend_is_noticed(tmp_path):
    folder = ModelFolder(write_source(tmp_path / "model"))
    check_same_files(LLM(folder.path).fingerprint, folder, Tokenizer(folder), EngineOptions())
    tiny.edit_json(folder.path / "generation_config.json", eos_token_id=9)
    with pytest.raises(SetupError, match="end tokens"):
        check_same_files(LLM(folder.path).fingerprint, folder, Tokenizer(folder), EngineOptions())


@pytest.mark.slow
def test_a_server_keeps_its_answers_and_refuses_a_worker_with_other_files(tmp_path):
    model = write_converted(tmp_path / "model")
    template = shutil.copy(model / "chat_template.jinja", tmp_path)
    expected = LLM(model).chat(HELLO, PARAMS)[0].outputs[0].text
    saved = shutil.copytree(model, tmp_path / "saved")

    with serving(model, "--chat-template", template) as server:

        def answer():
            return server.chat(HELLO, seed=0, max_tokens=8)["choices"][0]["message"]["content"]

        os.unlink(template)
        os.truncate(model / "elinvar.safetensors", 0)
        assert answer() == expected

        shutil.copy(saved / "elinvar.safetensors", model)
        tiny.edit_json(model / "config.json", eos_token_id=9)
        server.worker().kill()
        wait_until(lambda: "answers would differ" in server.log())
        shutil.copy(saved / "config.json", model)
        wait_until(lambda: server.http.get("/health").status_code == 200)
        assert answer() == expected
