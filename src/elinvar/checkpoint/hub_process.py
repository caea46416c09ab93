"""The program that download.py runs. It reads one request as a line of JSON, and prints the reply.

It imports nothing of Elinvar, so that it starts quickly.
"""

import json
import os
import re
import sys
import threading
import urllib.request
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import psutil

_FIRST_BYTES = 256
_TIMEOUT_SECONDS = 10
# Newer versions of the hub's library give each try a file of its own, which no later try resumes.
_ABANDONED_FILE = re.compile(r".*\.[0-9a-f]{8}\.incomplete")


def _download(model: str, revision: str | None, names: list[str]) -> str:
    """Downloads those of the files that the model has, and returns its folder in the cache."""
    from huggingface_hub import snapshot_download

    try:
        return str(snapshot_download(model, revision=revision, allow_patterns=names))
    except Exception as error:
        # A mirror may say that a branch is at one commit, and hold only the files of another.
        if not _is_not_found(error) or not (commit := _commit_of_file(model, revision, names[0])):
            raise
    return str(snapshot_download(model, revision=commit, allow_patterns=names))


def _is_not_found(error: Exception) -> bool:
    responses = [getattr(each, "response", None) for each in (error, error.__cause__)]
    return any(response is not None and response.status_code == 404 for response in responses)


def _commit_of_file(model: str, revision: str | None, name: str) -> str | None:
    """Downloads a file, and returns the commit that it came from. After a failure it is None."""
    from huggingface_hub import hf_hub_download

    with suppress(Exception):
        return Path(hf_hub_download(model, name, revision=revision)).parents[name.count("/")].name
    return None


def _list_files(model: str, revision: str | None) -> list[str]:
    from huggingface_hub import list_repo_files

    return list_repo_files(model, revision=revision)


def _first_bytes(model: str, revision: str | None, name: str) -> str:
    """The start of a file, in hexadecimal. After a failure it is empty, and the download will say why."""
    from huggingface_hub import constants, get_token, hf_hub_url

    if constants.HF_HUB_OFFLINE:
        return ""
    url = hf_hub_url(model, name, revision=revision)
    request = urllib.request.Request(url, headers={"Range": f"bytes=0-{_FIRST_BYTES - 1}"})
    if token := get_token():
        request.add_unredirected_header("Authorization", f"Bearer {token}")
    with suppress(Exception), urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
        return bytes(response.read(_FIRST_BYTES)).hex()
    return ""


_OPERATIONS: dict[str, Callable[..., object]] = {
    "download": _download,
    "list_files": _list_files,
    "first_bytes": _first_bytes,
}


def _explain(error: Exception, model: str, revision: str | None) -> str:
    """A message for one of the hub's errors, which names the cure."""
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return f"{model} is gated: accept its terms on Hugging Face, then set HF_TOKEN"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{model} has no revision {revision!r}"
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"{model} is not a folder, and Hugging Face has no such model (a private one needs HF_TOKEN)"
    cause = str(error.__cause__ or error).strip().partition("\n")[0]
    return f"{model} is not a folder or wholly in the cache, and could not be downloaded: {cause}"


def _exit_when_input_closes() -> NoReturn:
    sys.stdin.read()
    with suppress(OSError, psutil.Error):
        for file in psutil.Process().open_files():
            if _ABANDONED_FILE.fullmatch(file.path):
                Path(file.path).unlink(missing_ok=True)
    os._exit(0)


def _main() -> None:
    replies = sys.stdout
    sys.stdout = sys.stderr
    warnings.showwarning = lambda message, *where, **more: print(message, file=sys.stderr)
    if not (request := sys.stdin.readline()):
        return
    operation, model, revision, *arguments = json.loads(request)
    watcher = threading.Thread(target=_exit_when_input_closes)
    watcher.start()
    try:
        reply = {"result": _OPERATIONS[operation](model, revision, *arguments)}
    except Exception as error:  # The hub's HTTP library, and so its errors, differ between versions.
        reply = {"error": _explain(error, model, revision)}
    with suppress(BrokenPipeError):
        print(json.dumps(reply), file=replies, flush=True)
    watcher.join()


if __name__ == "__main__":
    _main()
