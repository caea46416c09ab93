"""The public surface of release 16785a5: Python names, flags, variables, routes and metrics.

surface.txt has one fact a line. The surface may grow, but every line must stay true.
`python -m tests.release.test_surface` adds today's facts to the file, and removes none. Routes and
gRPC methods are probed from outside, so add a new one's line by hand.
"""

import contextlib
import dataclasses
import inspect
import io
import os
import re
import tempfile
from pathlib import Path
from unittest import mock

import grpc
import pytest
from prometheus_client.parser import text_string_to_metric_families

import elinvar
from elinvar.cli.main import app
from tests.support import tiny
from tests.support.server import serving

PINNED = Path(__file__).with_name("surface.txt")
PROTOCOL_METHODS = ("__init__", "__aenter__", "__aexit__", "__enter__", "__exit__")
COMMANDS = ["serve", "chat", "generate", "batch", "convert", "bench", "audit"]
TGI_FLAGS = [
    "--model-id=a/b",
    "--revision=main",
    "--hostname=127.0.0.1",
    "--port=80",
    "--max-input-length=70",
    "--max-input-tokens=70",
    "--max-total-tokens=70",
    "--max-batch-total-tokens=70",
    "--max-batch-size=70",
    "--max-concurrent-requests=70",
    "--payload-limit=70",
    "--prometheus-port=70",
    "--quantize=bitsandbytes",
    "--quantize=bitsandbytes-nf4",
    "--quantize=bitsandbytes-fp4",
    "--quantize=eetq",
    "--quantize=fp8",
    "--kv-cache-dtype=fp8_e5m2",
    "--num-shard=2",
    "--num-shard=2 --sharded=false",
    "--speculate=2",
    "--json-output=true",
    "--cors-allow-origin=a,b",
    "--api-key=key",
    "--huggingface-hub-cache=folder",
]
JETSTREAM_FLAGS = [
    "--tokenizer_path=c/d",
    "--port=80",
    "--prometheus_port=70",
    "--batch_size=70",
    "--max_cache_length=70",
    "--context_length=70",
    "--quantize_weights",
    "--quantize_weights --quantize_type=int4_blockwise",
    "--quantize_kv_cache",
    "--num_hosts=2",
    "--sampling_algorithm=weighted --temperature=2",
    "--sampling_algorithm=nucleus --nucleus_topp=0.5",
    "--sampling_algorithm=topk --topk=5",
]


def pinned(*kinds):
    return {line for line in PINNED.read_text().splitlines() if line.split()[0] in kinds}


def python_facts(model):
    for name in [*elinvar.__all__, "__version__"]:
        yield f"python {name} is exported"
        if inspect.isclass(exported := getattr(elinvar, name)):
            yield from class_facts(name, exported)
    for attribute in vars(elinvar.RequestError("field", "problem")):
        yield f"python RequestError.{attribute} is an attribute"

    # Both classes take the engine's flags as keywords.
    arguments = [each for each in leaves(arguments_of("serve")) if each.parameter.group[0].name == "Engine"]
    options = {each.field_info.name: each.field_info.default for each in arguments}
    for front in (elinvar.LLM, elinvar.AsyncLLM):
        front(model, **options)
        yield from (f"python {front.__name__}({name}) is an option" for name in options)


def class_facts(name, cls):
    for base in cls.__mro__[1:-1]:
        if base.__module__ == "builtins" or base.__name__ in elinvar.__all__:
            yield f"python {name} is a {base.__name__}"
    is_dataclass = dataclasses.is_dataclass(cls)
    fields = (
        [f.name for f in dataclasses.fields(cls)] if is_dataclass else getattr(cls, "__struct_fields__", ())
    )
    if fields:
        yield from (f"python {name}.{field} is a field" for field in fields if not field.startswith("_"))
        yield from signature_facts(name, cls)
    for member, value in inspect.getmembers(cls):
        if member.startswith("_") and (fields or member not in PROTOCOL_METHODS):
            continue
        if isinstance(value, property):
            yield f"python {name}.{member} is a property"
        elif inspect.isfunction(value):
            kind = "coroutine" if inspect.iscoroutinefunction(value) else "method"
            yield f"python {name}.{member} is a {kind}"
            yield from signature_facts(f"{name}.{member}", value)


def signature_facts(name, function):
    given = inspect.signature(function).parameters.values()
    parameters = [each for each in given if each.name != "self" and not each.name.startswith("_")]
    required = []
    for position, each in enumerate(parameters):
        kind = each.kind.description
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"python {name} takes {kind} arguments"
            continue
        place = "" if each.kind == each.KEYWORD_ONLY else f" at {position}"
        if each.default is each.empty:
            required.append(each.name)
            yield f"python {name}({each.name}) is {kind}{place}"
        else:
            yield f"python {name}({each.name}={each.default!r}) is {kind}{place}"
    yield f"python {name} requires ({', '.join(required)})"


def arguments_of(command):
    return app[command].assemble_argument_collection(default_parameter=app.default_parameter)


def leaves(arguments):
    return [each for each in arguments if each.show and not each.children]


