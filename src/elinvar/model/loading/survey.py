"""Checks, before any weight is read, that a checkpoint has a model's tensors and no others."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from elinvar.backend.base import Floats, PackedMatrix, Quantization
from elinvar.errors import SetupError
from elinvar.model.layers.weights import Part, Weights
from elinvar.model.loading.named_tensors import NamedTensors, rootless
from elinvar.model.names import HEAD
from elinvar.model.parallel import WHOLE
from elinvar.model.pooler import Model
from elinvar.model.settings import Settings

_NOT_FOR_TEXT = (
    # Other inputs than text.
    *("visual.*", "vision_*", "audio_*", "embed_vision.*", "embed_audio.*", "multi_modal_projector.*"),
    # Other outputs than the next token: drafts, values and choices.
    *("mtp.*", "v_head.*", "multiple_choice_head.*"),
    # Buffers that follow from the config: rotary frequencies and causal masks.
    *("*rotary_emb.*", "*rotary_emb_local.*", "*.attn.bias", "*.masked_bias", "*position_ids"),
    # GGUF's settings.
    *("rope_freqs.weight", "rope_factors_*.weight"),
)
_ADAPTER = re.compile(r"\blora_|\.base_layer\.|\.modules_to_save\.|\bia3_l\b")
_MAX_DRAFT_LAYERS = 64
_SHOWN_NAMES = 3


def check_tensors(tensors: NamedTensors, model: Model, left_out: Iterable[str]) -> None:
    """`left_out` has globs for the tensors that the family knowingly does not use."""
    if adapter := next(filter(_ADAPTER.search, tensors.stored.shapes), None):
        raise SetupError(
            f"{tensors.stored.path} has an adapter that is not merged ({adapter[:200]!r}); merge it into "
            "its model first, with PEFT's merge_and_unload"
        )
    model.load(_Survey(tensors.check), WHOLE, None)
    if HEAD in tensors:
        tensors.check(HEAD, (model.vocab_size, model.hidden_size))  # If tied, it is compared later.
    if names := unused_names(tensors.stored.shapes.keys() - tensors.used, left_out):
        raise SetupError(
            f"{tensors.stored.path} has tensors that its config has no use for: {names}; without them it "
            "would be another model, so check that the config belongs to these weights"
        )


def unused_names(names: Iterable[str], left_out: Iterable[str]) -> str:
    """Lists, for people, those of the tensors that a text model may not leave unused."""
    globs = [*_NOT_FOR_TEXT, *map(rootless, left_out)]
    known = re.compile("|".join(map(fnmatch.translate, globs)))
    unused = sorted(name for name in names if not known.match(rootless(name)))
    listed = ", ".join(repr(name[:200]) for name in unused[:_SHOWN_NAMES])
    if len(unused) > _SHOWN_NAMES:
        listed += f" and {len(unused) - _SHOWN_NAMES:,} more"
    return listed


def linear_modules(model: Model) -> dict[str, tuple[int, int]]:
    """The outputs and inputs of each module that has a matrix."""
    shapes: dict[str, tuple[int, ...]] = {}
    survey = _Survey(shapes.setdefault)
    model.load(survey, WHOLE, None)
    return {part.module: (part.outputs, shapes[f"{part.module}.weight"][1]) for part in survey.parts}


def draft_layers(settings: Settings, layers: int) -> list[str]:
    """Globs for the layers that predict further tokens, which follow the model's own."""
    if not settings.get("num_nextn_predict_layers"):
        return []
    count = min(settings.size("num_nextn_predict_layers"), _MAX_DRAFT_LAYERS)
    return [f"layers.{index}.*" for index in range(layers, layers + count)]


class _Survey(Weights):
    """Checks each tensor that is asked for, and gives a placeholder."""

    def __init__(self, check: Callable[[str, tuple[int, ...]], object]) -> None:
        super().__init__("none")
        self._check = check

    def close(self) -> None:
        pass

    def floats(self, name: str, shape: tuple[int, ...]) -> Floats:
        self._check(name, shape)
        return np.ones(shape, np.float32)

    def matrix(
        self, parts: Sequence[Part], inputs: int, quantization: Quantization, gated: bool
    ) -> PackedMatrix:
        for part in parts:
            self._check(f"{part.module}.weight", (part.outputs, inputs))
        outputs = sum(part.split.total for part in parts)
        return PackedMatrix(None, "f32", outputs // 2 if gated else outputs, inputs, gated)
