import pytest
import torch
import transformers

from elinvar import LLM, SamplingParams
from elinvar.checkpoint.locate import locate

PROMPTS = [
    "The balance spring of a watch",
    "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n",
]


@pytest.fixture(scope="module")
def pair(small_model):
    return LLM(small_model), transformers.AutoModelForCausalLM.from_pretrained(
        locate(small_model).path, dtype=torch.float32
    )


@pytest.mark.parametrize(
    ("prompt", "width", "penalty", "least"),
    [(PROMPTS[0], 3, 1.0, 0), (PROMPTS[1], 4, 0.0, 0), (PROMPTS[1], 2, 2.0, 9)],
)
def test_beams_equal_transformers(pair, prompt, width, penalty, least):
    llm, reference = pair
    (output,) = llm.generate(
        prompt,
        SamplingParams(beam_width=width, n=width, length_penalty=penalty, max_tokens=14, min_tokens=least),
    )
    ids = torch.tensor([output.prompt_token_ids])
    expected = reference.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        num_beams=width,
        num_return_sequences=width,
        length_penalty=penalty,
        max_new_tokens=14,
        min_new_tokens=least,
        do_sample=False,
    )[:, ids.shape[1] :].tolist()
    assert [beam.token_ids for beam in output.outputs] == [
        row[: row.index(2) + 1] if 2 in row else row for row in expected
    ]


@pytest.mark.parametrize("caching", [True, False])
def test_beams_share_their_blocks_and_compute_one_token_each_a_round(tiny_model, caching):
    llm = LLM(tiny_model, enable_prefix_caching=caching)
    run, computed, used = llm._engine.program.step, [], []

    def counting(spans, requests):
        computed.extend(len(span.tokens) for span in spans)
        used.append(llm._engine.stats.used_blocks)
        return run(spans, requests)

    llm._engine.program.step = counting
    llm.generate([5] * 320, SamplingParams(beam_width=4, max_tokens=40, ignore_eos=True))
    assert sum(computed) == 320 + 4 * 39
    assert max(used) <= 10 + 4 * 2 and llm._engine.stats.used_blocks == 0
