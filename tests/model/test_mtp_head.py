"""The head that --speculate mtp drafts with, by value against Transformers' layers."""

import numpy as np
import pytest
import torch

from benchmarks.peers.llama_cpp_source import convert
from elinvar import LLM, SamplingParams
from elinvar.engine.speculation.model_proposer import ModelProposer
from elinvar.engine.speculation.mtp import MtpDrafter
from elinvar.model.cache_spec import PagedKv
from tests.support.heads import write_with_head

PROMPT = list(range(5, 55))


@torch.no_grad()
def expected_logits(made, tokens, draft):
    """After the draft. Its tokens are read with the head's own rows."""
    rows = made.model(torch.tensor([tokens[:-1]])).last_hidden_state
    for length in range(len(draft) + 1):
        embedded = made.model.embed_tokens(torch.tensor([tokens[1:] + draft[:length]]))
        positions = torch.arange(embedded.shape[1])[None]
        mask = torch.full((positions.numel(),) * 2, -torch.inf).triu(1)[None, None]
        own = made.head(embedded, rows, made.model.rotary_emb(embedded, positions), mask, positions, None)
        rows = torch.cat([rows, own[:, -1:]], 1)
    return made.lm_head(own[0, -1]).numpy()


@pytest.mark.parametrize(
    ("family", "as_gguf"),
    [
        ("qwen3_5_text", False),
        ("qwen3_5_moe_text", False),
        ("qwen3_next", False),
        ("glm4_moe_lite", False),
        pytest.param("qwen3_5_moe_text", True, marks=pytest.mark.slow),
        pytest.param("glm4_moe_lite", True, marks=pytest.mark.slow),
    ],
)
def test_every_guess_has_the_references_logits(family, as_gguf, tmp_path, monkeypatch):
    model, made = write_with_head(tmp_path / "folder", family)
    if as_gguf:
        model = convert(model, tmp_path / "model.gguf", "f32", any_vocabulary=True)
    guesses = []
    guess = MtpDrafter.guess
    shape = PagedKv.shape

    def recording(self, drafts):
        results = guess(self, drafts)
        ((sequence, draft),) = drafts.items()
        guesses.append((sequence.tokens[:], list(draft), self._program.logits()[0]))
        return results

    observe = ModelProposer.observe
    monkeypatch.setattr(MtpDrafter, "guess", recording)
    monkeypatch.setattr(ModelProposer, "observe", lambda self, batch, seconds: observe(self, batch, 60))
    # A drafter's int8 attention would need a tolerance that could hide a mistake.
    monkeypatch.setattr(PagedKv, "shape", lambda *arguments: shape(*arguments[:-1], "f32"))
    llm = LLM(model, speculate="mtp", max_num_batched_tokens=20)
    # With two tokens to choose from, some guesses are right.
    params = SamplingParams(seed=1, max_tokens=24, temperature=4, logit_bias={50: 60, 51: 60})
    llm.generate(PROMPT, params)

    stats = llm._engine.stats
    assert stats.drafted_tokens > stats.accepted_drafts > 0
    assert max(len(draft) for _, draft, _ in guesses) >= 2
    for tokens, draft, logits in guesses:
        np.testing.assert_allclose(logits, expected_logits(made, tokens, draft), atol=0.02)
