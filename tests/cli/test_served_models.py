"""The names of several models, and which flags each of them gets."""

from contextlib import nullcontext

import pytest

from elinvar.cli.main import app
from elinvar.cli.model_flags import with_options
from elinvar.cli.served_models import named_models
from elinvar.errors import SetupError
from elinvar.request.options import DEFAULT_MODEL, EngineOptions
from elinvar.server import lifecycle, logs


@pytest.fixture
def served(monkeypatch):
    """What a command line would serve."""
    monkeypatch.setattr(logs, "server_logging", nullcontext)

    def parse(*words):
        calls = []
        monkeypatch.setattr(lifecycle, "serve", lambda models, *_: calls.append(models))
        app(["serve", *map(str, words)], exit_on_error=False)
        return calls[0]

    return parse


def test_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lr=0.1").mkdir()
    words = ["a/b", "llama3.2:3b=c/d", "lr=0.1", "best=lr=0.1", "./gone=1", "o/again=a/b"]
    assert list(named_models(words, None).items()) == [
        ("a/b", "a/b"),
        ("llama3.2:3b", "c/d"),
        ("lr=0.1", "lr=0.1"),
        ("best", "lr=0.1"),
        ("./gone=1", "./gone=1"),
        ("o/again", "a/b"),
    ]


def test_the_ways_to_give_one_model(served, monkeypatch):
    plain = EngineOptions()
    assert served() == {DEFAULT_MODEL: (DEFAULT_MODEL, plain)}
    assert served("--model", "a/b", "--served-model-name", "x") == served("x=a/b") == {"x": ("a/b", plain)}
    assert served("a/b", "--task", "embed") == served("a/b", "--set", "b.task=embed")
    monkeypatch.setenv("ELINVAR_MODEL", "x=a/b")
    assert served() == {"x": ("a/b", plain)}
    assert list(served("c/d", "--port", 0, "e/f")) == ["c/d", "e/f"]


def test_each_flag_goes_where_it_fits(served, tiny_model, caplog):
    models = [f"{name}={tiny_model}" for name in ("chat", "o/e-0.6", "short")]
    own = ["e-0.6.task=embed", "short.quantization=", "short.max_model_len=64", "short.allow-empty=false"]
    flags = ["--quantization", "int8", "--speculate", "ngram", "--max-model-len", 128, "--allow-empty"]
    found = served(*models, *flags, *(f"--set={each}" for each in own))
    assert [options for _, options in found.values()] == [
        EngineOptions(quantization="int8", speculate="ngram", max_model_len=128, allow_empty=True),
        EngineOptions(quantization="int8", max_model_len=128, task="embed"),
        EngineOptions(speculate="ngram", max_model_len=64),
    ]
    found = served(*models[:2], "--max-model-len", 2**20)
    assert [options.max_model_len for _, options in found.values()] == [None, None]
    assert "chat keeps its own limit of" in caplog.text


def test_a_converted_folder_keeps_its_recipe(tiny_model, tmp_path, caplog):
    app(["convert", str(tiny_model), "-o", str(tmp_path / "packed"), "--quantization", "int4"])
    sources = {"packed": str(tmp_path / "packed"), "plain": str(tiny_model)}
    found = with_options(sources, EngineOptions(quantization="int8"), [])
    assert [options.quantization for _, options in found.values()] == [None, "int8"]
    assert "packed keeps the quantization" in caplog.text


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("M M", "two models are named"),
        ("a=M a:latest=M", "two models are named 'a'"),
        ("=M", "lacks its name"),
        ("a= M", "lacks its model"),
        ("a=M b=M --served-model-name x", "write x="),
        ("a=M --served-model-name x", "has a name already"),
        ("a=M b=M --task rerank", "--set NAME.task=VALUE"),
        ("a=M b=M --revision main", "--set NAME.revision=VALUE"),
        ("a=M b=M --draft-model M", "describes one text generator"),
        ("a=M b=M --speculate ngram --set a.task=embed --set b.task=embed", "finds none"),
        ("a=M b=M --max-num-seqs 2 --set a.max-num-seqs=3 --set b.max-num-seqs=3", "has no effect"),
        ("a=M b=M --set a=rerank", "NAME.FLAG=VALUE"),
        ("a=M b=M --set c.task=rerank", "one of a, b"),
        ("a=M b=M --set a.port=1", "--port is none"),
        ("a=M b=M --set a.task=score", "a: --task must be one of generate, embed, rerank"),
        ("a=M b=M --set a.max-num-seqs=many", "a: --max-num-seqs must be an integer"),
        ("a=M b=M --set a.task=embed --set a.task=rerank", "twice"),
        ("a=M b=./missing --quantization int8", "^b: "),
    ],
)
def test_what_is_unclear_is_refused(served, tiny_model, line, cause):
    with pytest.raises(SetupError, match=cause):
        served(*(word.replace("M", str(tiny_model)) for word in line.split()))
