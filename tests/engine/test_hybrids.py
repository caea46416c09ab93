"""Models with recurrent layers, as users meet them: reuse, faults and interruptions."""

import random
import shutil
from dataclasses import replace

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file, save_file

from elinvar import LLM, SamplingParams
from tests.support import tiny
from tests.support.stepping import Stepper

# As Qwen's, it opens the answer's thinking, and drops that of answers before the last question.
DROPS_THINKING = (
    "{% for message in messages %}<|start|>{{ message.role }}\n"
    "{{ message.content.split('</think>')[-1] | trim }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n<think>\n{% endif %}"
)
GREEDY = SamplingParams(temperature=0, seed=0, max_tokens=20, ignore_eos=True, logprobs=1)
DIGITS = dict.fromkeys(range(18, 28), 100)
"""A bias towards tokens that come back as the same tokens."""


@pytest.fixture(scope="module")
def uncached(hybrid_model):
    return LLM(hybrid_model, threads=1, enable_prefix_caching=False)


def words(count, seed=0):
    return " ".join(random.Random(seed).choices(["one", "two", "spring", "wheel", "balance"], k=count))


def counted(llm):
    """A list that gets the length of each span that the model runs."""
    lengths = []
    run = llm._engine.program.step

    def counting(spans, requests):
        lengths.extend(len(span.tokens) for span in spans)
        return run(spans, requests)

    llm._engine.program.step = counting
    return lengths


@pytest.mark.parametrize(
    ("template", "answer"),
    [(DROPS_THINKING, "[0-9]{120}</think>[0-9]{15}"), (tiny.TEMPLATE, "[0-9]{120}")],
    ids=["thinking is dropped", "answers are kept"],
)
def test_a_conversations_next_turn_reuses_its_prompt(hybrid_model, template, answer):
    llm = LLM(hybrid_model, threads=1, chat_template=template, state_snapshots=4)
    fresh = LLM(hybrid_model, threads=1, chat_template=template, enable_prefix_caching=False)
    lengths = counted(llm)
    params = SamplingParams(seed=1, max_tokens=200, regex=answer, logprobs=1)
    messages = [{"role": "system", "content": words(130)}, {"role": "user", "content": words(30, 1)}]
    for turn in range(4):
        lengths.clear()
        (output,) = llm.chat(messages, params)
        prompt = len(output.prompt_token_ids)
        assert output.num_cached_tokens >= (0.9 * prompt if turn else 0)
        assert sum(lengths) == prompt - output.num_cached_tokens + len(output.outputs[0].token_ids) - 1
        assert [output] == fresh.chat(messages, params)
        messages.append({"role": "assistant", "content": output.outputs[0].text})
        messages.append({"role": "user", "content": f"And {turn}?"})


def test_a_completion_that_extends_another_reuses_it(hybrid_model, uncached):
    llm = LLM(hybrid_model, threads=1)
    prompt = words(40) + " th"  # With an "e", its last two tokens become one.
    params = SamplingParams(seed=1, max_tokens=206, logit_bias=DIGITS)
    stop = uncached.generate(prompt, params)[0].outputs[0].text[200:]
    answer = llm.generate(prompt, replace(params, stop=stop))[0].outputs[0].text
    assert len(answer) == 200
    for extended in (prompt + "e end", prompt + answer + "!", prompt + answer + stop + "!"):
        (output,) = llm.generate(extended, GREEDY)
        assert output.num_cached_tokens >= 0.9 * len(output.prompt_token_ids)
        assert [output] == uncached.generate(extended, GREEDY)
    assert llm.generate(prompt, replace(GREEDY, cache_salt="other"))[0].num_cached_tokens == 0


@pytest.mark.parametrize("options", [{}, {"enable_prefix_caching": False}, {"state_snapshots": 0}], ids=str)
def test_beams_compute_one_token_each_a_round_and_leave_no_state_of_their_own(hybrid_model, options):
    llm = LLM(hybrid_model, threads=1, **options)
    lengths = counted(llm)
    llm.generate([5] * 100, SamplingParams(beam_width=4, max_tokens=40, ignore_eos=True, seed=0))
    assert sum(lengths) == 100 + 4 * 39
    assert llm._engine.stats.snapshots <= 1


