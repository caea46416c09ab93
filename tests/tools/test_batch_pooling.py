"""`elinvar batch` with an embedder or a reranker."""

import io
import json
from pathlib import Path

import pytest

from elinvar import LLM, SetupError
from elinvar.tools.batch.bodies import RowDefaults
from elinvar.tools.batch.options import InputOptions
from elinvar.tools.batch.reading.source import Source
from elinvar.tools.batch.survey import early_survey
from tests.support.encoders import write_embedder, write_reranker
from tests.support.server import run

LONG = "one two " * 400


def batch(model, folder, rows, *flags):
    (folder / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    done = run("batch", model, folder / "in.jsonl", "-o", folder / "out", *flags)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in (folder / "out").read_text().splitlines()]


def source(name, text, **options):
    return Source(io.BytesIO(text.encode()), Path(name), InputOptions(**options))


def fields(task, name, text, **options):
    opened = source(name, text, **options)
    opened.read_for(task)
    return [str(row.error) if row.error else row.fields for row in opened.rows()]


@pytest.mark.slow
def test_texts_get_the_python_apis_vectors_and_a_run_resumes(tmp_path):
    model = write_embedder(tmp_path / "model")
    rows = [
        "one",
        {"id": 7, "Sentence": "two", "temperature": 9},
        {"custom_id": "x", "url": "/v1/embeddings", "body": {"model": "any", "input": ["one", "two"]}},
        {"text": "one", "dimensions": 8.0},
        {"text": LONG, "truncate": True},
        {"id": "long", "text": LONG},
        {"text": ""},
        {"url": "/v1/chat/completions", "body": {}},
    ]
    found = batch(model, tmp_path, rows)
    assert [row["custom_id"] for row in found[:3]] == [None, 7, "x"]
    vectors = [[each["embedding"] for each in row["response"]["body"]["data"]] for row in found[:5]]
    llm = LLM(model)
    one, two = llm.embed(["one", "two"]).tolist()
    assert vectors[:3] == [[one], [two], [one, two]]
    assert vectors[3:] == [
        llm.embed(["one"], dimensions=8).tolist(),
        llm.embed([LONG], truncate=True).tolist(),
    ]
    errors = [row["error"] for row in found[5:]]
    assert [(error["line"], error["param"]) for error in errors] == [(6, "input"), (7, "input"), (8, "url")]
    assert "the limit is 256" in errors[0]["message"] and "--truncate" in errors[0]["message"]

    whole = (tmp_path / "out").read_bytes()
    (tmp_path / "out").write_bytes(whole[: len(whole) // 3])
    refused = run("batch", model, tmp_path / "in.jsonl", "-o", tmp_path / "out", "--truncate")
    assert refused.returncode == 1 and "differs from it in its flags" in refused.stderr
    batch(model, tmp_path, rows)
    assert (tmp_path / "out").read_bytes() == whole


def test_pairs_get_the_python_apis_scores(tmp_path):
    model = write_reranker(tmp_path / "model")
    rows = [
        {"query": "one", "documents": ["two", LONG]},
        {"question": "one", "passage": "two"},
        ["one", "two"],
        {"url": "/v2/rerank", "body": {"query": "one", "documents": ["two"]}},
        {"url": "/score", "body": {"text_1": "one", "text_2": "two"}},
        {"query": "one"},
    ]
    *ranked, scored, bad = batch(model, tmp_path, rows, "--truncate")
    expected = {each.index: each.score for each in LLM(model).rerank("one", ["two", LONG], truncate=True)}
    scores = [
        {each["index"]: each["relevance_score"] for each in row["response"]["body"]["results"]}
        for row in ranked
    ]
    assert scores == [expected, *[{0: expected[0]}] * 3]
    assert scored["response"]["body"]["data"][0]["score"] == expected[0]
    assert "has no document" in bad["error"]["message"]


def test_a_flag_for_another_kind_of_model_is_refused(tiny_model, tmp_path):
    (tmp_path / "in.txt").write_text("one")
    done = run("batch", tiny_model, tmp_path / "in.txt", "-o", tmp_path / "out", "--dimensions", 8)
    assert done.returncode == 1 and "--dimensions does not apply" in done.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("a.txt", "one, two\n\n12\n", {}),
        ("a.csv", 'Seed,Document,n\n1,"one, two",x\n2,12,y\n', {}),
        ("-", "Our corpus\n\nid;page_content\n1;one, two\n2;12\n", {}),
        ("a.json", '{"sentences": ["one, two", "12"]}', {}),
        ("a.jsonl", '{"body": "one, two", "text": "x"}\n{"body": "12"}', {"prompt_column": ["body"]}),
    ],
)
def test_texts_in_any_kind_of_file(name, text, options):
    assert fields("embed", name, text, **options) == [{"prompt": "one, two"}, {"prompt": "12"}]


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("a.csv", "text,Query,label\n12,one?,1\n", {}),
        ("-", "query\tpassage\none?\t12\n", {}),
        ("a.tsv", "one?\t12\n", {"header": False}),
        ("a.csv", "x,12,one?\n", {"header": False, "prompt_column": ["3"], "document_column": ["2"]}),
        ("a.json", '{"pairs": [["one?", "12"]]}', {}),
        ("a.json", '[{"sentence1": "one?", "sentence2": "12"}]', {}),
    ],
)
def test_pairs_in_any_kind_of_file(name, text, options):
    assert fields("rerank", name, text, **options) == [{"prompt": "one?", "document": "12"}]


@pytest.mark.parametrize(
    ("task", "name", "text", "cause"),
    [
        ("embed", "a.csv", "query,text\na,b\n", "could have its text in any of 'query', 'text'"),
        ("rerank", "a.txt", "one\ntwo\n", "a reranker needs a query and a document"),
        ("rerank", "a.csv", "query,good,bad\na,b,c\n", "name one with --document-column"),
        ("rerank", "a.json", '{"queries": ["a"], "documents": ["b"]}', "one object for each query"),
        (None, "a.csv", "a,b\n1,2\n", "has no column named prompt"),
    ],
)
def test_a_file_that_is_unclear_is_refused_before_the_model_loads(task, name, text, cause):
    with pytest.raises(SetupError, match=cause):
        early_survey(source(name, text), RowDefaults(0, {}), task)
