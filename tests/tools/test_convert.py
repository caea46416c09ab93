import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors import safe_open

from elinvar import LLM, SamplingParams, SetupError
from elinvar.backend.cpu import _kernels
from elinvar.request.options import EngineOptions
from elinvar.tools.convert import convert_model
from elinvar.tools.drafts import draft_of, remove_abandoned_drafts
from tests.support import tiny
from tests.support.fingerprints import base_of
from tests.support.server import run

HELLO = [{"role": "user", "content": "Hello"}]
PARAMS = SamplingParams(seed=0, max_tokens=20, logprobs=2)
STORED = Path(__file__).parent / "format-1"


def behaviour(llm):
    return llm.fingerprint, llm.chat(HELLO, PARAMS)


@pytest.mark.parametrize("quantization", ["none", "int8", "int4"])
def test_a_converted_folder_gives_the_bits_of_quantizing_at_start_up(tmp_path, monkeypatch, quantization):
    # From eight layers on, int4 mixes in 8-bit matrices.
    source = tiny.write_model(
        tmp_path / "source", num_hidden_layers=8, mlp_bias=True, tie_word_embeddings=quantization == "int8"
    )
    result = run("convert", source, "-o", tmp_path / "out", "--quantization", quantization)
    assert result.returncode == 0, result.stderr
    expected = behaviour(LLM(source, quantization=quantization))
    shutil.rmtree(source)
    for kernel_set in _kernels.supported_sets():
        monkeypatch.setenv("ELINVAR_ISA", kernel_set)
        assert behaviour(LLM(tmp_path / "out")) == expected
    with safe_open(tmp_path / "out" / "elinvar.safetensors", "numpy") as file:
        assert file.metadata()["elinvar_format"] == "1"


def test_a_folder_in_format_1_still_opens(tmp_path):
    source = tiny.write_model(tmp_path, num_hidden_layers=1, tie_word_embeddings=True)
    assert behaviour(LLM(STORED)) == behaviour(LLM(source, quantization="int4"))


def test_a_folder_in_format_2_still_gives_its_bits():
    """It holds a gpt-oss with MXFP4 experts. Neither it nor its answer ever changes."""
    stored = STORED.with_name("format-2")
    llm = LLM(stored, threads=1)
    (output,) = llm.generate(
        "Hello, world", SamplingParams(seed=0, max_tokens=12, ignore_eos=True, logprobs=0)
    )
    tokens = [[each.token_id, each.logprob] for each in output.outputs[0].logprobs]
    assert [base_of(llm.fingerprint), tokens] == json.loads((stored / "answer.json").read_text())


def test_a_failed_conversion_leaves_nothing(tiny_model, tmp_path, monkeypatch):
    def disk_full(path, data):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", disk_full)
    with pytest.raises(SetupError, match="No space left"):
        convert_model(str(tiny_model), tmp_path / "out", EngineOptions())
    assert list(tmp_path.iterdir()) == []


def convert_until_signal(model, output, number):
    """Runs the command, which gets a signal once the weights are written. Returns its exit status."""
    script = f"""
import signal
from elinvar.cli.main import main
from elinvar.model.loading import converted
save = converted.save
converted.save = lambda *arguments: (save(*arguments), signal.raise_signal({number}))
main()
"""
    return subprocess.run([sys.executable, "-c", script, "convert", model, "-o", output]).returncode


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_conversion_leaves_nothing(tiny_model, tmp_path, number):
    assert convert_until_signal(tiny_model, tmp_path / "new" / "out", number) == 128 + number
    assert list(tmp_path.iterdir()) == []


def test_what_a_killed_conversion_left_is_removed_by_the_next(tiny_model, tmp_path):
    assert convert_until_signal(tiny_model, tmp_path / "out", signal.SIGKILL) == -signal.SIGKILL
    assert len(list(tmp_path.glob(".out.*/model/elinvar.safetensors"))) == 1
    (tmp_path / ".out.my_notes" / "notes").mkdir(parents=True)
    convert_model(str(tiny_model), tmp_path / "out", EngineOptions())
    assert sorted(path.name for path in tmp_path.iterdir()) == [".out.my_notes", "out"]


def test_the_draft_of_a_running_conversion_is_left_alone(tmp_path):
    with draft_of(tmp_path / "out") as draft:
        remove_abandoned_drafts(tmp_path / "out")
        assert draft.is_dir()


def test_an_existing_folder_is_never_overwritten(tiny_model):
    with pytest.raises(SetupError, match="already exists"):
        convert_model(str(tiny_model), tiny_model, EngineOptions())


def test_a_weight_format_of_a_later_release_is_refused_by_name(tiny_model, tmp_path):
    convert_model(str(tiny_model), tmp_path, EngineOptions())
    file = tmp_path / "elinvar.safetensors"
    file.write_bytes(file.read_bytes().replace(b"bf16", b"q9_k", 1))
    with pytest.raises(SetupError, match="q9_k"):
        LLM(tmp_path)


def test_what_does_not_fit_a_converted_folder_is_refused(tmp_path):
    with pytest.raises(SetupError, match="converted with --quantization int4"):
        LLM(STORED, quantization="int8")
    edited = shutil.copytree(STORED, tmp_path / "edited")
    tiny.edit_json(edited / "config.json", intermediate_size=100)
    with pytest.raises(SetupError, match=r"does not fit config\.json"):
        LLM(edited)
    file = shutil.copytree(STORED, tmp_path / "future") / "elinvar.safetensors"
    file.write_bytes(file.read_bytes().replace(b'"elinvar_format": "1"', b'"elinvar_format": "9"', 1))
    with pytest.raises(SetupError, match=r"format version 9.*upgrade"):
        LLM(tmp_path / "future")
