"""Fits a PEFT adapter to a model: finds each linear layer's two matrices, and refuses what is left over."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import xxhash
from numpy.typing import NDArray

from elinvar.backend.weights import Factors
from elinvar.checkpoint.adapter_files import StoredAdapter
from elinvar.errors import SetupError
from elinvar.model.adapter import Adapter, LoraModule
from elinvar.model.decoder import Decoder
from elinvar.model.loading.named_tensors import part_of, rootless, unwrapped
from elinvar.model.loading.peft_config import MAX_RANK, PeftConfig
from elinvar.model.loading.survey import linear_modules, unused_names
from elinvar.model.names import EMBEDDING, HEAD, Source

# A model's own state_dict also has the adapter's name, before `.weight`.
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<side>[AB])(\.[^.]+)?\.weight")
_PREFIX = "base_model.model."
_NESTED = ".base_layer"
_FLOATS = {np.dtype(dtype).name: dtype for dtype in (np.float32, np.float16, ml_dtypes.bfloat16)}


@dataclass(frozen=True)
class AdapterTarget:
    """What an adapter has to fit."""

    decoder: Decoder
    left_out: Iterable[str]
    """Globs for the modules that the family knowingly does not use."""
    is_quantized: bool
    """If so, adapters are rounded to bf16: in float32 they would take a tenth of an int8 model's time."""
    table_digests: Mapping[str, str]
    """Of the original embedding and head."""


def fit_adapter(stored: StoredAdapter, target: AdapterTarget) -> Adapter:
    modules = {}
    digests = {}
    for name, factors in _Fitting(stored, target).modules():
        scale = float(np.float32(factors.scale))
        a, b = (np.ascontiguousarray(matrix, np.float32) for matrix in (factors.a, factors.b))
        if not (np.isfinite(a).all() and np.isfinite(b).all()):
            raise SetupError(f"the adapter {stored.origin} has values that are not finite, for {name}")
        digests[name] = [scale, *(xxhash.xxh3_128_hexdigest(matrix.data) for matrix in (a, b))]
        is_bf16 = target.is_quantized or factors.a.dtype == factors.b.dtype == ml_dtypes.bfloat16
        dtype = ml_dtypes.bfloat16 if is_bf16 else np.float32
        matrices = (matrix.astype(dtype, copy=False).tobytes() for matrix in (a, b))
        modules[name] = LoraModule(len(a), scale, is_bf16, *matrices)
    return Adapter(hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()[:32], modules)


