"""Downloads, from a stand-in for the hub on loopback."""

import asyncio
import shutil
import signal
import subprocess

import gguf
import pytest
from huggingface_hub import constants

from elinvar import LLM, SetupError
from elinvar.checkpoint.folder import ModelFolder
from elinvar.checkpoint.templates import read_template
from elinvar.model.loading.loader import find_model, read_model
from tests.support import adapters, encoders, families, tiny
from tests.support.gguf_files import write_gguf
from tests.support.hub import serving_hub
from tests.support.server import COMMAND, run
from tests.support.stand_in import standing_in

OPTIONAL_FILES = ["chat_template.jinja", "generation_config.json", "additional_chat_templates/tool_use.jinja"]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    folder = tiny.write_model(tmp_path / "hub")
    tiny.edit_json(folder / "tokenizer_config.json", chat_template=None)
    tiny.edit_json(folder / "generation_config.json", eos_token_id=5)
    (folder / "chat_template.jinja").write_text(tiny.TEMPLATE)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}")
    with serving_hub(folder, tmp_path / "cache") as hub:
        for name, value in (hub.env | {"XDG_CACHE_HOME": str(tmp_path / "own-cache")}).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub.cache))
        yield hub


def find(model="owner/open"):
    return find_model(model, None, None)


def forget_listing(hub, monkeypatch):
    """Makes the cache one that another program filled, with an older version of the hub's library."""
    shutil.rmtree(hub.cache.with_name("own-cache"), ignore_errors=True)
    shutil.rmtree(hub.cache / "models--owner--open" / "trees", ignore_errors=True)
    # It would remember the list in this process.
    monkeypatch.setattr("huggingface_hub.get_cached_repo_tree", None, raising=False)


@pytest.mark.slow
def test_gates_wrong_names_the_cache_and_no_network(tmp_path):
    with serving_hub(families.write_family(tmp_path / "hub", "qwen3"), tmp_path / "cache") as hub:
        write_gguf(hub.folder, hub.folder / "f32.gguf")

        def generate(model, *flags, **more):
            arguments = ["--prompt", "one", "--max-tokens", 5, "--seed", 0, *flags]
            return run("generate", model, *arguments, env=hub.env | more)

        assert "is gated: accept its terms" in generate("owner/gated").stderr
        assert "no such model" in generate("owner/absent").stderr
        assert "no revision 'v2'" in generate("owner/open", "--revision", "v2").stderr
        answer = generate("owner/gated", HF_TOKEN="hf_key")
        assert answer.returncode == 0 and not list(tmp_path.glob("cache/**/*.gguf"))
        assert generate("owner/open/f32.gguf").stdout == answer.stdout
    assert generate("owner/gated").stdout == generate("owner/open/f32.gguf").stdout == answer.stdout
    assert "could not be downloaded" in generate("owner/other").stderr


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"model_type": "mamba"}, "'mamba'"), ({"quantization_config": {"quant_method": "hqq"}}, "hqq")],
)
def test_an_unsupported_model_is_refused_before_its_weights_are_downloaded(hub, changes, message):
    tiny.edit_json(hub.folder / "config.json", **changes)
    with pytest.raises(SetupError, match=message):
        find()
    assert "config.json" in hub.downloads and "model.safetensors" not in hub.downloads


def test_an_unsupported_gguf_file_is_refused_before_it_is_downloaded(hub):
    writer = gguf.GGUFWriter(hub.folder / "model.gguf", "mamba")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    with pytest.raises(SetupError, match="holds a 'mamba' model"):
        find("owner/open/model.gguf")
    assert hub.downloads == []


@pytest.mark.slow
def test_a_cached_copy_that_lacks_a_small_file_is_filled_in(hub, monkeypatch):
    find()
    for name in OPTIONAL_FILES:
        (hub.snapshot("open") / name).unlink()
        assert find().read_bytes(name) == (hub.folder / name).read_bytes()
    forget_listing(hub, monkeypatch)
    (hub.snapshot("open") / "chat_template.jinja").unlink()
    assert read_template(find()) == tiny.TEMPLATE
    assert hub.downloads.count("model.safetensors") == 1


@pytest.mark.slow
def test_only_a_complete_copy_starts_without_the_hub(hub, monkeypatch):
    (hub.folder / "generation_config.json").unlink()
    find()
    requests = hub.requests
    assert read_template(find()) == tiny.TEMPLATE
    assert hub.requests == requests

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    (hub.snapshot("open") / "chat_template.jinja").unlink()
    with pytest.raises(SetupError, match=r"lacks chat_template\.jinja"):
        find()


@pytest.mark.slow
def test_a_copy_that_cannot_be_checked_starts_and_says_what_it_lacks(hub, monkeypatch, caplog):
    find()
    forget_listing(hub, monkeypatch)
    (hub.snapshot("open") / "generation_config.json").unlink()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert find().generation_config == {}
    assert "has no generation_config.json" in caplog.text


