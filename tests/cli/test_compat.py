import itertools

import pytest

from elinvar import SetupError
from elinvar.cli.compat import ollama
from tests.support.server import COMMAND, run, running


def translated(*arguments, env=None):
    result = run("compat", *arguments, "--dry-run", env=env)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip(), result.stderr


def test_tgi_flags_and_variables():
    flags = "--model-id a/b -p 80 --max-input-length=3072 --quantize eetq "
    flags += "--sharded true --num-shard 2 --dtype float16 --json-output"
    env = {
        "MAX_TOTAL_TOKENS": "6144",
        "PORT": "1",
        "HOSTNAME": "pod-7f9c",
        "API_KEY": "secret",
        "CUDA_GRAPHS": "0",
    }
    line, notes = translated("tgi", *flags.split(), env=env)
    assert line == (
        "elinvar serve a/b --host 0.0.0.0 --port 80 --like-tgi --max-input-tokens 3072 "
        "--max-model-len 6144 --quantization int8 "
        "--max-num-seqs 128 --max-queued-requests 0 --tensor-parallel-size 2 --log-format json"
    )
    assert "ignored: --cuda-graphs --dtype" in notes and "secret" not in line + notes


def test_tgis_adapters():
    line, _ = translated("tgi", "--model-id", "a/b", "--lora-adapters", "c/d, e=/f")
    assert "--lora-modules=c/d=c/d --lora-modules=e=/f" in line


def test_tgis_name_for_a_quantized_checkpoint_is_not_needed():
    line, notes = translated("tgi", "--model-id", "a/b-AWQ", "--quantize", "awq")
    assert "--quantization" not in line
    assert "--quantize awq is not needed" in notes


def test_jetstream_flags(tiny_model, tmp_path):
    flags = "--size=7b --batch_size 8 --max_cache_length=2048 --quantize_weights "
    flags += "--quantize_type=int4_blockwise --noquantize_kv_cache --num_hosts=4 "
    flags += "--sampling_algorithm=topk --topk=5 --tpu_chips=16"
    line, notes = translated(
        "jetstream",
        f"--checkpoint_path={tiny_model}/model.safetensors",
        f"--tokenizer_path={tmp_path}/t.json",
        *flags.split(),
    )
    assert line == (
        f"elinvar serve {tiny_model} --tokenizer {tmp_path}/t.json --host 0.0.0.0 --grpc-port 9000 "
        "--port 9001 --max-num-seqs 8 "
        "--max-model-len 2048 --max-input-tokens 1024 --quantization int4 --tensor-parallel-size 4 "
        "--jetstream-temperature 1 --jetstream-top-k 5"
    )
    assert "ignored: --size --tpu_chips" in notes


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("tgi --quantize exl2", "exl2 is not supported"),
        ("tgi --rope-factor 2", "would change the answers"),
        ("tgi --port x", "whole number"),
        ("jetstream --size=7b", "--checkpoint_path is required"),
    ],
)
def test_what_cannot_be_translated_is_refused(arguments, words):
    result = run("compat", *arguments.split())
    assert result.returncode == 1 and words in result.stderr


def test_compat_tgi_serves_with_tgis_metrics_and_any_model_name(tiny_model):
    arguments = [*COMMAND, "compat", "tgi", "--hostname", "127.0.0.1", "--port", "0", "--api-key", "key"]
    with running(arguments, {"MODEL_ID": str(tiny_model)}) as server:
        assert server.http.get("/info").status_code == 401
        server.http.headers["authorization"] = "Bearer key"
        generated = server.chat("Hello", model="tgi", max_tokens=3)["usage"]["completion_tokens"]
        metrics = server.metrics()
        assert [
            metrics[f"tgi_{name}"] for name in ("request_success", "queue_size", "batch_current_size")
        ] == [1, 0, 0]
        assert metrics["tgi_request_generated_tokens_sum"] == generated
        assert "elinvar serve" in server.log()


def from_ollama(monkeypatch, *words, **variables):
    """The flags that `serve` gets, with their values, and the translation."""
    monkeypatch.setattr("os.environ", {f"OLLAMA_{name}": value for name, value in variables.items()})
    translation = ollama.translate(words)
    return dict(itertools.pairwise(translation.arguments)), translation


@pytest.mark.parametrize(
    ("given", "host", "port"),
    [
        ("", "127.0.0.1", 11434),
        ("0.0.0.0", "0.0.0.0", 11434),
        (' "0.0.0.0:8080"\r', "0.0.0.0", 8080),
        (":8080", "0.0.0.0", 8080),
        ("localhost", "localhost", 11434),
        ("http://localhost", "localhost", 80),
        ("http://127.0.0.2:11435/ollama/", "127.0.0.2", 11435),
        ("::1", "::1", 11434),
        ("[::]", "::", 11434),
        ("[::1]:0", "::1", 0),
    ],
)
def test_ollamas_host_in_every_spelling(monkeypatch, given, host, port):
    flags, _ = from_ollama(monkeypatch, HOST=given)
    assert (flags["--host"], flags["--port"]) == (host, str(port))


def test_each_of_ollamas_variables_is_translated_or_named(monkeypatch):
    flags, translation = from_ollama(
        monkeypatch,
        *["llama3.2:3b=a/b", "a/c", "--max-num-seqs=8", "--api-key", "secret"],
        CONTEXT_LENGTH="8192",
        NUM_PARALLEL="4",
        MAX_QUEUE="64",
        KV_CACHE_TYPE="q8_0",
        ORIGINS="chrome-extension://*, https://example.com",
        KEEP_ALIVE="-1",
        FLASH_ATTENTION="1",
    )
    assert translation.arguments[:2] == ["llama3.2:3b=a/b", "a/c"]
    expected = {"--max-model-len": "8192", "--max-queued-requests": "64", "--kv-cache-dtype": "int8"}
    assert flags.items() >= expected.items()
    assert "--max-num-seqs" not in flags and translation.arguments[-1] == "--max-num-seqs=8"
    assert flags["--allowed-origins"].startswith("chrome-extension://*,https://example.com,http://localhost,")
    notes = "\n".join(translation.notes)
    assert "OLLAMA_KEEP_ALIVE has no effect" in notes and "ignored: OLLAMA_FLASH_ATTENTION" in notes
    assert translation.environment == {"ELINVAR_API_KEY": "secret"} and "secret" not in translation.arguments


@pytest.mark.parametrize(
    ("words", "variables", "cause"),
    [
        (["llama3.2:3b"], {}, "Give llama3.2:3b=MODEL"),
        ([], {"HOST": "0.0.0.0:99999"}, "OLLAMA_HOST must be an address"),
        ([], {"HOST": "https://example.com"}, "--ssl-certfile"),
        ([], {"CONTEXT_LENGTH": "8k"}, "OLLAMA_CONTEXT_LENGTH must be a whole number"),
        ([], {"KV_CACHE_TYPE": "q3"}, "must be one of f16, q8_0, q4_0"),
        ([], {"AUTH": "1"}, "OLLAMA_AUTH is not supported"),
    ],
)
def test_what_ollama_is_given_may_be_refused(monkeypatch, words, variables, cause):
    with pytest.raises(SetupError, match=cause):
        from_ollama(monkeypatch, *words, **variables)