class _Fitting:
    def __init__(self, stored: StoredAdapter, target: AdapterTarget) -> None:
        self._origin = stored.origin
        self._config = PeftConfig(stored.origin, stored.config)
        self._target = target
        self._sides: dict[str, dict[str, NDArray[Any]]] = {}
        """Each adapted module's A and B, by its rootless name."""
        self._keys: dict[str, str] = {}
        """Its name in Transformers, which the config's patterns match."""
        self._used: set[str] = set()
        for name, tensor in stored.tensors.items():
            self._take(unwrapped(name).removeprefix(_PREFIX), tensor)

    def modules(self) -> Iterator[tuple[str, Factors]]:
        decoder = self._target.decoder
        for module, shape in linear_modules(decoder).items():
            name = f"{module}.weight"
            name = HEAD if name == EMBEDDING and decoder.lm_head.tied else name
            found = (self._find(source, shape) for source in (*decoder.aliases(name), Source(name)))
            if factors := next(filter(None, found), None):
                yield module, factors
        unused = [f"{self._keys[name]}.weight" for name in self._sides.keys() - self._used]
        if names := unused_names(unused, self._target.left_out):
            raise self._misfit(f"it adapts {names}, which this model lacks as linear layers")
        if not self._used:
            raise SetupError(f"the adapter {self._origin} adapts none of the text model's layers")

    def _take(self, name: str, tensor: NDArray[Any]) -> None:
        if tensor.dtype.name not in _FLOATS:
            raise SetupError(f"{name[:200]!r} in the adapter {self._origin} is not bf16, fp16 or fp32")
        if found := _FACTOR.fullmatch(name):
            module = rootless(found["module"])
            sides = self._sides.setdefault(module, {})
            if found["side"] in sides:
                raise SetupError(f"the adapter {self._origin} has several for {module[:200]!r}; give one")
            sides[found["side"]] = tensor
            self._keys[module] = found["module"].replace(_NESTED, "")
        elif unused_names([name], ()) and not self._is_own_table(name, tensor):
            kind = "adapts an embedding" if "lora_embedding" in name else "replaces a whole tensor"
            raise SetupError(
                f"the adapter {self._origin} {kind} ({name[:200]!r}), and only LoRA on linear layers is "
                "supported, without modules_to_save, biases or new tokens; merge it into its model first, "
                "with PEFT's merge_and_unload"
            )

    def _is_own_table(self, name: str, tensor: NDArray[Any]) -> bool:
        """PEFT saves a copy of the model's tables beside an adapter of its head."""
        decoder = self._target.decoder
        table = {rootless(each): each for each in (EMBEDDING, HEAD)}.get(rootless(name.replace(_NESTED, "")))
        if not table or tensor.shape != (decoder.vocab_size, decoder.hidden_size):
            return False
        kind, _, digest = self._target.table_digests[EMBEDDING if decoder.lm_head.tied else table].partition(
            ":"
        )
        if kind not in _FLOATS:
            return not self._config.saves_modules  # A quantized table cannot be compared.
        return (
            xxhash.xxh3_128_hexdigest(np.ascontiguousarray(tensor, _FLOATS[kind]).view(np.uint8).data)
            == digest
        )

    def _find(self, source: Source, shape: tuple[int, int]) -> Factors | None:
        """The factors of a layer's matrix, if the adapter has those of the tensor that holds it."""
        whole = self._of_expert(source) if source.experts else self._of_module(source)
        if not whole:
            return None
        a, b, scale = whole
        rows, inputs = source.shape or (sum(source.parts) or shape[0], shape[1])
        if (len(b), a.shape[1]) != (rows, inputs):
            found = (len(b), a.shape[1])
            raise self._misfit(
                f"its {source.name} has the shape {found}, where this model has {(rows, inputs)}"
            )
        # Only rows are ever chosen, and a row of the product is a row of B.
        if source.convert:
            b = source.convert(b)
            if source.transposed:
                a, b = b.T, a.T
        return Factors(a, part_of(b, source) if source.parts else b, scale)

    def _of_module(self, source: Source) -> Factors | None:
        module = rootless(source.name).removesuffix(".weight")
        if module not in self._sides:
            return None
        key = self._keys[module]
        return self._read(
            module, f"{key}.weight" if self._config.targets(f"{key}.weight") else key, experts=1
        )

    def _of_expert(self, source: Source) -> Factors | None:
        """PEFT wraps the experts' module once for each stack, the down projections outermost."""
        module, _, stack = rootless(source.name).rpartition(".")
        if source.mxfp4 or module not in self._sides:
            return None
        key = f"{self._keys[module]}.{stack}"
        if not self._config.targets(key):
            return None
        if module + _NESTED in self._sides and stack != "down_proj":
            module += _NESTED
        a, b, scale = self._read(module, key, source.experts)
        a = a.reshape(source.experts, -1, a.shape[1])[source.expert]
        b = b.reshape(len(b), -1, source.experts)[:, :, source.expert]
        if self._config.swaps_expert_sides and not source.transposed:
            a, b = b.T, a.T
        return Factors(a, b, scale)

    def _read(self, module: str, key: str, experts: int) -> Factors:
        self._used.add(module)
        sides = self._sides[module]
        if missing := {"A", "B"} - sides.keys():
            raise SetupError(f"the adapter {self._origin} lacks lora_{missing.pop()} for {key}")
        a = sides["A"]
        b = sides["B"]
        rank = self._config.rank(key)
        if not 1 <= rank <= MAX_RANK:
            raise SetupError(f"the adapter {self._origin} has the rank {rank}, not one from 1 to {MAX_RANK}")
        if a.ndim != 2 or b.ndim != 2 or not len(a) == b.shape[1] == rank * experts or rank % 1:
            each = f" for each of this model's {experts} experts" if experts > 1 else ""
            raise SetupError(
                f"the adapter {self._origin} has the shapes {a.shape} and {b.shape} for {key}, but its "
                f"config gives the rank {rank}{each}"
            )
        return Factors(a, b, self._config.scale(key))

    def _misfit(self, problem: str) -> SetupError:
        trained_on = f" ({self._config.base_model[:200]!r})" if self._config.base_model else ""
        return SetupError(f"the adapter {self._origin} is for another model{trained_on}: {problem}")
