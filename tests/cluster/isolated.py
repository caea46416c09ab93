"""The tests that start Ray. test_ray.py runs them, where no other network exists."""

import asyncio
import json
import os
import random
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest

from elinvar import LLM, AsyncLLM, SamplingParams, SetupError
from elinvar.checkpoint.locate import locate
from elinvar.cluster.placement import OnRay
from elinvar.request.options import EngineOptions
from tests.engine.test_disk_cache import written
from tests.engine.test_invariance import CONTEXT, alone, random_workload
from tests.support import adapters, tiny
from tests.support.crashes import BODIES, streams
from tests.support.processes import has_ended
from tests.support.ray_cluster import PATIENCE, two_nodes
from tests.support.server import run, serving, wait_until
from tests.support.triton import decode


@pytest.fixture(scope="module", autouse=True)
def only_loopback():
    if [name for name, state in psutil.net_if_stats().items() if state.isup] != ["lo"]:
        pytest.exit("run these through test_ray.py")


@pytest.fixture(scope="module")
def cluster():
    with two_nodes(cpus=3, gpus=3) as started:
        yield started


def actors(root, kind):
    found = []
    for child in psutil.Process(root).children(recursive=True):
        try:
            found += [child] if " ".join(child.cmdline()).startswith(f"ray::{kind}") else []
        except psutil.Error:
            continue
    return found


def test_a_private_ray_listens_on_loopback_gives_the_same_bits_and_leaves_nothing(tiny_model, tiny_server):
    with serving(tiny_model, "--tensor-parallel-size", 2) as server:
        assert (
            server.complete(**BODIES[0] | {"max_tokens": 30})["choices"]
            == tiny_server.complete(**BODIES[0] | {"max_tokens": 30})["choices"]
        )
        family = psutil.Process(server.process.pid).children(recursive=True)
        listening = {
            c.laddr.ip for process in family for c in process.net_connections() if c.status == "LISTEN"
        }
        assert {address.removeprefix("::ffff:") for address in listening} == {"127.0.0.1"}
        (gcs,) = [process for process in family if process.name() == "gcs_server"]
        with open(gcs.environ()["HOME"] + "/ray_bootstrap_config.yaml") as guard:
            assert guard.read() == "{}\n"
    wait_until(lambda: all(map(has_ended, family)), PATIENCE)


def test_sharded_over_two_nodes_every_slot_gives_the_interactive_answer(small_model, cluster):
    recipe = ["--quantization", "int8", "--kv-cache-dtype", "int8", "--max-num-seqs", 32]
    prompts = [f"The number {number} is" for number in range(40)]
    with serving(
        small_model, *recipe, "--tensor-parallel-size", 2, "--threads", 1, "--ray-address", cluster.address
    ) as server:
        assert [len(actors(node.pid, "ShardActor")) for node in cluster.nodes] == [1, 1]
        with ThreadPoolExecutor(40) as pool:
            served = list(pool.map(lambda prompt: decode(server, prompt, max_tokens=8)[0][0], prompts))
        fingerprint = server.complete(prompt="a", max_tokens=1)["system_fingerprint"]
    llm = LLM(small_model, quantization="int8", kv_cache_dtype="int8")
    params = SamplingParams(temperature=0, max_tokens=8, allow_empty=False)
    assert served == [llm.generate(prompt, params)[0].outputs[0].text for prompt in prompts]
    assert all(text.strip() for text in served) and fingerprint == llm.fingerprint


@pytest.mark.parametrize(
    ("recipe", "layout"),
    [
        ({"quantization": "int4"}, {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}),
        ({"kv_cache_dtype": "int8"}, {"replicas": 2, "pipeline_parallel_size": 2, "speculate": "ngram"}),
    ],
    ids=["ranks and stages", "replicas of stages"],
)
def test_uneven_layouts_give_the_bits_of_one_process(tmp_path, cluster, recipe, layout):
    sizes = {"num_hidden_layers": 3, "num_key_value_heads": 3, "attention_bias": True, "mlp_bias": True}
    model = tiny.write_model(tmp_path, tie_word_embeddings=True, **sizes)
    recipe, workload = recipe | {"max_model_len": CONTEXT}, random_workload(random.Random(1), 12)

    async def spread():
        async with AsyncLLM(model, **recipe, **layout, threads=1, ray_address=cluster.address) as llm:
            outputs = await llm.generate(*zip(*workload, strict=True))
            assert all(
                replica.stats.steps and not replica.stats.used_blocks for replica in llm._engine.replicas
            )
            return outputs

    assert asyncio.run(spread()) == alone(model, recipe, workload)


