"""Samples rollouts for reinforcement learning, then replays and scores each, bit for bit.

Start `elinvar serve` first. Token ids go in and come out, so nothing is tokenized twice.
"""

from openai import OpenAI

client = OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="unused")
model = client.models.list().data[0].id


def complete(prompt: str | list[int], **settings: object) -> list:
    extra = {"return_token_ids": True}
    return client.completions.create(
        model=model, prompt=prompt, logprobs=0, extra_body=extra, **settings
    ).choices


for rollout in complete("Q: What is 12 times 12?\nA:", n=4, seed=1, max_tokens=24):
    prompt, tokens, logprobs = rollout.prompt_token_ids, rollout.token_ids, rollout.logprobs.token_logprobs

    # Each sample's own seed gives it again, without the other three.
    (replayed,) = complete(prompt, seed=rollout.seed, max_tokens=24)
    assert (replayed.token_ids, replayed.logprobs.token_logprobs) == (tokens, logprobs)

    # Scoring the whole sequence gives the log-probabilities that it was sampled with.
    (scored,) = complete(prompt + tokens, echo=True, max_tokens=0)
    assert scored.logprobs.token_logprobs[len(prompt) :] == logprobs

    print(f"seed {rollout.seed}: {len(tokens)} tokens, log-probability {sum(logprobs):.3f}, {rollout.text!r}")
