"""A real Chromium that can reach only loopback."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextmanager
def chromium(loopback_names=()):
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if not program:
        assert not os.environ.get("CI"), "Chromium is missing"
        pytest.skip("needs Chromium")
    rules = [f"MAP {name} 127.0.0.1" for name in loopback_names] + ["MAP * ~NOTFOUND", "EXCLUDE 127.0.0.1"]
    flags = [*QUIET, "--no-proxy-server", f"--host-resolver-rules={', '.join(rules)}"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=flags)
