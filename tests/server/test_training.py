"""Adapters and updates over the wire."""

import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from unittest import mock

import pytest

from elinvar import LLM, SamplingParams
from tests.support import adapters, families, tiny
from tests.support.processes import isolated
from tests.support.server import run, serving, wait_until
from tests.support.triton import decode, infer

ASKED = {"prompt": [7] * 70, "seed": 0, "max_tokens": 12, "logprobs": 0, "ignore_eos": True}
LONG = ASKED | {"max_tokens": 3000}
HELLO = [{"role": "user", "content": "Hello"}]
ROUTES = [
    *(("POST", path) for path in ("/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/pause", "/resume")),
    *(("POST", path) for path in ("/reset_prefix_cache", "/update_weights_from_disk")),
    *(("GET", path) for path in ("/is_paused", "/server_info", "/get_world_size")),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("updates")
    for seed, name in enumerate("ab"):
        adapters.write_tiny(folder / name, seed)
    tiny.write_model(folder / "first")
    adapters.write_other_weights(folder / "second")
    return folder


@pytest.fixture(scope="module")
def references(folder):
    given = {name: folder / name for name in "ab"}
    return {name: LLM(folder / name, lora_modules=given) for name in ("first", "second")}


@pytest.fixture(scope="module")
def shared_server(tiny_model, folder):
    flags = ["--served-model-name", "tiny", "--allow-updates", folder, "--lora-modules", f"a={folder / 'a'}"]
    with serving(tiny_model, *flags, "--worker-timeout", 2) as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    shared_server.post("/resume")
    update(shared_server, "first")
    shared_server.http.post("/v1/unload_lora_adapter", json={"lora_name": "b"})


def update(server, path, **more):
    return server.post("/update_weights_from_disk", model_path=str(path), **more)


def load(server, name, path, **more):
    return server.http.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(path)} | more)


def expected(llm, adapter=None, max_tokens=12):
    params = SamplingParams(seed=0, max_tokens=max_tokens, logprobs=0, ignore_eos=True)
    (output,) = llm.generate(ASKED["prompt"], params, adapter=adapter)
    return {output.fingerprint}, [each.logprob for each in output.outputs[0].logprobs]


def found(*replies):
    """Of one whole reply, or of a stream's chunks."""
    logprobs = [each for reply in replies for each in reply["choices"][0]["logprobs"]["token_logprobs"]]
    return {reply["system_fingerprint"] for reply in replies}, logprobs


def begun(server, **body):
    """A stream that has sent its first token. The function that is returned reads the rest."""
    stream = server.stream("/v1/completions", **LONG | body)
    first = next(stream)
    return lambda: [first, *stream]


def test_every_protocol_chooses_an_adapter_by_its_name(server, references):
    llm = references["first"]
    greedy = SamplingParams(temperature=0, max_tokens=16, allow_empty=False)
    text, plain = (each.outputs[0].text for each in llm.generate(["one"] * 2, greedy, adapter=["a", None]))
    chatted = llm.chat(HELLO, greedy, adapter="a")[0].outputs[0].text
    assert text != plain
    models = server.http.get("/v1/models").json()["data"]
    assert [(each["id"], each.get("parent"), each["system_fingerprint"]) for each in models] == [
        ("tiny", None, llm.fingerprint),
        ("a", "tiny", llm.adapters["a"]),
    ]
    assert found(server.complete(**ASKED, model="a")) == expected(llm, "a")
    assert found(server.post("/v1/completions?model=a", **ASKED)) == expected(llm, "a")
    for name in ("tiny", "gpt-4o", None):
        assert found(server.complete(**ASKED, model=name)) == expected(llm)
    assert "the adapters are 'a'" in server.http.post("/v1/completions", json=ASKED | {"model": "c"}).text
    assert "names both" in server.http.post("/v1/completions?model=a", json=ASKED | {"model": "tiny"}).text

    common = {"model": "a", "temperature": 0}
    replies = [
        server.post("/v1/chat/completions", messages=HELLO, max_tokens=16, **common),
        server.post("/v1/messages", messages=HELLO, max_tokens=16, **common),
        server.post("/v1/responses", input="Hello", max_output_tokens=16, **common),
    ]
    assert {(reply["model"], reply["system_fingerprint"]) for reply in replies} == {("a", llm.adapters["a"])}
    assert replies[0]["choices"][0]["message"]["content"] == chatted
    following = server.post(
        "/v1/responses", input="Hi", max_output_tokens=16, previous_response_id=replies[2]["id"]
    )
    assert following["model"] == "a"
    assert server.http.get(f"/v1/responses/{following['id']}/input_items").is_success
    options = {"temperature": 0, "num_predict": 16, "repeat_penalty": 1}
    assert (
        server.post("/api/chat", model="a:latest", messages=HELLO, stream=False, options=options)["message"][
            "content"
        ]
        == chatted
    )
    assert "a:latest" in [each["name"] for each in server.http.get("/api/tags").json()["models"]]
    tgi = {"inputs": "one", "parameters": {"max_new_tokens": 16, "adapter_id": "a"}}
    assert server.post("/generate", **tgi)["generated_text"] == text
    assert decode(server, "one", max_tokens=16, extra=b"\x4a\x01a")[0][0] == text
    assert infer(server, "a", text_input=["one"], max_tokens=[16]) != infer(
        server, text_input=["one"], max_tokens=[16]
    )


