import json
import random
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from elinvar import SamplingParams, SetupError
from elinvar.tools.batch.results import Results
from tests.support import tiny
from tests.support.server import COMMAND, run, wait_until

HELLO = [{"role": "user", "content": 'Héllo, [a\\"] \u2028'}]
ROWS = [
    "a bare prompt",
    {"id": 7, "prompt": "one", "seed": 5, "n": 2},
    {"messages": HELLO, "max_tokens": 3},
    {
        "custom_id": "x",
        "method": "POST",
        "url": "/v1/chat/completions",
        "body": {"model": "any", "messages": HELLO, "seed": 1},
    },
]
CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
STORED = Path(__file__).with_name("batch-format-1.jsonl")


def batch(model, folder, content, *flags):
    (folder / "in").write_bytes(content if isinstance(content, bytes) else content.encode())
    return run("batch", model, folder / "in", "-o", folder / "out", "--max-tokens", 6, *flags)


def results(folder):
    return [json.loads(line) for line in (folder / "out").read_bytes().split(b"\n")[:-1]]


def test_every_kind_of_row_in_order_and_bad_ones_spoil_nothing(tiny_model, tiny_llm, tmp_path):
    bad = b'\n{"prompt": \n[1]\n{"prompt": "\xff"}\n'
    bad += b'{"custom_id": "y", "prompt": "a", "top_p": 9}\n{"url": "/v1/embeddings", "body": {}}\n'
    result = batch(tiny_model, tmp_path, CLEAN.encode() + bad + b'{"prompt": "a bare prompt", "score": NaN}')
    assert result.returncode == 0 and "10 results, of which 5 are errors" in result.stderr
    found = results(tmp_path)
    assert [row["custom_id"] for row in found] == [None, 7, None, "x", None, None, None, "y", None, None]
    errors = [(row["error"]["line"], row["error"]["param"]) for row in found if row["error"]]
    assert errors == [(6, "row"), (7, "row"), (8, "row"), (9, "top_p"), (10, "url")]
    first, second, _, fourth, last = (row["response"]["body"]["choices"] for row in found if row["response"])
    assert first[0]["seed"] != last[0]["seed"]
    assert (
        first[0]["text"]
        == tiny_llm.generate(ROWS[0], SamplingParams(seed=first[0]["seed"], max_tokens=6))[0].outputs[0].text
    )
    assert [c["text"] for c in second] == [
        s.text for s in tiny_llm.generate("one", SamplingParams(seed=5, n=2, max_tokens=6))[0].outputs
    ]
    assert (
        fourth[0]["message"]["content"]
        == tiny_llm.chat(HELLO, SamplingParams(seed=1, max_tokens=6))[0].outputs[0].text
    )


def test_a_spreadsheet_on_standard_input_gives_the_clean_files_results(tiny_model, tiny_llm, tmp_path):
    clean = [
        {"id": "007", "prompt": "one; two", "temperature": 0.5},
        {"id": "b", "prompt": "Hello", "system": "Be brief."},
    ]
    flags = ["--regex", "[a-f]{4}"]
    assert batch(tiny_model, tmp_path, "\n".join(map(json.dumps, clean)), *flags).returncode == 0
    sheet = (
        'March;;;\r\nID;Question;Temperature;System prompt\r\n007;"one; two";0,5;\r\nb;Hello;;Be brief.\r\n'
    )
    piped = run("batch", tiny_model, "-", "-o", "-", "--max-tokens", 6, *flags, input=sheet)
    assert piped.stdout == (tmp_path / "out").read_text()
    assert "standard input: header on line 2; prompts in 'Question'" in piped.stderr

    raw, chat = (row["response"]["body"] for row in results(tmp_path))
    assert re.fullmatch("[a-f]{4}", raw["choices"][0]["text"])
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    params = SamplingParams(seed=chat["choices"][0]["seed"], max_tokens=6, regex="[a-f]{4}")
    (expected,) = tiny_llm.chat(messages, params)
    assert chat["choices"][0]["message"]["content"] == expected.outputs[0].text
    assert chat["usage"]["prompt_tokens"] == len(expected.prompt_token_ids)


def test_a_run_in_which_no_row_succeeds_fails(tiny_model, tmp_path):
    result = batch(tiny_model, tmp_path, '{"id": 1, "prompt": "a", "temperature": NaN}\n{"id": 2}')
    assert result.returncode == 1
    assert re.search("no row succeeded.* line 1: temperature .* not nan", result.stderr)
    assert [row["custom_id"] for row in results(tmp_path)] == [1, 2]


def test_a_killed_run_resumes_to_the_same_file(tiny_model, tmp_path):
    (tmp_path / "in").write_text("".join(f'{{"prompt": "row {i}", "max_tokens": 60}}\n' for i in range(400)))
    arguments = ["batch", str(tiny_model), tmp_path / "in", "-o"]
    assert run(*arguments, tmp_path / "unbroken").returncode == 0
    with subprocess.Popen([*COMMAND, *arguments, tmp_path / "out", "--max-num-seqs", "2"]) as process:
        wait_until(lambda: (tmp_path / "out").exists() and (tmp_path / "out").stat().st_size > 5000)
        process.kill()
    assert 0 < len(results(tmp_path)) < 400
    assert run(*arguments, tmp_path / "out").returncode == 0
    assert (tmp_path / "out").read_bytes() == (tmp_path / "unbroken").read_bytes()


