"""A request is finished when it is made, and nothing that its caller does later changes it."""

import ast
import asyncio
from pathlib import Path

import numpy as np
import pytest

import elinvar
from elinvar import AsyncLLM, RequestError, SamplingParams


def settings():
    return SamplingParams(seed=1, max_tokens=8, logit_bias={9: 2.0}, ignore_eos=True)


def test_only_the_input_processor_makes_or_copies_a_request():
    root = Path(elinvar.__file__).parent
    makers = []
    for path in root.rglob("*.py"):
        source = path.read_text()
        if "from elinvar.request.request import" not in source:
            continue
        for call in (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)):
            name = ast.unparse(call.func).rpartition(".")[2]
            patches = name == "replace" and call.args and ast.unparse(call.args[0]).endswith("request")
            if name == "Request" or patches:
                makers.append(path.relative_to(root).as_posix())
    assert sorted(makers) == ["frontend/inputs.py", "frontend/pooling/batch.py"]


def test_a_request_holds_tuples_of_its_own(tiny_llm):
    processor = tiny_llm._input_processor
    prompt, run = [5, 6], [7, 8]
    request = processor.completion(prompt, SamplingParams(), stop_sequences=[run], bad_sequences=[run])
    prompt.clear()
    run.clear()
    assert (request.prompt, request.stop_sequences, request.bad_sequences) == ((5, 6), ((7, 8),), ((7, 8),))
    with pytest.raises(AttributeError):
        request.seed = 2


def test_changing_the_arguments_changes_no_stream(tiny_llm):
    prompt, params = [5, 6], settings()
    events = tiny_llm.stream(prompt, params)
    prompt.append(7)
    params.logit_bias[10] = 100.0
    (expected,) = tiny_llm.generate([5, 6], settings())
    assert [event.token_id for event in events] == expected.outputs[0].token_ids
    assert expected.prompt_token_ids == [5, 6]
    assert tiny_llm.generate([5, 6], params)[0].outputs[0].token_ids == [10] * 8


def test_changing_the_arguments_changes_no_async_call(tiny_model, tiny_llm):
    def arguments():
        return [5, 6], np.array([5, 6]), [{"role": "user", "content": "one"}], settings()

    async def token_ids(events):
        return [event.token_id async for event in events]

    async def run():
        prompt, array, messages, params = arguments()
        llm = AsyncLLM(tiny_model)
        try:
            streams = [
                llm.stream(prompt, params),
                llm.stream(array, params),
                llm.stream_chat(messages, params),
            ]
            calls = asyncio.gather(llm.generate(prompt, params), llm.chat(messages, params))
            await asyncio.sleep(0)  # They now wait for the model to load.
            prompt.append(7)
            array[0] = 7
            messages[0]["content"] = "two"
            params.logit_bias[10] = 100.0
            return await calls, [await token_ids(stream) for stream in streams]
        finally:
            await llm.close()

    prompt, _, messages, params = arguments()
    expected = [tiny_llm.generate(prompt, params), tiny_llm.chat(messages, params)]
    completion, chat = (result.outputs[0].token_ids for (result,) in expected)
    assert asyncio.run(run()) == (expected, [completion, completion, chat])


@pytest.mark.parametrize("params", [{"seed": 1}, 3, [None], [SamplingParams()] * 2], ids=range(4))
def test_settings_of_the_wrong_kind_are_refused(tiny_llm, params):
    with pytest.raises(RequestError, match="sampling_params must be one SamplingParams"):
        tiny_llm.generate("one", params)