def flag_facts():
    for command in COMMANDS:
        arguments = arguments_of(command)
        variables = {}
        for each in leaves(arguments):
            default = "no default" if each.required else f"default {each.field_info.default!r}"
            flags = [name for name in each.names if name.startswith("-")]
            yield from (f"flag {command} {flag} has {default}" for flag in flags)
            yield from (f"flag {command} {flags[0]} takes {choice}" for choice in each.get_choices() or ())
            if each.index is not None:
                yield f"flag {command} {flags[0]} is positional at {each.index}"
            variables["ELINVAR_" + flags[0][2:].upper().replace("-", "_")] = "1"

        with mock.patch.dict(os.environ, variables, clear=True):
            for source in app.config:
                source(app, (command,), arguments)
        for each in leaves(arguments):
            yield from (
                f"variable {command} {token.keyword} sets {each.field_info.name}" for token in each.tokens
            )


def compat_facts():
    for flags in ["", "-p 80", *TGI_FLAGS]:
        yield f"compat tgi {flags} -> {translated('tgi', flags, {})}"
    for flags in TGI_FLAGS:
        variables = {
            name.upper().replace("-", "_"): value for name, value in re.findall(r"--(\S+)=(\S+)", flags)
        }
        assignments = " ".join(f"{name}={value}" for name, value in variables.items())
        yield f"compat tgi {assignments} -> {translated('tgi', '', variables)}"
    for flags in ["", *JETSTREAM_FLAGS]:
        yield f"compat jetstream {flags} -> {translated('jetstream', f'--checkpoint_path=a/b {flags}', {})}"
    line = translated("jetstream", "--checkpoint_path=a/b --num_hosts=2", {"RAY_ADDRESS": "auto"})
    yield f"compat jetstream RAY_ADDRESS=auto --num_hosts=2 -> {line}"


def translated(server, flags, environment):
    """The `serve` command, then the variables that it would be given."""
    line, notes = io.StringIO(), io.StringIO()
    with (
        mock.patch.dict(os.environ, environment, clear=True),
        contextlib.redirect_stdout(line),
        contextlib.redirect_stderr(notes),
    ):
        app(["compat", server, *flags.split(), "--dry-run"], exit_on_error=False)
    return " ".join([line.getvalue().strip(), *re.findall(r"passed on as (\w+)", notes.getvalue())])


def keyed_server(model):
    """Without its key, a request shows that a route exists, and runs nothing."""
    return serving(model, "--like-tgi", "--api-key", "key")


def route_facts(server):
    assert server.http.get("/no/such/route").status_code == 404
    for line in pinned("route"):
        _, method, path, *_ = line.split()
        filled = path.format(model="ensemble", version=1, name="main.js", rest="a")
        status = server.http.request(method, filled).status_code
        access = {200: "is public", 401: "needs the key"}.get(status, f"answers {status}")
        yield f"route {method} {path} {access}"


def grpc_facts(server):
    with grpc.insecure_channel(server.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        for line in pinned("grpc"):
            method = line.split()[1]
            try:
                list(channel.unary_stream(method)(b""))
                access = "is public"
            except grpc.RpcError as error:
                needs_key = error.code() == grpc.StatusCode.UNAUTHENTICATED
                access = "needs the key" if needs_key else f"answers {error.code().name}"
            yield f"grpc {method} {access}"


def metric_facts(server):
    # A metric with labels appears with its first sample.
    key = {"authorization": "Bearer key"}
    for body in ({"prompt": "one", "max_tokens": 2, "ignore_eos": True}, {"prompt": "one", "top_p": 9}):
        server.http.post("/v1/completions", json=body, headers=key)
    for family in text_string_to_metric_families(server.http.get("/metrics", headers=key).text):
        for sample in family.samples:
            if not sample.name.endswith("_created"):
                yield f"metric {sample.name}{{{','.join(sorted(sample.labels))}}} is of a {family.type}"


@pytest.fixture(scope="module")
def server(tiny_model):
    with keyed_server(tiny_model) as started:
        yield started


def assert_kept(facts, *kinds):
    released = pinned(*kinds)
    assert released
    assert sorted(released - set(facts)) == []


def test_python_names_and_their_arguments(tiny_model):
    assert_kept(python_facts(tiny_model), "python")


def test_flags_and_their_variables():
    assert_kept(flag_facts(), "flag", "variable")


def test_the_instruction_set_variable(tiny_model, monkeypatch):
    monkeypatch.setenv("ELINVAR_ISA", "none")
    with pytest.raises(elinvar.SetupError, match="ELINVAR_ISA"):
        elinvar.LLM(tiny_model)


def test_other_servers_flags_and_variables():
    assert_kept(compat_facts(), "compat")


def test_http_routes(server):
    assert_kept(route_facts(server), "route")


def test_grpc_methods(server):
    assert_kept(grpc_facts(server), "grpc")


def test_metrics_and_their_labels(server):
    assert_kept(metric_facts(server), "metric")


if __name__ == "__main__":
    lines = set(PINNED.read_text().splitlines())
    with tempfile.TemporaryDirectory() as scratch:
        folder = tiny.write_model(Path(scratch))
        lines |= {*python_facts(folder), *flag_facts(), *compat_facts()}
        with keyed_server(folder) as started:
            lines |= set(metric_facts(started))
    PINNED.write_text("".join(f"{line}\n" for line in sorted(lines)))
