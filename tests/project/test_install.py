"""What a user gets: the working tree, built as a wheel and installed in a new environment."""

import shutil
import subprocess
import venv
from pathlib import Path

import pytest

from tests.support.server import serving

ROOT = Path(__file__).parents[2]


def copy_tree(target):
    """What a clone would hold if everything were committed. Nothing that git ignores comes along."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(command, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, target / name)


@pytest.mark.slow
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
@pytest.mark.timeout(1800)
def test_the_package_installs_without_torch_and_serves_outside_the_checkout(
    tmp_path, monkeypatch, tiny_model, tiny_server
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    # Without optimization it builds in a quarter of the time, and must still give the same bits.
    monkeypatch.setenv("SKBUILD_CMAKE_BUILD_TYPE", "None")
    monkeypatch.setenv("CXXFLAGS", "-Dalways_inline=unused")
    copy_tree(tmp_path / "source")
    venv.create(tmp_path / "env", with_pip=True)
    pip = tmp_path / "env/bin/pip"
    subprocess.run([pip, "install", "--quiet", "--no-compile", tmp_path / "source"], check=True)
    shutil.rmtree(tmp_path / "source")
    installed = subprocess.check_output([pip, "freeze"], text=True).lower()
    assert "torch" not in installed and "transformers" not in installed
    with serving(tiny_model, command=[tmp_path / "env/bin/elinvar"]) as server:
        body = {"seed": 1, "max_tokens": 20, "logprobs": True}
        assert server.chat("Hello", **body)["choices"] == tiny_server.chat("Hello", **body)["choices"]
