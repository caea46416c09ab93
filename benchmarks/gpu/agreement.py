"""Log-probabilities against those of Transformers in fp32, beside Transformers' own error in bf16.

Elinvar rounds to 16 bits in only some of the places where Transformers in bf16 does. So its typical
error must be no larger. The largest error is a noisier figure, and may be twice that of Transformers.
"""

import torch

from benchmarks.gpu import engines
from benchmarks.gpu.peers import load_transformers
from benchmarks.gpu.run import Run
from benchmarks.gpu.sizes import Batch
from elinvar import SamplingParams

_ALTERNATIVES = 20
# Triton's interpreter cuts floats to bf16 where a GPU rounds them, which doubles the error.
_ALLOWANCE = 1 if engines.DEVICE == "cuda" else 2


def check_agreement(run: Run) -> None:
    (prompt,) = engines.random_prompts(run, Batch(1, run.sizes.scored_tokens), seed=0)
    params = SamplingParams(
        temperature=0,
        max_tokens=run.sizes.steps,
        ignore_eos=True,
        logprobs=_ALTERNATIVES,
        prompt_logprobs=_ALTERNATIVES,
    )
    (output,) = engines.load(run, "shallow").generate([prompt], params, progress=False)
    (answer,) = output.outputs
    if answer.finish_reason != "length":
        raise RuntimeError(f"the answer ended early: {answer.stop_reason}")
    # Each is [positions, 1 + alternatives]: the token that came next, and then the likeliest.
    scores = [[(each.token_id, each.logprob), *each.top] for each in output.prompt_logprobs + answer.logprobs]
    ids = torch.tensor([[token for token, _ in row] for row in scores])
    found = torch.tensor([[logprob for _, logprob in row] for row in scores])

    tokens = prompt + answer.token_ids[:-1]
    network = load_transformers(run, "shallow")
    rounded, rounded_best = _score(network, tokens, ids)
    exact, exact_best = _score(network.float(), tokens, ids)

    for name, rows in (("prefill", slice(len(prompt) - 1)), ("decode", slice(len(prompt) - 1, None))):
        ours, theirs = (found - exact)[rows], (rounded - exact)[rows]
        run.check(
            _rms(ours) <= _ALLOWANCE * _rms(theirs) and _largest(ours) <= 2 * _ALLOWANCE * _largest(theirs),
            f"{name}, {len(ours):,} positions: the error against fp32 is {_rms(ours):.5f} (RMS) and at most "
            f"{_largest(ours):.4f}; Transformers in bf16 has {_rms(theirs):.5f} and {_largest(theirs):.4f}",
        )
    run.say(
        f"The likeliest token is as in fp32 at {(ids[:, 1] == exact_best).float().mean():.1%} of positions; "
        f"for Transformers in bf16, at {(rounded_best == exact_best).float().mean():.1%}"
    )


@torch.no_grad()
def _score(
    network: torch.nn.Module, tokens: list[int], ids: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The log-probabilities of `ids` at each position, and the likeliest token there."""
    logits = network(torch.tensor([tokens], device=engines.DEVICE), use_cache=False).logits[0]
    logprobs = logits.float().log_softmax(1)
    return logprobs.gather(1, ids.to(engines.DEVICE)).cpu(), logprobs.argmax(1).cpu()


def _rms(errors: torch.Tensor) -> float:
    return errors.square().mean().sqrt().item()


def _largest(errors: torch.Tensor) -> float:
    return errors.abs().max().item()