def test_loading_replacing_and_unloading(server, references):
    llm = references["first"]
    assert load(server, "b", "a").text == "Success: LoRA adapter 'b' added successfully."
    assert load(server, "b", "a").is_success, "a client may repeat a request"
    assert "unload it first" in load(server, "b", "b").text
    assert "taken by another model" in load(server, "tiny", "b").text
    on_the_old = begun(server, model="b")
    assert load(server, "b", "b", load_inplace=True).is_success
    on_the_new = begun(server, model="b")
    assert server.http.post("/v1/unload_lora_adapter", json={"lora_name": "b"}).is_success
    assert server.http.post("/v1/unload_lora_adapter", json={"lora_name": "b"}).status_code == 404
    assert server.http.post("/v1/completions", json=ASKED | {"model": "b"}).status_code == 404
    assert found(*on_the_old()) == expected(llm, "a", 3000)
    assert found(*on_the_new()) == expected(llm, "b", 3000)


def test_sequences_end_on_their_own_weights_though_the_files_go_and_the_worker_dies(
    folder, references, tmp_path
):
    for name in ("first", "second", "a"):
        shutil.copytree(folder / name, tmp_path / name)
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    with serving(tmp_path / "first", "--allow-updates", tmp_path, env={"TMPDIR": str(scratch)}) as server:
        assert load(server, "a", tmp_path / "a").is_success
        # On a busy machine, the first streams could end before the last begin. So a crowd slows every
        # step, and none runs during the update.
        crowd = server.stream("/v1/completions", **LONG | {"n": 64, "logprobs": None})
        next(crowd)
        with ThreadPoolExecutor() as pool:
            readers = [pool.submit(begun(server, model=name)) for name in (None, "a")]
            server.post("/pause")
            update(server, "second")
            server.post("/resume")
            readers += [pool.submit(begun(server, model=name)) for name in (None, "a")]
            server.post("/pause")
            running = server.metrics()["elinvar_running_samples"]
            crowd.close()
            assert server.http.post("/v1/unload_lora_adapter", json={"lora_name": "a"}).is_success
            for name in ("first", "a"):
                shutil.rmtree(tmp_path / name)
            adapters.write_other_weights(tmp_path / "second", factor=3)
            server.worker().kill()
            server.post("/resume")
            assert running == 64 + 4  # Only now, since a failure in the pause would strand the readers.
            assert [found(*reader.result()) for reader in readers] == [
                expected(llm, name, 3000) for llm in references.values() for name in (None, "a")
            ]
        assert found(server.complete(**ASKED)) == expected(references["second"])
        wait_until(lambda: len(list(scratch.glob(".elinvar-weights-*"))) == 1)
    assert not list(scratch.glob(".elinvar-weights-*"))


