"""A real nginx of our own, on loopback."""

import os
import re
import shutil
import socket
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.support.connections import connect
from tests.support.server import wait_until

MANUAL = (Path(__file__).parents[2] / "docs/operations.md").read_text()
(DOCUMENTED,) = re.findall(r"```nginx\n(.*?)```", MANUAL, re.DOTALL)
PLAIN = "location /plain/ { proxy_pass http://127.0.0.1:8000/; }"
# As many configurations have it, for every request.
UPGRADING = """location /upgrading/ {
    proxy_pass http://127.0.0.1:8000/;
    proxy_http_version 1.1;
    proxy_set_header Upgrade websocket;
    proxy_set_header Connection upgrade;
}"""


def installed(name):
    """A program's path. Skips the test without it, except in CI."""
    program = shutil.which(name) or shutil.which(name, path="/usr/sbin")
    if not program:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"needs {name}")
    return program


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def nginx(folder, upstream, certificate=None):
    """Yields its URL. The manual's example is under /llm/, beside /plain/ and /upgrading/."""
    program = installed("nginx")
    address = f"127.0.0.1:{free_port()}"
    tls = f" ssl; ssl_certificate {certificate}; ssl_certificate_key {certificate}" if certificate else ""
    locations = "\n".join([DOCUMENTED, PLAIN, UPGRADING]).replace("http://127.0.0.1:8000", upstream)
    temporary = [f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")]
    (folder / "nginx.conf").write_text(
        f"""daemon off; master_process off; pid nginx.pid; events {{}}
        http {{ access_log off; {" ".join(temporary)} server {{ listen {address}{tls}; {locations} }} }}"""
    )

    def is_listening():
        assert process.poll() is None
        with suppress(ConnectionError), connect(address):
            return True

    with subprocess.Popen([program, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            wait_until(is_listening)
            yield f"{'https' if certificate else 'http'}://{address}"
        finally:
            process.kill()
