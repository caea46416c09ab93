"""Every sequence ends exactly once, for a true reason."""

import asyncio
import string
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from elinvar import LLM, AsyncLLM, RequestError, SamplingParams, SetupError, UnavailableError
from tests.support import tiny

HELLO = [{"role": "user", "content": "Hello"}]


def answer(llm, prompt="one, two,", **settings):
    return llm.generate(prompt, SamplingParams(**{"seed": 0, "max_tokens": 30} | settings))[0].outputs[0]


def test_each_sample_ends_once_on_its_last_token(tiny_llm):
    params = SamplingParams(n=24, seed=0, max_tokens=12, stop=list("abcde"), logit_bias={tiny.END: 5})
    events = list(tiny_llm.stream("one", params))
    endings = set()
    for index in range(24):
        *before, last = [event for event in events if event.index == index]
        assert all(event.finish_reason is None for event in before)
        assert last.token_id is not None
        endings.add((last.finish_reason, last.stop_reason))
        if last.finish_reason == "length":
            assert len(before) == 11
    assert {("length", "max_tokens"), ("stop", tiny.END)} < endings


def test_without_max_tokens_the_context_ends_the_answer(tiny_model):
    found = answer(LLM(tiny_model, max_model_len=70), [5] * 10, max_tokens=None, ignore_eos=True)
    assert (len(found.token_ids), found.finish_reason, found.stop_reason) == (60, "length", "max_model_len")


def test_a_stop_on_the_last_allowed_token_is_a_stop(tiny_llm):
    assert answer(tiny_llm, max_tokens=1, logit_bias={tiny.END: 100}).finish_reason == "stop"


def test_chat_is_not_empty_unless_allowed(tiny_model, tiny_llm):
    newline = tiny_llm._input_processor.encode("\n")[0]
    eager = {"seed": 0, "logit_bias": {tiny.END: 100, newline: 9}}
    for sample in tiny_llm.chat(HELLO, SamplingParams(n=20, **eager))[0].outputs:
        assert sample.text.strip() and sample.token_ids[-1] == tiny.END
    assert tiny_llm.chat(HELLO, SamplingParams(allow_empty=True, **eager))[0].outputs[0].token_ids == [
        tiny.END
    ]
    assert LLM(tiny_model, allow_empty=True).chat(HELLO, SamplingParams(**eager))[0].outputs[0].text == ""
    assert answer(tiny_llm, **eager).token_ids == [tiny.END]
    assert answer(tiny_llm, allow_empty=False, **eager).text.strip()


def test_min_tokens_holds_off_end_tokens_and_stop_strings(tiny_llm):
    assert len(answer(tiny_llm, min_tokens=5, logit_bias={tiny.END: 100}).token_ids) == 6
    letter = {tiny_llm._input_processor.encode("a")[0]: 100}
    assert answer(tiny_llm, min_tokens=5, stop="a", logit_bias=letter).text == "aaaa"


def test_every_source_of_end_ids_counts_and_ignore_eos_disarms_all(tmp_path):
    folder = tiny.write_model(tmp_path, eos_token_id=[10, 11])
    tiny.edit_json(folder / "generation_config.json", eos_token_id=12)
    llm = LLM(folder)
    for token in (10, 11, 12, tiny.END):
        ended = answer(llm, logit_bias={token: 100})
        assert (ended.token_ids, ended.text, ended.stop_reason) == ([token], "", token)
        assert answer(llm, logit_bias={token: 100}, ignore_eos=True).token_ids == [token] * 30


def test_ids_without_text_are_never_sampled(tmp_path):
    llm = LLM(tiny.write_model(tmp_path, vocab_size=1000))
    assert max(answer(llm, max_tokens=200, ignore_eos=True, logit_bias={999: 100}).token_ids) < tiny.TOKENS


def test_bad_words_are_never_completed(tiny_llm):
    biases = dict.fromkeys(tiny_llm._input_processor.encode("xy"), 100)
    assert "xy" in answer(tiny_llm, logit_bias=biases, temperature=8).text
    assert "xy" not in answer(tiny_llm, logit_bias=biases, temperature=8, bad_words=["xy"]).text


def test_penalties_count_what_they_should(tiny_llm):
    def logprobs(**settings):
        found = answer(
            tiny_llm, max_tokens=4, logprobs=100, logprobs_mode="processed", logit_bias={50: 20}, **settings
        )
        assert found.token_ids == [50] * 4
        (_, best), (_, second) = found.logprobs[3].top[:2]
        return best - second

    assert logprobs() - logprobs(presence_penalty=0.5, frequency_penalty=1) == pytest.approx(3.5, abs=1e-4)


def test_settings_that_forbid_every_token_are_an_error(tiny_llm):
    found = answer(tiny_llm, min_tokens=1, stop_token_ids=range(tiny.TOKENS))
    assert (found.finish_reason, found.token_ids) == ("error", [])


