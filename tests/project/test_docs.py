import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.release.test_surface import COMMANDS, arguments_of

ROOT = Path(__file__).parents[2]
PAGES = {path: path.read_text() for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
FOLDERS = (".ci/", "benchmarks/", "csrc/", "docs/", "examples/", "scripts/", "src/", "tests/")
PATH_ENDINGS = ("/", ".py", ".pyi", ".h", ".cpp", ".md", ".toml")
FLAG = r"(?<![\w-])--[a-z][\w-]*"
# Flags that a page names by themselves, and that belong to `compat`, llama.cpp or a script.
OTHER_FLAGS = {
    "--sentence-transformers-dense-modules",
    "--dry-run",
    "--stages",
    "--flash-attn",
    "--parallel",
    "--ctx-size",
    "--cache-ram",
    "--all",
}
EXAMPLES = [code for text in PAGES.values() for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL)]
# These need servers of their own, and have tests of their own.
APART = ("ask_folder", "grpo")
EXAMPLES += [path.read_text() for path in sorted(ROOT.glob("examples/*.py")) if path.stem not in APART]


@pytest.mark.slow
@pytest.mark.parametrize("code", EXAMPLES, ids=range(len(EXAMPLES)))
def test_the_python_examples_run(small_server, code):
    code = code.replace("http://127.0.0.1:8000", small_server.url).replace("360M", "135M")
    code = code.replace("127.0.0.1:8001", small_server.grpc_address)
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip()


def test_every_link_leads_somewhere():
    for page, text in PAGES.items():
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            path = (page.parent / target).resolve() if target else page
            assert path.exists(), (page, target)
            if anchor:
                assert anchor in [
                    h.lower().replace(" ", "-") for h in re.findall(r"^#+ (.*)", PAGES[path], re.MULTILINE)
                ]


def code_spans(text):
    """What stands between single backticks, outside code blocks."""
    return re.findall(r"`([^`]+)`", re.sub(r"```.*?```", "", text, flags=re.DOTALL))


@pytest.fixture(scope="module")
def flags():
    return {
        command: {"--help", *(name for argument in arguments_of(command) for name in argument.names)}
        for command in COMMANDS
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_flags_that_a_page_names_exist(page, flags):
    text = PAGES[page]
    for command, rest in re.findall(rf"elinvar ({'|'.join(COMMANDS)}) ([^`#\n]*)", text):
        assert set(re.findall(FLAG, rest)) <= flags[command], (command, rest)
    if page.name == "migrating.md":
        # Only the tables' last columns are about Elinvar.
        text = "\n".join(re.findall(r"\|([^|\n]*)\|$", text, re.MULTILINE))
    named = {flag for span in code_spans(text) if span.startswith("--") for flag in re.findall(FLAG, span)}
    assert named - OTHER_FLAGS.union(*flags.values()) == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_paths_and_modules_that_a_page_names_exist(page):
    """A path may leave out its first folders. One with capitals or <brackets> is a placeholder."""
    tree = [*ROOT.iterdir(), *(path for folder in FOLDERS for path in (ROOT / folder).rglob("*"))]
    # A folder that was removed may linger for its bytecode.
    files = [f"/{path.relative_to(ROOT)}/" for path in tree if path.is_file() and path.suffix != ".pyc"]

    words = [word for span in code_spans(PAGES[page]) for word in span.split()]
    named = [
        word
        for word in words
        if re.fullmatch(r"(\.ci|[a-z_])[a-z0-9_./-]*", word)
        and (word.endswith(PATH_ENDINGS) or word.startswith(FOLDERS))
    ]
    modules = re.findall(r"python -m ((?:benchmarks|tests)\.[\w.]*\w)", PAGES[page])
    named += [module.replace(".", "/") + ".py" for module in modules]
    assert [name for name in named if not any(f"/{name.rstrip('/')}/" in file for file in files)] == []
