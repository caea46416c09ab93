"""Prompts are scored as vLLM scores them, for clients that have no tokenizer of their own."""

from unittest import mock

import pytest
from lm_eval.utils import RemoteTokenizer

from tests.support import tiny

PROMPT = list(range(3, tiny.TOKENS, 2))


def test_every_scored_token_has_its_rank(tiny_server):
    few, many = (
        tiny_server.complete(prompt=PROMPT, max_tokens=0, prompt_logprobs=count)["choices"][0]
        for count in (0, 100)
    )
    ranks = []
    for token, alone, among in list(
        zip(PROMPT, few["prompt_logprobs"], many["prompt_logprobs"], strict=True)
    )[1:]:
        assert alone == {str(token): among[str(token)]}
        ranks.append(among[str(token)]["rank"])
        ordered = sorted(among.values(), key=lambda entry: -entry["logprob"])
        assert [entry["rank"] for entry in ordered[:100]] == list(range(1, 101))
    assert min(ranks) <= 100 < max(ranks) <= tiny.TOKENS


def test_lm_evals_remote_tokenizer_is_the_servers(tiny_server):
    remote = RemoteTokenizer(f"{tiny_server.url}/v1/completions")
    assert remote.eos_token_id == tiny.END
    assert remote.decode(remote.encode("one two")) == "one two"
    assert remote.tokenizer_info["chat_template"] == tiny.TEMPLATE


@pytest.mark.slow
def test_trls_client_generates_and_scores(tiny_server):
    from trl.generation import vllm_client

    # It asks for vLLM only to send weights.
    with mock.patch.object(vllm_client, "is_vllm_available", lambda: True):
        client = vllm_client.VLLMClient(base_url=tiny_server.url)
    asked = {"max_tokens": 6, "generation_kwargs": {"seed": 2**63 - 1, "ignore_eos": True}}
    chat = client.chat([[{"role": "user", "content": "one"}]], **asked)
    assert client.generate(chat["prompt_ids"], **asked) == chat

    (prompt,), (answer,) = chat["prompt_ids"], chat["completion_ids"]
    scored = client.get_sequence_logprobs([prompt + answer], [len(prompt)], top_logprobs=2)
    assert scored["actual_logprobs"] == chat["logprobs"]
    assert scored["actual_token_ids"] == chat["logprob_token_ids"]
