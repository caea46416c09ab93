"""`elinvar serve --device cuda` on loopback: its answers to OpenAI's client, and its speed under load."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import openai

from benchmarks.gpu import engines
from benchmarks.gpu.run import Run
from benchmarks.gpu.sizes import Batch
from benchmarks.machine import work_path
from benchmarks.servers import ELINVAR, Server, prompts_for, serving
from elinvar.tools.bench.workloads import Load

_ALONE = 4
"""The requests that are sent again, one at a time."""
_LOG_CHARACTERS = 3000


def check_serving(run: Run) -> None:
    engines.release()
    model = str(run.sizes.write_model("whole"))
    log = work_path("servers.log")
    log.unlink(missing_ok=True)
    command = [*ELINVAR, "serve", model, "--device", "cuda", "--max-model-len", str(run.sizes.context)]
    try:
        with serving(command) as server:
            run.say(f"Start-up: {server.seconds_to_start:.1f} s until the server is healthy")
            _check_answers(run, server)
            _measure_loads(run, server, model)
    except Exception:
        run.say(log.read_text()[-_LOG_CHARACTERS:])
        raise
    _, found, rest = log.read_text().partition("Traceback")
    run.check(not found, f"the server logged no exception{rest[:_LOG_CHARACTERS]}")


def _check_answers(run: Run, server: Server) -> None:
    clients = run.sizes.decodes[1].sequences
    http = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(
        base_url=f"{server.url}/v1", api_key="unused", max_retries=0, timeout=120, http_client=http
    ) as client:
        complete = partial(_complete, run, client, client.models.list().data[0].id)
        with ThreadPoolExecutor(clients) as threads:
            together = list(threads.map(partial(complete, "together"), range(clients)))
        alone = [complete("alone", seed) for seed in range(clients)[-_ALONE:]]
    run.check(
        together[-_ALONE:] == alone and all(len(logprobs) == run.sizes.steps for _, logprobs in together),
        f"{clients} clients at once get whole answers, and {len(alone)} that ask again alone, the same bits",
    )


def _complete(run: Run, client: openai.OpenAI, model: str, salt: str, seed: int) -> tuple[str, Any]:
    (prompt,) = engines.random_prompts(run, Batch(1, 5 + 9 * seed), seed)
    reply = client.completions.create(
        model=model,
        prompt=prompt,
        seed=seed,
        max_tokens=run.sizes.steps,
        logprobs=1,
        extra_body={"ignore_eos": True, "cache_salt": salt},
    )
    return reply.choices[0].text, reply.choices[0].logprobs.token_logprobs


def _measure_loads(run: Run, server: Server, model: str) -> None:
    """Streams, as `elinvar bench` does. The rates include prefill."""
    prompts = prompts_for(model)
    for batch in run.sizes.decodes[:3]:
        load = Load(batch.tokens, 2 * run.sizes.steps, batch.sequences, 2 * batch.sequences)
        result = server.run(prompts, load)
        pause = result.pause
        run.say(
            f"{load.concurrency} at a time, {load.input_tokens} tokens in and {load.output_tokens} out: "
            f"{result.output_tokens_per_second:,.1f} output tokens/s, "
            f"first token after {1e3 * result.first_token.median:,.0f} ms"
            + (f", pauses of {1e3 * pause.median:.1f} ms (p99 {1e3 * pause.p99:.1f})" if pause else "")
        )
