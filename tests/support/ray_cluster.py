"""A Ray cluster of two nodes on loopback. Start it only through `processes.isolated`."""

import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
from huggingface_hub import constants

from tests.support.server import wait_until

# Ray would look for an outside address to replace 127.0.0.1 with, and leaves these alone.
HEAD, SECOND = "127.0.0.2", "127.0.0.3"
ADDRESS = f"{HEAD}:6390"
MANY_NODES = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
# Seconds. On a busy machine, Ray takes minutes to start a node or an actor.
PATIENCE = 400


@contextmanager
def two_nodes(cpus, gpus=0):
    """The GPUs are only counted, and need not exist."""
    # The nodes and whatever joins them meanwhile share these.
    shared = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32), MANY_NODES: "0"}
    with tempfile.TemporaryDirectory(prefix="ray-") as home, mock.patch.dict(os.environ, shared):
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        env = os.environ | {
            "HOME": home,
            "PYTHONUNBUFFERED": "1",
            "HF_HUB_CACHE": constants.HF_HUB_CACHE,
            "RAY_USAGE_STATS_ENABLED": "0",
            # `ray start` posts a report even with reporting off.
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
        }
        env.pop("CUDA_VISIBLE_DEVICES", None)  # Ray would refuse to count more than it names.
        start = [Path(sys.executable).with_name("ray"), "start", "--block"]
        start += [
            f"--num-cpus={cpus}",
            f"--num-gpus={gpus}",
            "--object-store-memory=100000000",
            "--disable-usage-stats",
        ]
        head = [
            f"--node-ip-address={HEAD}",
            "--head",
            "--port=6390",
            "--include-dashboard=false",
            f"--temp-dir={home}",
        ]
        second = [
            f"--node-ip-address={SECOND}",
            f"--address={ADDRESS}",
            "--min-worker-port=20000",
            "--max-worker-port=20999",
        ]
        nodes = []
        try:
            for flags in (head, second):
                log = Path(home, f"node{len(nodes)}.log")
                with log.open("w") as output:
                    nodes.append(
                        subprocess.Popen(
                            [*start, *flags],
                            env=env | {MANY_NODES: "1" if nodes else "0"},
                            stdout=output,
                            stderr=output,
                        )
                    )
                wait_until(
                    lambda log=log: "Ray runtime started" in log.read_text() or nodes[-1].poll() is not None,
                    PATIENCE,
                )
                assert nodes[-1].poll() is None, log.read_text()
            yield SimpleNamespace(address=ADDRESS, nodes=nodes)
        finally:
            if "ray" in sys.modules:
                sys.modules["ray"].shutdown()
            for node in nodes:
                with suppress(psutil.Error):
                    for process in [
                        psutil.Process(node.pid),
                        *psutil.Process(node.pid).children(recursive=True),
                    ]:
                        with suppress(psutil.Error):
                            process.kill()
                node.wait()
