"""Joins a Ray cluster, or starts a private one that listens on loopback and contacts nothing."""

import atexit
import logging
import os
import shutil
import site
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path

from elinvar import system
from elinvar.errors import SetupError

_LOOPBACK = "127.0.0.1"
# Nothing large goes through Ray's object store, so it gets about the least that Ray accepts.
_OBJECT_STORE_BYTES = 100 << 20


def connect(address: str | None, cpus: int, gpus: int) -> None:
    """Joins the cluster at `address`, or without one starts a private cluster of this size.

    A program that has called `ray.init` itself keeps that connection.
    """
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        return
    if address is None or address.rpartition(":")[0] in (_LOOPBACK, "localhost"):
        # Ray would otherwise replace the loopback address with this machine's outside one.
        variable = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
        if "ray" in sys.modules and os.environ.get(variable) != "0":
            raise SetupError(
                f"Ray was imported without {variable}=0, so it cannot keep to loopback; set that, or "
                "call ray.init"
            )
        os.environ[variable] = "0"
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    _in_lasting_thread(lambda: _join(address) if address else _start_private(cpus, gpus))


def _in_lasting_thread(start: Callable[[], None]) -> None:
    """Calls `start` in a thread that never ends, and waits for the call.

    Ray's processes are killed when the thread that started them ends, so it must outlast Ray's own
    clean-up at exit. In the main thread, Ray would also take over SIGTERM.
    """
    started: Future[None] = Future()

    def run() -> None:
        try:
            start()
        except Exception as error:
            started.set_exception(error)
        else:
            started.set_result(None)
            threading.Event().wait()

    threading.Thread(target=run, daemon=True).start()
    started.result()


@contextmanager
def _private_home(root: Path) -> Iterator[None]:
    """Makes `root` the home folder of the Ray processes that start meanwhile.

    Unless ~/ray_bootstrap_config.yaml exists, Ray asks the cloud's metadata address about the
    machine, even with usage reporting off.
    """
    (root / "ray_bootstrap_config.yaml").write_text("{}\n")
    with _environment(
        {"HOME": str(root), "PYTHONUSERBASE": site.getuserbase(), "RAY_USAGE_STATS_ENABLED": "0"}
    ):
        yield


def _start_private(cpus: int, gpus: int) -> None:
    root = Path(tempfile.mkdtemp(prefix="elinvar-", dir=system.SOCKET_FOLDER))
    # Registered first, so it runs after Ray's own clean-up.
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    import ray

    with _private_home(root):
        ray.init(
            "local",
            num_cpus=cpus,
            num_gpus=gpus,
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            logging_level=logging.ERROR,
            log_to_driver=False,
            _node_ip_address=_LOOPBACK,
            _temp_dir=str(root),
        )


def _join(address: str) -> None:
    import ray

    host, _, port = address.rpartition(":")
    try:
        if port.isdigit() and "//" not in host:
            # Ray would retry a dead address for minutes.
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, OverflowError) as error:
        raise SetupError(f"no Ray cluster answers at --ray-address {address}: {error}") from error
    except ray.exceptions.RayError as error:
        raise SetupError(
            f"the Ray cluster at {address} refused to be joined: {' '.join(str(error).split())}"
        ) from error


@contextmanager
def _environment(changes: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
