"""A stand-in for the Hugging Face hub, on loopback."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "a" * 40


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        found = re.match(r"(?:/api/models)?/owner/(\w+)(?:/\w+/(\w+))?/?([^?]*)", self.path)
        if not found:
            return self.reply(404, {})
        name, revision, file = found.groups()
        folder = self.server.folder
        paths = [path for path in folder.rglob("*") if path.is_file()]
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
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
            info = {"id": f"owner/{name}", "sha": self.server.announced_commit}
            info["siblings"] = [{"rfilename": key} for key in files]
            return self.reply(200, {}, json.dumps(info).encode())
        if name == "gated" and self.headers["Authorization"] != "Bearer hf_key":
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        if file not in files:
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        return self.send_file(file, files[file])

    do_HEAD = do_GET

    def send_file(self, name, data):
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(data).hexdigest()}
        if part := re.fullmatch(r"bytes=0-(\d+)", self.headers["Range"] or ""):
            return self.reply(206, headers, data[: int(part[1]) + 1])
        if self.command == "GET":
            self.server.downloads.append(name)
        return self.reply(200, headers, data, stalls=self.command == "GET" and name == self.server.slow_file)

    def reply(self, status, headers, body=b"", stalls=False):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if stalls:
            self.server.stalled.set()
            with suppress(ConnectionError):
                self.rfile.read()
            self.server.abandoned.set()
        elif self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class Hub(ThreadingHTTPServer):
    """Serves one folder as owner/ANY, but for owner/absent and owner/gated."""

    def __init__(self, folder, cache):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder = folder
        self.requests = 0
        self.downloads = []
        self.announced_commit = COMMIT
        self.slow_file = None
        """Its content never comes. `stalled` is set when it is asked for, and `abandoned` when the client
        has gone."""
        self.stalled = threading.Event()
        self.abandoned = threading.Event()
        self.cache = cache
        self.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_DOWNLOAD_TIMEOUT": "1000",
            "HF_TOKEN": "",
            "HF_HUB_OFFLINE": "0",
        }

    def snapshot(self, name):
        return self.cache / f"models--owner--{name}" / "snapshots" / COMMIT


@contextmanager
def serving_hub(folder, cache):
    with Hub(folder, cache) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
