"""Downloads, from a stand-in for the hub on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support import families
from tests.support.gguf_files import write_gguf
from tests.support.server import run

COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        name, revision, file = re.match(
            r"(?:/api/models)?/owner/(\w+)(?:/\w+/(\w+))?/?([^?]*)", self.path
        ).groups()
        files = {path.name: path.read_bytes() for path in self.server.folder.iterdir()}
        if name == "absent":
            return self.reply(404, {"X-Error-Code": "RepoNotFound"})
        if revision not in (None, "main", COMMIT):
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if "/tree/" in self.path:
            listing = [
                {"type": "file", "path": key, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for key, data in files.items()
            ]
            return self.reply(200, {}, json.dumps(listing).encode())
        if not file:
            info = {"id": f"owner/{name}", "sha": COMMIT, "siblings": [{"rfilename": key} for key in files]}
            return self.reply(200, {}, json.dumps(info).encode())
        if name == "gated" and self.headers["Authorization"] != "Bearer hf_key":
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        return self.reply(
            200, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(files[file]).hexdigest()}, files[file]
        )

    do_HEAD = do_GET

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *arguments):
        pass


def test_gates_wrong_names_the_cache_and_no_network(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.folder = families.write_family(tmp_path / "hub", "qwen3")
        write_gguf(hub.folder, hub.folder / "f32.gguf")
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_TOKEN": "",
            "HF_HUB_OFFLINE": "0",
        }

        def generate(model, *flags, **more):
            return run(
                "generate", model, "--prompt", "one", "--max-tokens", 5, "--seed", 0, *flags, env=env | more
            )

        try:
            assert "is gated: accept its terms" in generate("owner/gated").stderr
            assert "no such model" in generate("owner/absent").stderr
            assert "no revision 'v2'" in generate("owner/open", "--revision", "v2").stderr
            answer = generate("owner/gated", HF_TOKEN="hf_key")
            assert answer.returncode == 0 and not list(tmp_path.glob("cache/**/*.gguf"))
            assert generate("owner/open/f32.gguf").stdout == answer.stdout
        finally:
            hub.shutdown()
    assert generate("owner/gated").stdout == generate("owner/open/f32.gguf").stdout == answer.stdout
    assert "could not be downloaded" in generate("owner/other").stderr