@pytest.mark.parametrize(
    ("content", "flags", "words"),
    [
        (CLEAN + '"more"', [], "its input"),
        (CLEAN, ["--quantization", "int8"], "its fingerprint"),
        (CLEAN, ["--top-k", 3], "its flags"),
    ],
)
def test_another_run_is_not_resumed(tiny_model, tmp_path, content, flags, words):
    (tmp_path / "out").write_bytes(STORED.read_bytes())
    result = batch(tiny_model, tmp_path, content, *flags)
    assert result.returncode == 1 and words in result.stderr
    assert (tmp_path / "out").read_bytes() == STORED.read_bytes()


@pytest.mark.slow
def test_a_run_with_other_files_is_not_resumed(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    assert batch(model, tmp_path, CLEAN).returncode == 0
    whole = (tmp_path / "out").read_bytes()
    result = batch(model, tmp_path, CLEAN, "--chat-template", "{{ messages }}")
    assert result.returncode == 1 and "its fingerprint (chat template);" in result.stderr
    tiny.edit_json(model / "config.json", eos_token_id=9)
    tiny.edit_json(model / "tokenizer.json", normalizer={"type": "Lowercase"})
    assert "its fingerprint (tokenizer, end tokens);" in batch(model, tmp_path, CLEAN).stderr
    assert (tmp_path / "out").read_bytes() == whole


@pytest.mark.slow
def test_a_run_that_resumes_on_another_day_keeps_its_date(tiny_model, tmp_path):
    flags = ["--chat-template", "{{ strftime_now('%d %b %Y') }}{{ messages[0].content }}"]
    assert batch(tiny_model, tmp_path, CLEAN, *flags, "--template-date", "2025-01-31").returncode == 0
    whole = (tmp_path / "out").read_bytes()
    (tmp_path / "out").write_bytes(whole[: whole.index(b"\n") + 1])
    assert batch(tiny_model, tmp_path, CLEAN, *flags).returncode == 0
    assert (tmp_path / "out").read_bytes() == whole


def test_results_in_format_1_still_resume(tiny_model, tmp_path):
    (tmp_path / "out").write_bytes(STORED.read_bytes()[:-30])
    result = batch(tiny_model, tmp_path, CLEAN)
    assert result.returncode == 0 and "did not record its tokenizer" in result.stderr
    stored = [json.loads(line) for line in STORED.read_bytes().split(b"\n")[:-1]]
    assert [row["response"]["body"]["choices"] for row in results(tmp_path)] == [
        row["response"]["body"]["choices"] for row in stored
    ]


def test_results_of_an_older_gpu_arithmetic_go_on_under_the_new_name(tmp_path, caplog):
    first, second = STORED.read_bytes().split(b"\n")[:2]
    begun = first.replace(b"elinvar-cpu1", b"elinvar-cuda1.sm90.triton3.4.0") + b"\n"
    (tmp_path / "out").write_bytes(begun)
    stored = json.loads(first)["run"]
    base = stored["fingerprint"].replace("cpu1", "cuda2.sm90.triton3.6.0")
    for other in (stored["fingerprint"], base.replace("kv.f16", "kv.int8")):
        with pytest.raises(SetupError, match="model or recipe"):
            Results(tmp_path / "out", stored | {"fingerprint": other})
    for _ in range(2):
        opened = Results(tmp_path / "out", stored | {"fingerprint": f"{base}-00000001.00000002"})
        opened.append({"response": json.loads(second)["response"]})
        opened.close()
    assert "older GPU arithmetic" in caplog.text
    assert (tmp_path / "out").read_bytes().startswith(begun)
    assert [row["response"]["body"]["system_fingerprint"] for row in results(tmp_path)[1:]] == [base] * 2


def test_a_file_cut_at_any_byte_keeps_its_whole_lines(tmp_path):
    whole = STORED.read_bytes()
    described = json.loads(whole.split(b"\n")[0])["run"]
    for cut in [*range(30), *random.Random(0).sample(range(len(whole)), 60), whole.index(b"\n")]:
        (tmp_path / "out").write_bytes(whole[:cut])
        opened = Results(tmp_path / "out", described)
        opened.close()
        assert opened.rows == whole[:cut].count(b"\n")
        assert (tmp_path / "out").read_bytes() == whole[: whole.rfind(b"\n", 0, cut) + 1]


@pytest.mark.parametrize(
    "content", ["my notes", "my notes\n", '{"elinvar_batch":2,"id":"batch_req_0","run":{}}\n']
)
def test_a_foreign_file_is_left_alone(tmp_path, content):
    (tmp_path / "out").write_text(content)
    with pytest.raises(SetupError, match="cannot resume"):
        Results(tmp_path / "out", {})
    assert (tmp_path / "out").read_text() == content


def test_results_that_cannot_be_read_back_can_be_begun_but_not_resumed(tmp_path, monkeypatch):
    """So it is with a redirected standard output on macOS."""
    open_path = Path.open

    def write_only(path, mode, **options):
        if "r" in mode:
            raise PermissionError(13, "Permission denied")
        return open_path(path, mode, **options)

    monkeypatch.setattr(Path, "open", write_only)
    Results(tmp_path / "out", {}).close()
    shutil.copyfile(STORED, tmp_path / "out")
    with pytest.raises(SetupError, match="cannot be read, and so not resumed: Permission denied"):
        Results(tmp_path / "out", {})