@pytest.mark.parametrize(("caching", "copies"), [(False, 0), (True, 320 // 16)])
def test_decoding_updates_state_in_place(hybrid_model, caching, copies):
    stepper = Stepper(hybrid_model, enable_prefix_caching=caching)
    request = stepper.add([5] * 40, max_tokens=320, ignore_eos=True)
    stepper.step()
    program = stepper.engine.program
    run = program.step
    tables = []

    def recording(spans, requests):
        tables.extend(span.tables[-1] for span in spans)
        return run(spans, requests)

    program.step = recording
    program.copy_block = lambda *blocks: pytest.fail("a block was copied")
    stepper.finish(request)
    assert len(tables) == 319
    assert len({(table[0], table[-1]) for table in tables}) == 1
    assert tables[0][0] == tables[0][-1]
    assert sum(len(table) - 2 for table in tables) <= copies


def test_scoring_an_answer_gives_the_bits_of_decoding_it(hybrid_model):
    llm = LLM(hybrid_model, threads=1, speculate="ngram")
    params = replace(GREEDY, max_tokens=150, logit_bias={50: 9, 51: 9}, temperature=1)
    (decoded,) = llm.generate(words(9), params)
    assert 0 < llm._engine.stats.accepted_drafts < llm._engine.stats.drafted_tokens
    whole = decoded.prompt_token_ids + decoded.outputs[0].token_ids
    (scored,) = llm.generate(whole, SamplingParams(max_tokens=0, prompt_logprobs=1))
    assert scored.prompt_logprobs[-150:] == decoded.outputs[0].logprobs


def test_an_interrupted_step_changes_no_answer(hybrid_model):
    def answers(interrupted_steps):
        stepper = Stepper(hybrid_model, max_num_batched_tokens=64, speculate="ngram")
        requests = [stepper.add(words(30, seed), ignore_eos=True, n=2) for seed in (1, 2)]
        run = stepper.engine.program.step

        def interrupted(spans, wanted):
            run(spans, wanted)
            raise KeyboardInterrupt

        for step in range(20):
            stepper.engine.program.step = interrupted if step in interrupted_steps else run
            try:
                stepper.step()
            except KeyboardInterrupt:
                assert step in interrupted_steps
        return [stepper.finish(request) for request in requests]

    assert answers({1, 4, 11, 12}) == answers(set())


def test_a_state_that_is_not_finite_fails_its_request_and_is_never_reused(hybrid_model, tmp_path):
    folder = shutil.copytree(hybrid_model, tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    (table,) = [values for name, values in weights.items() if "embed_tokens" in name]
    table[77, 3] = np.nan
    save_file(weights, folder / "model.safetensors")
    llm = LLM(folder, threads=1, max_num_batched_tokens=40)
    params = replace(GREEDY, logit_bias={77: -100})
    good = [5] * 70
    bad = [5] * 50 + [77] + [6] * 60
    assert llm.generate(bad, params)[0].outputs[0].finish_reason == "error"
    assert llm._engine.stats.snapshots == 0
    expected = LLM(folder, threads=1).generate(good, params)
    for _ in range(2):
        failed, fine = llm.generate([bad, good], params)
        assert [fine] == expected
        assert (failed.outputs[0].finish_reason, failed.outputs[0].token_ids) == ("error", [])


def test_state_that_no_sequence_has_used_takes_no_memory(hybrid_model):
    before = psutil.Process().memory_info().rss
    llm = LLM(hybrid_model, threads=1, state_snapshots=4000)
    llm.generate([words(20, seed) for seed in range(4)], GREEDY)
    assert llm._engine.program.pools[-1].nbytes > 100e6
    assert psutil.Process().memory_info().rss - before < 50e6
