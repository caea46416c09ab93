import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from jetstream.core.proto import jetstream_pb2, jetstream_pb2_grpc

from elinvar import LLM, SamplingParams
from elinvar.server import protos
from tests.support.server import COMMAND, running, serving
from tests.support.triton import decode, infer

P = "one, two, three,"
THREE_SAMPLES, LORA = b"\x40\x03", b"\x4a\x01a"


def test_text_gives_text_and_ids_and_ids_give_ids(small_server):
    ((text, ids),) = decode(small_server, P, max_tokens=6)
    assert text == " four, five, six,"
    assert decode(small_server, ids=small_server.post("/tokenize", prompt=P)["tokens"], max_tokens=6) == [
        ("", ids)
    ]
    with grpc.insecure_channel(small_server.grpc_address) as channel:
        assert (
            jetstream_pb2_grpc.OrchestratorStub(channel)
            .HealthCheck(jetstream_pb2.HealthCheckRequest())
            .is_live
        )


def test_one_seed_gives_the_same_tokens_over_all_four_protocols(small_model):
    flags = ["--jetstream-temperature", 0.75, "--jetstream-top-k", 40, "--jetstream-seed", 11]
    with serving(small_model, "--quantization", "int8", *flags) as server:
        shared = {"temperature": 0.75, "seed": 11}
        choices = server.complete(
            prompt=P, **shared, top_k=40, max_tokens=20, n=3, allow_empty=False, return_token_ids=True
        )["choices"]
        assert decode(server, P, max_tokens=20, extra=THREE_SAMPLES) == [
            (c["text"], c["token_ids"]) for c in choices
        ]
        tgi = server.post(
            "/generate", inputs=P, parameters=shared | {"top_k": 40, "max_new_tokens": 20, "details": True}
        )
        assert [token["id"] for token in tgi["details"]["tokens"]] == choices[0]["token_ids"]
        prompt = choices[0]["prompt_token_ids"]
        triton = infer(
            server,
            "tensorrt_llm",
            input_ids=prompt,
            **shared,
            runtime_top_k=40,
            request_output_len=20,
            end_id=2,
        )
        assert triton["output_ids"] == [[prompt + choices[0]["token_ids"]]]


@pytest.mark.slow
def test_started_from_jetstreams_flags_every_slot_answers_as_a_request_alone(small_model):
    flags = "--port=0 --batch_size=32 --quantize_weights=True --quantize_kv_cache"
    dry = [*COMMAND, "compat", "jetstream", "--dry-run", f"--checkpoint_path={small_model}", *flags.split()]
    # The same line, kept on loopback.
    line = subprocess.check_output(dry, text=True).replace("0.0.0.0", "127.0.0.1").split()
    prompts = [f"The number {number} is" for number in range(40)]
    with running([*COMMAND, *line[1:]]) as server, ThreadPoolExecutor(40) as pool:
        served = list(pool.map(lambda prompt: decode(server, prompt, max_tokens=8)[0][0], prompts))
    llm = LLM(small_model, quantization="int8", kv_cache_dtype="int8")
    params = SamplingParams(temperature=0, max_tokens=8, allow_empty=False)
    assert served == [llm.generate(prompt, params)[0].outputs[0].text for prompt in prompts]
    assert all(text.strip() for text in served)


def test_an_overlong_prompt_keeps_its_tail(tiny_server):
    long = [3 + i % 200 for i in range(5000)]
    assert decode(tiny_server, ids=long, max_tokens=4) == decode(tiny_server, ids=long[-4092:], max_tokens=4)


@pytest.mark.parametrize(
    ("call", "field"),
    [
        ({"text": ""}, "text_content"),
        ({"ids": [-1]}, "token_content"),
        ({"text": P, "max_tokens": 0}, "max_tokens"),
        ({"text": P, "extra": LORA}, "lora_adapter_id"),
    ],
)
def test_errors_name_their_field(tiny_server, call, field):
    with pytest.raises(grpc.RpcError) as caught:
        decode(tiny_server, **call)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT and caught.value.details().startswith(
        field
    )


def test_the_descriptors_match_the_proto_files(tmp_path):
    script = Path(__file__).parents[2] / "scripts/compile-protos"
    subprocess.run([script, tmp_path / "fresh"], check=True, env=os.environ | {"PYTHON": sys.executable})
    assert (tmp_path / "fresh").read_bytes() == Path(protos.__file__).with_name(
        "descriptors.binpb"
    ).read_bytes()
