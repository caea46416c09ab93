"""Fuzzes one of our parsers with Atheris, and carries on past failures.

    python -m tests.fuzz.run replies --minutes 20

A target is a module with `seeds()`, which gives valid inputs, `WORDS`, which mutations insert, and
`check(data)`, which raises if the parser misbehaves. The first input that fails in each way is kept
in the folder's `findings`, and `--replay FILE` runs it again.
"""

import argparse
import hashlib
import importlib
import os
import resource
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import atheris

TARGETS = ("batch_rows", "gguf_headers", "replies")
_CPU_SECONDS = 5
"""For one input. Most take a few milliseconds."""
_MEMORY_BYTES = 3 << 30


class TooSlow(BaseException):
    """Not an `Exception`, which a parser could catch and report as bad input."""


def _too_slow(*_):
    raise TooSlow


class Run:
    """Checks inputs until its time is up, then reports and ends the process."""

    def __init__(self, check, findings, seconds):
        self._check = check
        self._findings = findings
        self._seconds = seconds
        self._start = time.monotonic()
        self._inputs = 0
        self._failures = set()

    def __call__(self, data):
        self._inputs += 1
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
        try:
            self._check(data)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # A panic in a Rust library is no `Exception` either.
            self._keep(data, error)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
        if time.monotonic() - self._start > self._seconds:
            self._finish()

    def _keep(self, data, error):
        frame = [each for each in traceback.extract_tb(error.__traceback__) if each.filename != __file__][-1]
        failure = f"{type(error).__name__} at {frame.filename}:{frame.lineno}"
        if failure not in self._failures:
            self._failures.add(failure)
            path = self._findings / hashlib.sha256(failure.encode()).hexdigest()[:12]
            path.write_bytes(data)
            print(f"{path}: {failure}", flush=True)

    def _finish(self):
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        print(
            f"{self._inputs:,} inputs in {time.monotonic() - self._start:.0f} s ({time.process_time():.0f} s "
            f"of CPU, at most {peak} MB); failures: {len(self._failures)}",
            flush=True,
        )
        os._exit(1 if self._failures else 0)  # libFuzzer would take an exception for a crash.


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "elinvar-fuzz"))
    parser.add_argument("--replay", type=Path)
    arguments = parser.parse_args()

    os.environ["XDG_CACHE_HOME"] = os.devnull  # Or every input would leave a file in the cache.
    with atheris.instrument_imports(include=["elinvar"]):
        target = importlib.import_module(f"tests.fuzz.{arguments.target}")
    if arguments.replay:
        target.check(arguments.replay.read_bytes())
        return

    folder = arguments.folder / arguments.target
    for name in ("corpus", "findings"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(target.seeds()):
        (folder / "corpus" / f"seed-{index}").write_bytes(seed)
    words = ['"' + "".join(f"\\x{byte:02x}" for byte in word) + '"\n' for word in target.WORDS]
    (folder / "words").write_text("".join(words))

    signal.signal(signal.SIGPROF, _too_slow)
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    options = [f"-dict={folder}/words", f"-artifact_prefix={folder}/findings/", "-verbosity=0"]
    run = Run(target.check, folder / "findings", 60 * arguments.minutes)
    atheris.Setup([sys.argv[0], *options, "-rss_limit_mb=0", str(folder / "corpus")], run)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
