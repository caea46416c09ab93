"""How a family is stored in GGUF: its settings, its tensors' names, and what the converter changed."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from numpy.typing import NDArray

from elinvar.model.gguf import pooling
from elinvar.model.gguf.config import Metadata, common_config
from elinvar.model.names import Source
from elinvar.model.settings import Settings

_MLP = ("gate", "up", "down")
_LLAMA_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.embed_positions": "position_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate": "ffn_gate_inp",
    "shared_head.norm": "nextn.shared_head_norm",
    **{part: f"nextn.{part}" for part in ("eh_proj", "enorm", "hnorm")},
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in _MLP},
    **{f"mlp.experts.{part}_proj": f"ffn_{part}_exps" for part in _MLP},
    **pooling.NAMES,
}
_LAYER = re.compile(r"model\.layers\.(\d+)\.(.*)")
_EXPERT = re.compile(r"(.*experts)\.(\d+)(\..*)")
_FUSIBLE = re.compile(r"(blk\.\d+)\.(attn_[qkv]|ffn_(?:gate|up)_exps)\.(weight|bias)")


@dataclass(frozen=True, kw_only=True)
class Gguf:
    architecture: str
    """The value of general.architecture."""
    causal: bool = True
    config: Callable[[Metadata], dict[str, Any]] = common_config
    """Gives the text model's config.json. Without a `model_type`, it is that of the family."""
    names: Mapping[str, str] = field(default_factory=dict)
    """GGUF's names of modules or tensors where they are not Llama's, without a layer's or expert's index."""
    aliases: Callable[[Settings, str], Iterable[Source]] = lambda settings, name: ()
    """Places that are tried before the one that `names` gives."""
    restore: Callable[[Settings, str, NDArray[Any]], NDArray[Any]] = lambda settings, name, tensor: tensor
    """Undoes the converter's changes to a tensor, which has the name and shape that its layer asked for."""

    def read_config(self, meta: Metadata) -> dict[str, Any]:
        """The family's settings, and those of an embedder's or a reranker's task."""
        meta.require(**{"attention.causal": self.causal})
        return self.config(meta) | pooling.pooling_config(meta)

    def sources(self, meta: Metadata, settings: Settings, name: str) -> Iterator[Source]:
        """Every place where a tensor may be stored, the usual one last."""
        yield from self.aliases(settings, name)
        yield from pooling.score_sources(meta, name)
        usual = self._usual_source(meta, name)
        if usual.name not in meta.shapes:
            yield from _fused(meta, usual)
        yield usual

    def _usual_source(self, meta: Metadata, name: str) -> Source:
        if not (layer := _LAYER.fullmatch(name)):
            return Source(self._translate(name))
        if not (expert := _EXPERT.fullmatch(layer[2])):
            return Source(in_layer(name, self._translate(layer[2])))
        stack = in_layer(name, self._translate(expert[1] + expert[3]))
        return Source(stack, experts=meta.size("expert_count"), expert=int(expert[2]))

    def _translate(self, name: str) -> str:
        if name in self.names:
            return self.names[name]
        module, _, kind = name.rpartition(".")
        stored = self.names.get(module, _LLAMA_NAMES.get(module))
        return f"{stored}.{kind}" if stored else name


def in_layer(name: str, stored: str) -> str:
    """The full name of the GGUF tensor `stored`, in the layer that `name` belongs to."""
    return f"blk.{name.split('.')[2]}.{stored}"


def _fused(meta: Metadata, source: Source) -> Iterator[Source]:
    """A tensor's place where the converter has joined queries, keys and values, or gates and ups."""
    if not (found := _FUSIBLE.fullmatch(source.name)):
        return
    layer, module, kind = found.groups()
    joined = f"{layer}.{'ffn_gate_up_exps' if source.experts else 'attn_qkv'}.{kind}"
    shape = meta.shapes.get(joined, ())
    if source.experts and len(shape) > 1:
        yield replace(source, name=joined, parts=(shape[1] // 2,) * 2, part=int(module == "ffn_up_exps"))
    elif shape and module.startswith("attn") and (output := meta.shapes.get(f"{layer}.attn_output.weight")):
        keys = (shape[0] - output[-1]) // 2
        yield Source(joined, parts=(output[-1], keys, keys), part="qkv".index(module[-1]))
