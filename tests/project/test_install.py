"""What a user gets: the last commit, built as a wheel from a git URL, in a new environment."""

import subprocess
import venv
from pathlib import Path

import pytest

from tests.support.server import serving

ROOT = Path(__file__).parents[2]


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
@pytest.mark.timeout(900)
def test_the_package_installs_without_torch_and_serves_outside_the_checkout(
    tmp_path, monkeypatch, tiny_model, tiny_server
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    venv.create(tmp_path / "env", with_pip=True)
    pip = tmp_path / "env/bin/pip"
    subprocess.run([pip, "install", "--quiet", "--no-compile", f"git+{ROOT.as_uri()}"], check=True)
    installed = subprocess.check_output([pip, "freeze"], text=True).lower()
    assert "torch" not in installed and "transformers" not in installed
    with serving(tiny_model, command=[tmp_path / "env/bin/elinvar"]) as server:
        body = {"seed": 1, "max_tokens": 20, "logprobs": True}
        assert server.chat("Hello", **body)["choices"] == tiny_server.chat("Hello", **body)["choices"]