def test_a_hybrid_over_ranks_and_stages_gives_the_bits_of_one_process(hybrid_model, cluster):
    recipe = {"quantization": "int8", "max_model_len": CONTEXT}
    layout = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "speculate": "ngram"}
    repeating = SamplingParams(seed=0, max_tokens=40, logprobs=1, logit_bias={50: 12, 51: 12})
    workload = [([9] * 150, repeating), ([9] * 170, SamplingParams(seed=0, max_tokens=4, beam_width=2))]
    workload += [
        (prompt, replace(params, max_tokens=9)) for prompt, params in random_workload(random.Random(1), 5)
    ]
    llm = LLM(hybrid_model, **recipe, **layout, threads=1, ray_address=cluster.address)
    assert llm.generate(*zip(*workload, strict=True)) == alone(hybrid_model, recipe, workload)
    stats = llm._engine.stats
    assert stats.cached_tokens and stats.drafted_tokens > stats.accepted_drafts > 0


def test_prefixes_on_disk_come_back_into_ranks_and_stages(hybrid_model, cluster, tmp_path):
    params = SamplingParams(seed=0, max_tokens=10, logprobs=1)
    prompt = list(range(3, 203))
    layout = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "ray_address": cluster.address}
    cache = {"prefix_cache_dir": tmp_path, "state_snapshots": 4, "kv_cache_tokens": 256}
    llm = LLM(hybrid_model, **layout, **cache, threads=1)
    expected = LLM(hybrid_model).generate(prompt, params)
    assert llm.generate(prompt, params) == expected
    for token in range(5, 11):  # They evict it from memory.
        llm.generate([token] * 200, params)
    written(llm)
    assert llm.generate(prompt, params) == expected
    assert llm._engine.stats.restored_tokens >= 192


@pytest.mark.parametrize(
    ("layout", "victim"), [("--replicas", "Replica"), ("--pipeline-parallel-size", "ShardActor")]
)
def test_streams_outlive_a_killed_and_a_frozen_process(tiny_model, tiny_server, cluster, layout, victim):
    bodies = [body | {"max_tokens": 2000 if victim == "Replica" else 150} for body in BODIES]
    expected = streams(tiny_server, bodies=bodies)
    with serving(tiny_model, layout, 2, "--threads", 1, "--ray-address", cluster.address) as server:
        ready = server.metrics()["elinvar_ready_replicas"]
        for count, blow in enumerate([signal.SIGKILL, signal.SIGSTOP], 1):
            target = max(
                (actor for node in cluster.nodes for actor in actors(node.pid, victim)),
                key=psutil.Process.create_time,
            )
            assert (
                streams(server, lambda target=target, blow=blow: target.send_signal(blow), bodies) == expected
            )
            assert server.metrics()["elinvar_worker_restarts_total"] == count
            wait_until(
                lambda: server.metrics()["elinvar_ready_replicas"] == ready and server.is_idle(), PATIENCE
            )
            wait_until(lambda target=target: has_ended(target), PATIENCE)


def test_replicas_of_shards_all_take_an_update_or_none_does(tiny_model, tiny_llm, cluster, tmp_path):
    params = {"prompt": [5] * 40, "seed": 0, "max_tokens": 9, "logprobs": 0}
    other = adapters.write_other_weights(tmp_path / "other")
    adapter = adapters.write_tiny(tmp_path / "adapter")
    layout = ["--replicas", 2, "--tensor-parallel-size", 2, "--threads", 1, "--ray-address", cluster.address]
    with serving(tiny_model, *layout, "--allow-updates", tmp_path) as server:

        def assert_all_answer_as(llm, **naming):
            settings = SamplingParams(seed=0, max_tokens=9, logprobs=0)
            (expected,) = llm.generate(params["prompt"], settings, adapter=naming.get("model"))
            # So many at once go to both replicas.
            reply = server.complete(**params | naming | {"prompt": [params["prompt"]] * 6})
            assert reply["system_fingerprint"] == expected.fingerprint
            for choice in reply["choices"]:
                assert choice["logprobs"]["token_logprobs"] == [
                    each.logprob for each in expected.outputs[0].logprobs
                ]

        def update():
            return server.http.post("/update_weights_from_disk", json={"model_path": str(other)})

        # One replica loads the weights, while the other waits for a shard that is then lost.
        victim = actors(cluster.nodes[0].pid, "ShardActor")[0]
        victim.suspend()
        with ThreadPoolExecutor() as pool:
            updating = pool.submit(update)
            wait_until(lambda: list(tmp_path.glob(".elinvar-*/model.safetensors")))
            time.sleep(1)
            victim.kill()
            assert not updating.result().json()["success"]
        assert_all_answer_as(tiny_llm)

        # The replica that is restarting gets both from the frontend.
        assert update().json()["success"]
        server.http.post(
            "/v1/load_lora_adapter", json={"lora_name": "a", "lora_path": str(adapter)}
        ).raise_for_status()
        wait_until(lambda: server.metrics()["elinvar_ready_replicas"] == 2, PATIENCE)
        assert_all_answer_as(LLM(other, lora_modules={"a": adapter}), model="a")