@pytest.mark.parametrize("quantization", ["none", "int8"])
def test_a_numerical_fault_fails_its_request_alone(tmp_path, quantization):
    def spoil(weights):
        weights["model.embed_tokens.weight"][77, 3] = np.nan

    llm = LLM(tiny.write_model(tmp_path, edit=spoil), quantization=quantization, max_num_batched_tokens=40)
    params = SamplingParams(seed=0, max_tokens=20, logprobs=1, logit_bias={77: -100})
    good, bad = [5] * 70, [5] * 40 + [77] + [6] * 60
    expected = llm.generate(good, params)
    for _ in range(2):
        failed, fine = llm.generate([bad, good], params)
        assert [fine] == expected
        assert (failed.outputs[0].finish_reason, failed.outputs[0].token_ids) == ("error", [])
        assert "not finite" in failed.outputs[0].stop_reason
    midway = answer(llm, logit_bias={77: 100})
    assert (midway.token_ids, midway.finish_reason) == ([77], "error")
    assert llm.generate(good, params) == expected


def test_every_slot_gives_the_interactive_answer_also_when_reused(small_model):
    recipe = {"quantization": "int8", "kv_cache_dtype": "int8"}
    llm = LLM(small_model, max_num_seqs=32, **recipe)
    prompts = [f"Words that begin with {letter}:" for letter in string.ascii_letters[:8]]
    params = SamplingParams(temperature=0, seed=0, max_tokens=8, logprobs=1)
    interactive = [llm.generate(prompt, params)[0] for prompt in prompts]
    assert all(output.outputs[0].text.strip() for output in interactive)
    assert llm.generate(prompts * 9, params) == interactive * 9


def test_a_pool_smaller_than_the_context_lowers_it_or_refuses_to_start(tiny_model, caplog):
    llm = LLM(tiny_model, kv_cache_tokens=64)
    assert "context is limited" in caplog.text
    with pytest.raises(RequestError, match="has 100 tokens, but the context limit is 64"):
        llm.generate([5] * 100)
    with pytest.raises(SetupError, match="holds only 64"):
        LLM(tiny_model, kv_cache_tokens=64, max_model_len=128)


def test_an_abandoned_stream_frees_its_blocks(tiny_llm):
    stream = tiny_llm.stream("one", SamplingParams(ignore_eos=True, n=3))
    next(stream)
    stream.close()
    answer(tiny_llm)
    assert tiny_llm._engine.stats.used_blocks == 0


def test_threads_may_share_one_llm(tiny_llm):
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda seed: answer(tiny_llm, seed=seed), range(16)))
    assert together == [answer(tiny_llm, seed=seed) for seed in range(16)]


def test_cancelling_and_closing_each_end_every_sample_once(tiny_model):
    async def endings(subscription):
        events = [event async for arrived in subscription for _, event in arrived]
        return sorted((event.index, event.finish_reason) for event in events if event.finish_reason)

    async def run():
        params = SamplingParams(n=50, ignore_eos=True)
        async with AsyncLLM(tiny_model) as llm:
            requests = llm._engine.input_processor.completions("one", params)
            cancelled, orphaned = llm._engine.submit(requests), llm._engine.submit(requests)
            await anext(cancelled)
            cancelled.cancel()
            assert await endings(cancelled) == [(index, "cancelled") for index in range(50)]
        assert await endings(orphaned) == [(index, "error") for index in range(50)]
        with pytest.raises(UnavailableError):
            await llm.generate("one")

    asyncio.run(run())


def test_the_models_own_defaults_apply_only_when_asked_for(tmp_path):
    folder = tiny.write_model(tmp_path)
    tiny.edit_json(folder / "generation_config.json", temperature=0.3, top_k=4)
    assert LLM(folder).sampling_params() == SamplingParams()
    assert LLM(folder, generation_config=True).sampling_params(top_k=9) == SamplingParams(
        temperature=0.3, top_k=9
    )


@pytest.mark.parametrize(
    ("call", "field"),
    [
        (lambda llm: llm.generate(["fine", "\ud800"]), "prompt"),
        (lambda llm: llm.generate([[1.5]]), "prompt"),
        (lambda llm: llm.generate(["a", "b"], [SamplingParams()]), "sampling_params"),
        (lambda llm: llm.chat("hello"), "messages"),
        (lambda llm: SamplingParams(temperature=float("nan")), "temperature"),
        (lambda llm: SamplingParams(n=True), "n"),
        (lambda llm: SamplingParams(stop=["ok", ""]), "stop"),
    ],
)
def test_bad_calls_name_their_field(tiny_llm, call, field):
    with pytest.raises(RequestError) as caught:
        call(tiny_llm)
    assert caught.value.field == field


def test_numpy_ids_and_numbers_are_welcome(tiny_llm):
    assert answer(tiny_llm, np.array([5, 6]), seed=np.int64(0)) == answer(tiny_llm, [5, 6])
