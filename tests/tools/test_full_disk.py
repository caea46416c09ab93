"""A disk that fills up gives one line, and spoils nothing. A limit on the size of files stands for it."""

import asyncio
import resource
import subprocess
from functools import partial

import pytest

from tests.support.server import COMMAND, run
from tests.support.stand_in import standing_in

pytestmark = pytest.mark.slow


def with_room(size):
    return {
        "preexec_fn": partial(resource.setrlimit, resource.RLIMIT_FSIZE, (size, size)),
        # Under the limit Python would store cut-off bytecode, which breaks later imports.
        "env": {"PYTHONDONTWRITEBYTECODE": "1"},
    }


def only_line(result):
    assert result.returncode
    (line,) = result.stderr.splitlines()
    return line


def test_a_batch_resumes_once_there_is_room(tiny_model, tmp_path):
    (tmp_path / "in").write_text('"a prompt"\n' * 20)
    arguments = ["batch", tiny_model, tmp_path / "in", "--max-tokens", 4, "-o"]
    line = only_line(run(*arguments, tmp_path / "out", **with_room(3000)))
    whole_lines = (tmp_path / "out").read_bytes().count(b"\n")
    assert whole_lines and line.endswith(f"File too large; run again to resume after row {whole_lines}")
    assert run(*arguments, tmp_path / "out").returncode == 0
    assert (tmp_path / "out").read_text() == run(*arguments, "/dev/stdout").stdout


def test_a_piped_input_that_cannot_be_kept(tiny_model, tmp_path):
    rows = '"a prompt"\n' * 10_000
    result = run("batch", tiny_model, "/dev/stdin", "-o", tmp_path / "out", input=rows, **with_room(3000))
    assert "File too large" in only_line(result)


def test_a_conversion_leaves_nothing(tiny_model, tmp_path):
    result = run("convert", tiny_model, "-o", tmp_path / "new" / "out", **with_room(3000))
    assert only_line(result).endswith("out could not be written: File too large")
    assert list(tmp_path.iterdir()) == []


def test_no_part_of_an_audit_record_is_left(tmp_path):
    async def main():
        async with standing_in() as server:
            arguments = ["audit", server.url, "--save", tmp_path / "record"]
            return await asyncio.to_thread(run, *arguments, **with_room(300))

    assert only_line(asyncio.run(main())).endswith("record cannot be written: File too large")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "command",
    ["generate {model} --prompt one --max-tokens 2", "audit {url} --check stream"],
)
def test_standard_output(tiny_model, command):
    async def main(full):
        async with standing_in() as server:
            arguments = [*COMMAND, *command.format(model=tiny_model, url=server.url).split()]
            return await asyncio.to_thread(
                subprocess.run, arguments, stdout=full, stderr=subprocess.PIPE, text=True
            )

    with open("/dev/full", "w") as full:
        assert "No space left on device" in only_line(asyncio.run(main(full)))
