"""Whole fingerprints. The other tests here pin their bases, with the bits.

An entry of fingerprints.json never changes. To pin a new case, add it to CASES and run
`python -m tests.release.test_fingerprints`.
"""

import json
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from elinvar import LLM
from tests.support import tiny
from tests.support.gguf_files import write_gguf
from tests.support.seeded import FAMILIES, write_checkpoint

PINNED = Path(__file__).with_name("fingerprints.json")


def of_family(family, quantization, folder):
    return LLM(write_checkpoint(folder, family), quantization=quantization, threads=1)


def of_gguf(kind, folder, **options):
    write_checkpoint(folder, "llama", dtype=np.float32)
    return LLM(write_gguf(folder, folder / "model.gguf", lambda name: kind), **options)


def with_every_setting(folder, **options):
    tiny.write_model(folder)
    tiny.edit_json(folder / "generation_config.json", eos_token_id=[7, 5], top_p=0.9, max_new_tokens=9)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text(
        "{{ bos_token }}{{ strftime_now('%Y') }}é"
    )
    return LLM(folder, generation_config=True, allow_empty=True, **options)


CASES = {
    **{
        f"{family} {quantization}": partial(of_family, family, quantization)
        for family in FAMILIES
        for quantization in ("none", "int8", "int4")
    },
    **{f"gguf {kind}": partial(of_gguf, kind) for kind in ("F32", "F16", "Q8_0", "Q4_0")},
    "gguf Q5_0": partial(of_gguf, "Q5_0", widen_weights=True),
    "every setting": with_every_setting,
    "a pinned date": partial(with_every_setting, template_date="2025-01-31"),
    "a given template": partial(with_every_setting, chat_template="{{ eos_token }}"),
}


@pytest.mark.parametrize("case", CASES)
def test_a_model_keeps_its_fingerprint(tmp_path, case):
    assert CASES[case](tmp_path).fingerprint == json.loads(PINNED.read_text())[case]


if __name__ == "__main__":
    pinned = json.loads(PINNED.read_text())
    for case in [case for case in CASES if case not in pinned]:
        with tempfile.TemporaryDirectory() as scratch:
            pinned[case] = CASES[case](Path(scratch)).fingerprint
    PINNED.write_text(json.dumps(pinned, indent=2) + "\n")
