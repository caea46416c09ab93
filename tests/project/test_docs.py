import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.server import run

ROOT = Path(__file__).parents[2]
PAGES = {path: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
EXAMPLES = [code for text in PAGES.values() for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL)]
EXAMPLES += [path.read_text() for path in sorted(ROOT.glob("examples/*.py"))]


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


def test_the_flags_that_the_manual_names_exist():
    offered = "".join(
        run(name, "--help", env={"COLUMNS": "300"}).stdout for name in ("serve", "generate", "batch", "audit")
    )
    for name in (
        "agents",
        "api",
        "architecture",
        "audit",
        "exactness",
        "gpu",
        "models",
        "operations",
        "protocols",
    ):
        for flag in re.findall(r"`(--[a-z-]+)", PAGES[ROOT / f"docs/{name}.md"]):
            assert flag in offered or flag == "--help", (name, flag)


def test_the_files_that_the_manual_names_exist():
    for page, text in PAGES.items():
        for name in re.findall(r"`((?:\w+/)+\w+\.(?:py|h|cpp))`", text):
            assert (ROOT / name).exists() or (ROOT / "src/elinvar" / name).exists(), (page, name)