def test_a_request_whose_weights_cannot_be_read_again_fails_alone(folder, references, tmp_path):
    model = shutil.copytree(folder / "first", tmp_path / "outside")
    with serving(model, "--allow-updates", folder) as server:
        read = begun(server)
        server.post("/pause")
        update(server, "second")
        adapters.write_other_weights(model, factor=3)
        server.worker().kill()
        server.post("/resume")
        assert "weights can no longer be read" in read()[-1]["error"]["message"]
        assert found(server.complete(**ASKED)) == expected(references["second"])


def test_no_request_is_lost_or_mixed_while_updates_come(server, references):
    allowed = [expected(llm, name) for llm in references.values() for name in (None, "a")]
    with ThreadPoolExecutor(4) as pool:
        asking = [pool.submit(server.complete, **ASKED, model=name) for name in (None, "a") * 150]
        seen = 0
        while not asking[-1].done():
            update(server, ("second", "first")[seen % 2])
            seen += 1
    answers = [found(each.result()) for each in asking]
    assert all(answer in allowed for answer in answers) and all(each in answers for each in allowed)


def test_a_failed_update_changes_nothing_and_says_why(server, folder, references):
    broken = shutil.copytree(folder / "second", folder / "broken")
    os.truncate(broken / "model.safetensors", 9000)
    refused = server.http.post("/update_weights_from_disk", json={"model_path": str(broken)})
    assert refused.status_code == 400 and not refused.json()["success"]
    assert refused.json()["message"].startswith(f"{broken}/model.safetensors is cut off")
    with ThreadPoolExecutor() as pool:
        server.worker().suspend()  # The frontend soon gives it up.
        lost = pool.submit(server.http.post, "/update_weights_from_disk", json={"model_path": "second"})
        assert "nothing has changed" in lost.result().json()["message"]
    assert found(server.complete(**ASKED, model="a")) == expected(references["first"], "a")


def test_only_paths_inside_the_folder_are_read(server, folder, tmp_path):
    outside = adapters.write_tiny(tiny.write_model(tmp_path / "outside"))
    (folder / "link").symlink_to(outside)
    for kind, name in (("a", "adapter_model.safetensors"), ("first", "model.safetensors")):
        for trick in ("linked", "piped"):
            shutil.copytree(
                folder / kind, folder / trick, dirs_exist_ok=True, ignore=shutil.ignore_patterns(name)
            )
        (folder / "linked" / name).symlink_to(outside / name)
        os.mkfifo(folder / "piped" / name)
    sibling = f"{folder}-2"
    ways_out = [outside, tmp_path / "absent", "link", "linked", os.path.relpath(outside, folder), sibling]
    cases = [*((path, "outside the folder") for path in ways_out), ("piped", "not a plain file")]
    for path, words in [
        *cases,
        ("~\0/a", "not a path"),
        ("absent", "does not exist"),
        ("x" * 4000, "does not exist"),
    ]:
        for refused in (
            load(server, "b", path),
            server.http.post("/update_weights_from_disk", json={"model_path": str(path)}),
        ):
            assert refused.status_code == 400 and words in refused.text, path


def test_the_routes_are_off_by_default(tiny_server):
    for method, path in ROUTES:
        refused = tiny_server.http.request(method, path)
        assert refused.status_code == 403 and "--allow-updates" in refused.text


def test_a_pause_keeps_requests_and_those_that_arrive_get_the_newest_weights(server, references):
    with ThreadPoolExecutor() as pool:
        running = pool.submit(begun(server))
        assert server.post("/pause?mode=keep&clear_cache=false") == {"status": "paused"}
        assert server.http.get("/is_paused").json() == {"is_paused": True}
        arrived = pool.submit(server.complete, **ASKED, model="a")
        steps = server.metrics()["elinvar_steps_total"]
        restarts = server.metrics()["elinvar_worker_restarts_total"]
        time.sleep(2.6)  # Longer than --worker-timeout.
        assert server.post("/tokenize", prompt="one")["count"] and server.http.get("/health").is_success
        update(server, "second")
        assert server.metrics()["elinvar_steps_total"] == steps and not arrived.done()
        assert server.metrics()["elinvar_worker_restarts_total"] == restarts
        server.post("/resume")
        assert found(*running.result()) == expected(references["first"], max_tokens=3000)
        assert found(arrived.result()) == expected(references["second"], "a")


