"""An adapter's fingerprints, with their bits.

An entry of adapters.json never changes. `python -m tests.release.test_adapter_bits` pins new recipes.
"""

import hashlib
import json
import tempfile
from pathlib import Path

import msgspec
import pytest

from elinvar import LLM, SamplingParams
from tests.support import adapters, tiny

PINNED = Path(__file__).with_name("adapters.json")
RECIPES = ["none", "int8", "int4"]
# A's sum then has several runs.
WIDE = {"intermediate_size": 1100}


def pin(folder, recipe):
    """The fingerprint, the digest that a batch's results record, and that of the answer."""
    model = tiny.write_model(folder / "model", **WIDE)
    tensors = adapters.tiny_tensors(rank=20, config=tiny.CONFIG | WIDE)
    adapter = adapters.write_tiny(folder / "a", tensors=tensors, r=20, use_rslora=True)
    llm = LLM(model, quantization=recipe, lora_modules={"a": adapter})
    params = SamplingParams(seed=0, max_tokens=20, logprobs=3, prompt_logprobs=1)
    (output,) = llm.generate("The balance spring keeps its rate", params, adapter="a")
    answer = msgspec.msgpack.encode([output.prompt_logprobs, output.outputs[0].logprobs])
    return [output.fingerprint, llm._client._catalog.names["a"], hashlib.sha256(answer).hexdigest()[:24]]


@pytest.mark.parametrize("recipe", RECIPES)
def test_an_adapter_keeps_its_fingerprint_and_its_bits(tmp_path, recipe):
    assert pin(tmp_path, recipe) == json.loads(PINNED.read_text())[recipe]


if __name__ == "__main__":
    pinned = json.loads(PINNED.read_text())
    for recipe in [recipe for recipe in RECIPES if recipe not in pinned]:
        with tempfile.TemporaryDirectory() as scratch:
            pinned[recipe] = pin(Path(scratch), recipe)
    PINNED.write_text(json.dumps(pinned, indent=2) + "\n")