def test_batch_uses_replicas(tiny_model, cluster, tmp_path):
    (tmp_path / "in").write_text(
        "".join(json.dumps({"prompt": f"row {i}", "max_tokens": 9}) + "\n" for i in range(50))
    )
    for output, flags in (
        ("one", []),
        ("two", ["--replicas", 2, "--threads", 1, "--ray-address", cluster.address]),
    ):
        assert run("batch", tiny_model, tmp_path / "in", "-o", tmp_path / output, *flags).returncode == 0
    assert (tmp_path / "one").read_bytes() == (tmp_path / "two").read_bytes()


def test_the_sync_api_runs_shards_too(tiny_model, tiny_llm, cluster):
    llm = LLM(tiny_model, pipeline_parallel_size=2, threads=1, ray_address=cluster.address)
    params = SamplingParams(seed=0, max_tokens=9, prompt_logprobs=1)
    assert llm.generate([5] * 200, params) == tiny_llm.generate([5] * 200, params)


def test_the_gpu_back_end_splits_over_the_same_collective(tmp_path, cluster):
    model, params = (
        tiny.write_model(tmp_path, num_hidden_layers=1),
        SamplingParams(seed=0, max_tokens=3, logprobs=1),
    )
    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("this cluster has no GPUs")
    options = {"device": "cuda", "threads": 1, "kv_cache_tokens": 64}
    split = LLM(model, **options, tensor_parallel_size=2, ray_address=cluster.address, worker_timeout=60)
    assert split.generate("one two", params) == LLM(model, **options).generate("one two", params)


@pytest.mark.parametrize(
    ("device", "ranks", "stages", "nodes_of_a_stage"),
    [("cuda", 2, 1, 1), ("cuda", 2, 2, 1), ("cuda", 4, 1, 2), ("cpu", 2, 1, 2)],
)
def test_the_gpus_of_a_stage_share_a_node_if_one_has_room(
    tmp_path, cluster, monkeypatch, device, ranks, stages, nodes_of_a_stage
):
    model = str(tiny.write_model(tmp_path, num_attention_heads=4, num_key_value_heads=4))
    layout = {"tensor_parallel_size": ranks, "pipeline_parallel_size": stages, "ray_address": cluster.address}
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    placement = OnRay(model, locate(model), EngineOptions(device=device, **layout))
    # Ray reads the cluster's variables when it is imported.
    import ray

    from elinvar.cluster.group import Group

    class Probe:
        def place(self):
            return ray.get_runtime_context().get_node_id(), tuple(ray.get_gpu_ids())

    group = Group(placement.load, 1)
    try:
        group.wait()
        probes = [group.start(Probe, shard, holds_weights=True) for shard in range(ranks * stages)]
        places = ray.get([probe.place.remote() for probe in probes])
    finally:
        group.remove()
    assert len(set(places)) == len(places)
    assert {len(gpus) for _, gpus in places} == {1 if device == "cuda" else 0}
    for first in range(0, len(places), ranks):
        assert len({node for node, _ in places[first : first + ranks]}) == nodes_of_a_stage


def test_nccl_is_kept_to_the_interface_of_its_node(cluster):
    from elinvar.cluster.collective import find_interface

    assert [find_interface(host) for host in ("127.0.0.1", "127.0.0.3", "192.0.2.1")] == ["lo", "lo", None]


def test_a_cluster_that_is_too_small_or_absent_is_a_message(tiny_model, cluster):
    with pytest.raises(SetupError, match=r"needs 7 processes.*\[3, 3\] CPUs"):
        asyncio.run(AsyncLLM(tiny_model, replicas=7, ray_address=cluster.address).start())
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        result = run(
            "serve", tiny_model, "--port", 0, "--ray-address", f"127.0.0.1:{unused.getsockname()[1]}"
        )
    assert result.returncode == 1 and "no Ray cluster answers" in result.stderr