def test_a_pause_that_waits_and_one_that_aborts(server):
    with ThreadPoolExecutor() as pool:
        running = pool.submit(begun(server))
        server.post("/pause")
        steps = server.metrics()["elinvar_steps_total"]
        waiting = pool.submit(server.post, "/pause?mode=wait&clear_cache=true")
        wait_until(lambda: server.metrics()["elinvar_steps_total"] > steps)
        server.post("/pause?mode=keep")
        waiting.result()
        assert server.is_idle() and running.result()[-1]["choices"][0]["finish_reason"] == "length"
        server.post("/resume")
        assert server.complete(**ASKED)["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        running = pool.submit(begun(server))
        server.post("/pause?mode=abort")
        assert "cancelled" in running.result()[-1]["error"]["message"]
    assert server.http.post("/pause?mode=later").json()["error"]["param"] == "mode"


def test_several_models_each_have_their_adapters_behind_the_key(folder, references):
    models = [f"one={folder / 'first'}", f"two={folder / 'second'}"]
    flags = ["--allow-updates", folder, "--api-key", "key", "--set", f"two.lora-modules=a={folder / 'a'}"]
    flags += ["--max-num-seqs", 1, "--max-queued-requests", 1]
    with serving(models, *flags) as server:
        assert {server.http.request(*route).status_code for route in ROUTES} == {401}
        server.http.headers["Authorization"] = "Bearer key"
        assert load(server, "b", "b").json()["error"]["param"] == "model"
        assert "taken" in load(server, "a", "b", model="one").text
        assert load(server, "b", "b", model="one").is_success
        assert found(server.complete(**ASKED, model="a")) == expected(references["second"], "a")
        assert found(server.complete(**ASKED, model="b")) == expected(references["first"], "b")
        update(server, "first", model="two")
        assert found(server.complete(**ASKED, model="a")) == expected(references["first"], "a")

        # A pause fills one model's queue, and the other model has left memory. Neither holds up a trainer.
        server.post("/api/generate", model="two", keep_alive=0)
        with ThreadPoolExecutor(16) as pool:
            running = pool.submit(begun(server, model="one"))
            server.post("/pause")
            arriving = [pool.submit(server.http.post, "/v1/completions", json=ASKED) for _ in range(12)]
            assert next(as_completed(arriving)).result().status_code == 429
            assert load(server, "c", "b", model="two").is_success
            refused = server.http.post("/update_weights_from_disk?model=two", json={"model_path": "second"})
            assert "resume that first" in refused.text
            update(server, "second", model="one")
            server.post("/resume")
            assert found(*running.result()) == expected(references["first"], max_tokens=3000)
        assert found(server.complete(**ASKED, model="c")) == expected(references["first"], "b")


def test_batch_rows_name_adapters_and_resume_only_with_the_same(tiny_model, folder, references, tmp_path):
    rows = [ASKED | {"model": name} for name in ("a", None, str(tiny_model), "typo")]
    rows.append({"custom_id": "last", "url": "/v1/completions", "body": rows[0]})
    (tmp_path / "in").write_text("".join(json.dumps(row) + "\n" for row in rows))
    output = tmp_path / "out"

    def batch(adapter):
        return run(
            "batch", tiny_model, tmp_path / "in", "-o", output, "--lora-modules", f"a={folder / adapter}"
        )

    assert batch("a").returncode == 0
    lines = output.read_text().splitlines(keepends=True)
    results = list(map(json.loads, lines))
    assert "'typo' is neither" in results.pop(3)["error"]["message"]
    assert [found(each["response"]["body"]) for each in results] == [
        expected(references["first"], name) for name in ("a", None, None, "a")
    ]
    output.write_text("".join(lines[:2]))
    assert "differs from it in its adapters" in batch("b").stderr
    assert batch("a").returncode == 0 and output.read_text() == "".join(lines)


def test_a_table_and_the_terminal_take_an_adapter(tiny_model, folder, references, tmp_path):
    flags = ["--lora-modules", f"007={folder / 'a'}", "--temperature", 0, "--max-tokens", 9]
    params = SamplingParams(temperature=0, max_tokens=9)
    texts = [
        each.outputs[0].text
        for each in references["first"].generate(["one"] * 2, params, adapter=["a", None])
    ]
    (tmp_path / "in.csv").write_text("Question,Model\none, 007\none,\n")
    printed = (
        run("batch", tiny_model, tmp_path / "in.csv", "-o", "-", *flags).stdout.removesuffix("\n").split("\n")
    )
    assert [json.loads(line)["response"]["body"]["choices"][0]["text"] for line in printed] == texts
    assert (
        run("generate", tiny_model, "--prompt", "one", "--no-stdin", *flags).stdout.strip()
        == texts[0].strip()
    )


@pytest.mark.slow
def test_the_grpo_example_repeats_its_rollouts(tmp_path):
    """On a tiny model. docs/training.md has a real run."""
    model = families.write_family(tmp_path / "model", "llama")
    script = f"""
import runpy, sys
from tests.support.server import serving
with serving({str(model)!r}, "--allow-updates", {str(tmp_path)!r}) as server:
    sys.argv = ["", {str(tmp_path)!r}, "--url", server.url, "--steps", "2"]
    for _ in range(2):
        runpy.run_path("examples/grpo.py", run_name="__main__")
        server.complete(prompt="one", model="policy-0")
"""
    printed = subprocess.check_output(
        isolated(sys.executable, "-c", script), cwd=Path(__file__).parents[2], text=True
    )
    steps = [line for line in printed.splitlines() if line.startswith("step")]
    assert len(steps) == 4 and steps[:2] == steps[2:]
    gaps = [float(line.split()[-1]) for line in printed.splitlines() if "differ by" in line]
    assert len(gaps) == 4 and max(gaps) < 0.05


@pytest.mark.slow
def test_trls_clients_as_they_are(tiny_model, folder, references):
    from accelerate import PartialState
    from trl.generation import vllm_client
    from trl.generation.async_vllm_client import AsyncVLLMClient
    from trl.trainer.async_grpo_trainer import select_adapter_sync

    PartialState(cpu=True)  # Its logger needs what a trainer would have made.
    with serving(tiny_model, "--allow-updates", folder, "--logprobs-mode", "processed_logprobs") as server:
        manager = AsyncVLLMClient(server.url, timeout=60)
        manager.wait_for_server_ready()
        assert (manager.get_max_model_len(), manager.get_world_size()) == (4096, 1)
        assert manager.get_dtype() == "torch.float32"
        info = manager.get_server_info()
        assert info["model_config"]["logprobs_mode"] == "processed_logprobs"
        model = adapters.with_peft(
            families.network("llama"), r=64, target_modules=["q_proj"], target_parameters=None
        )
        assert select_adapter_sync(info, model, mock.Mock(max_staleness=4))
        manager.pause()
        manager.load_lora_adapter("policy-1", str(folder / "a"))
        manager.resume()

        # It asks for vLLM only to send weights by NCCL.
        with mock.patch.object(vllm_client, "is_vllm_available", lambda: True):
            client = vllm_client.VLLMClient(base_url=server.url)
        assert client.get_server_info() == info and client.get_world_size() == 1
        client.reset_prefix_cache()
        client.model = "policy-1"
        settings = {"temperature": 0.5, "max_tokens": 6}
        rollout = client.generate([[7] * 70], **settings, generation_kwargs={"seed": 1})
        params = SamplingParams(**settings, seed=1, logprobs=0, logprobs_mode="processed")
        (sample,) = references["first"].generate([7] * 70, params, adapter="a")[0].outputs
        assert rollout["completion_ids"] == [sample.token_ids]
        assert rollout["logprobs"] == [[[each.logprob] for each in sample.logprobs]]
        manager.unload_lora_adapter("policy-1")
        assert len(server.http.get("/v1/models").json()["data"]) == 1