def stop_during_download(hub, arguments, number):
    """Returns the exit status of a command that gets a signal while it waits for the slow file."""
    with subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.PIPE, cwd=hub.cache.parent) as process:
        try:
            assert hub.stalled.wait(30)
            process.send_signal(number)
            # The download would last for ever.
            assert b"Traceback" not in process.communicate(timeout=30)[1]
        finally:
            process.kill()
    assert hub.abandoned.wait(30)
    return process.returncode


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "number", "status"),
    [
        ("serve --port 0", signal.SIGINT, 0),
        ("serve --port 0", signal.SIGTERM, 0),
        ("batch rows.jsonl -o out", signal.SIGINT, 130),
        ("batch rows.jsonl -o out", signal.SIGTERM, -signal.SIGTERM),
        ("convert -o out", signal.SIGTERM, 143),
        ("generate --prompt one", signal.SIGINT, 130),
        ("chat", signal.SIGKILL, -signal.SIGKILL),
    ],
)
def test_a_signal_stops_a_download(hub, tmp_path, command, number, status):
    hub.slow_file = "model.safetensors"
    (tmp_path / "rows.jsonl").write_text('"one"\n')
    name, *flags = command.split()
    assert stop_during_download(hub, [name, "owner/open", *flags], number) == status
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_ctrl_c_stops_the_download_of_a_benchmarks_tokenizer(hub):
    hub.slow_file = "tokenizer.json"

    async def main():
        async with standing_in() as server:
            arguments = ["bench", server.url, "--tokenizer", "owner/open"]
            return await asyncio.to_thread(stop_during_download, hub, arguments, signal.SIGINT)

    assert asyncio.run(main()) == 130


@pytest.mark.slow
@pytest.mark.parametrize("has_tokenizer_json", [True, False])
def test_one_copy_of_the_weights_and_of_the_vocabulary_is_downloaded(hub, has_tokenizer_json):
    (hub.folder / "original").mkdir()
    for name in (
        "consolidated.safetensors",
        "original/model.safetensors",
        "tekken.json",
        "chat_template.json",
    ):
        (hub.folder / name).write_text(f'{{"name": "{name}"}}')  # Equal files are downloaded once.
    if not has_tokenizer_json:
        (hub.folder / "tokenizer.json").unlink()
    assert find().has("chat_template.json")
    assert [name for name in hub.downloads if name.endswith(".safetensors")] == ["model.safetensors"]
    assert ("tekken.json" in hub.downloads) != has_tokenizer_json


def test_an_adapter_on_the_hub_finds_its_base_and_then_needs_no_network(hub, tiny_model):
    for name in ("config.json", "model.safetensors"):
        (hub.folder / name).unlink()
    adapters.write_tiny(hub.folder, base_model_name_or_path=str(tiny_model))
    fingerprint = LLM("owner/open").fingerprint
    asked = hub.requests
    assert "-lora1." in fingerprint == LLM(hub.folder).fingerprint
    assert LLM(tiny_model, lora_modules={"a": "owner/open"}).adapters["a"][-16:] == fingerprint[-16:]
    assert hub.requests == asked
    with pytest.raises(SetupError, match="is a LoRA adapter, and a whole model is needed"):
        read_model(find())


@pytest.mark.slow
def test_a_mirror_that_announces_a_commit_that_it_lacks(hub):
    hub.announced_commit = "b" * 40
    assert find().path == hub.snapshot("open")
    requests = hub.requests
    assert read_template(find()) == tiny.TEMPLATE
    assert hub.requests == requests


MODULES = [encoders.pooling("cls"), encoders.dense(encoders.HIDDEN, 8), encoders.NORMALIZE]
OTHER_COPIES = ["pytorch_model.bin", "2_Dense/pytorch_model.bin", "onnx/config.json", "openvino/model.xml"]


@pytest.fixture
def embedder_hub(hub, tmp_path):
    hub.folder = encoders.write_embedder(tmp_path / "embedder", modules=MODULES)
    return hub


def files_in(folder):
    return {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}


@pytest.mark.slow
@pytest.mark.parametrize("is_nested", [False, True])
def test_the_modules_come_and_other_copies_of_the_weights_do_not(embedder_hub, is_nested, caplog):
    folder = encoders.nest(embedder_hub.folder) if is_nested else embedder_hub.folder
    needed = files_in(folder)
    for name in OTHER_COPIES:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)
    assert read_model(find()).describe() == read_model(ModelFolder(folder)).describe()
    assert files_in(embedder_hub.snapshot("open")) == needed
    requests = embedder_hub.requests
    find()
    assert embedder_hub.requests == requests
    assert not caplog.text


@pytest.mark.slow
def test_a_copy_that_transformers_cached_gets_its_modules(embedder_hub, monkeypatch):
    expected = files_in(find().root)
    for name in expected - {"config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}:
        (embedder_hub.snapshot("open") / name).unlink()
    forget_listing(embedder_hub, monkeypatch)
    assert files_in(find().root) == expected


@pytest.mark.slow
def test_a_module_that_is_not_served_is_refused_before_the_weights_are_downloaded(embedder_hub):
    encoders.write_modules(embedder_hub.folder, [*MODULES, ("CNN", {}, {})])
    with pytest.raises(SetupError, match="CNN"):
        find()
    assert not [name for name in embedder_hub.downloads if name.endswith(".safetensors")]
