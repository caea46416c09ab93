"""The engine's settings: flags on the command line, and keyword arguments of LLM and AsyncLLM."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from datetime import datetime
from typing import Literal, get_args, get_origin

from elinvar.backend.base import BLOCK_SIZE, AttentionDtype, KvDtype, Quantization
from elinvar.backend.devices import Device, needs_gpu
from elinvar.checkpoint.templates import read_given_template
from elinvar.errors import SetupError
from elinvar.request.pooling import Task

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

_RANGES = {
    **dict.fromkeys(["threads", "replicas", "tensor_parallel_size", "pipeline_parallel_size"], (1, 1024)),
    "max_model_len": (2, 2**24),
    "max_num_seqs": (1, 2**15),
    "max_num_batched_tokens": (1, 2**16),
    "kv_cache_tokens": (BLOCK_SIZE, 2**31),
    "state_snapshots": (0, 2**20),
}


class _Unset(int):
    """A default that depends on other options. Its own value is the CPU's."""


# A GPU's matrices reach their peak at some thousands of rows.
_GPU_BATCHED_TOKENS = 8192
_MAX_NAME_CHARS = 256


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    revision: str | None = None
    """A branch, tag or commit of a hub model."""
    task: Task | None = None
    """What the model is served for. By default, what its files say."""
    tokenizer: str | None = None
    """A folder or hub id, or a file in a folder, whose tokenizer and chat template replace the model's."""
    chat_template: str | None = None
    """A Jinja template, or a file with one, that replaces the model's."""
    template_date: str | None = None
    """The date, as YYYY-MM-DD, for chat templates that write it into the prompt. By default, today."""
    lora_modules: list[str] | None = None
    """A LoRA adapter as NAME=FOLDER, or with a hub id, which requests choose by its name; may be repeated."""
    quantization: Quantization | None = None
    """Quantize the weights while loading. By default they stay as they are stored."""
    widen_weights: bool = False
    """Widen K-quants and their like to 8 bits, as release 0.1.0 did, and give its bits."""
    attention: AttentionDtype = "f32"
    """What attention multiplies. int8 reads long prompts faster, and gives slightly other answers."""
    kv_cache_dtype: KvDtype = "f16"
    """How keys and values are stored."""
    device: Device | None = None
    """Where the model runs; by default, on the CPU."""
    threads: int | None = None
    """Kernel threads. By default, one for each physical core that this process may use."""
    max_model_len: int | None = None
    """The most tokens in a prompt and its answer. By default, the model's own limit."""
    max_num_seqs: int = 256
    """The most sequences that run at once."""
    max_num_batched_tokens: int = _Unset(384)
    """The most tokens in one step. On a GPU the default is 8192."""
    kv_cache_tokens: int | None = None
    """The size of the KV cache. By default it may grow to half of the free memory, or fills a GPU to 90%."""
    memory_gb: float | None = None
    """The most memory that weights and caches take, of all the models together."""
    enable_prefix_caching: bool = True
    """Reuse the keys and values of earlier prompts that begin alike."""
    prefix_cache_dir: str | None = None
    """A folder in which prefixes outlive eviction and restarts. It holds what users wrote."""
    prefix_cache_dir_gb: float = 10.0
    """The most that the folder may hold. The least recently used prefixes go first."""
    state_snapshots: int | None = None
    """The most snapshots of a hybrid model's recurrent state that are kept for later prompts. By default
    64, or 1 GiB of them if that is more, within an eighth of the free memory."""
    prefill_policy: Literal["shortest", "fair"] = "shortest"
    """Prefill the shortest waiting prompt first, or all of them in turns."""
    speculate: Literal["ngram", "mtp"] | None = None
    """Guess tokens, and check several in one step: from repeats in the text, or with the model's own head."""
    draft_model: str | None = None
    """A smaller model with the same vocabulary, which guesses tokens instead."""
    replicas: int = 1
    """Copies of the model, on Ray."""
    tensor_parallel_size: int = 1
    """Ranks that each layer is split over, on Ray."""
    pipeline_parallel_size: int = 1
    """Stages that the layers are divided among, on Ray."""
    ray_address: str | None = None
    """A Ray cluster to run on. Without it, the three flags above start a private one on this machine."""
    worker_timeout: float = 10.0
    """Seconds of silence after which a worker counts as hung, and is replaced."""
    allow_empty: bool = False
    """Let chat answers end before their first visible character, unless a request says otherwise."""
    generation_config: bool = False
    """Take sampling defaults from the model's generation_config.json."""
    logprobs_mode: Literal["raw", "processed", "raw_logprobs", "processed_logprobs"] = "raw"
    """What log-probabilities are by default: the model's own, or those of the sampled distribution."""

    @property
    def shards(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def uses_ray(self) -> bool:
        return self.replicas * self.shards > 1 or self.ray_address is not None

    @property
    def flag_beyond_one_cpu(self) -> str | None:
        """A flag that puts the model on a GPU or on Ray, if there is one."""
        if self.device == "cuda":
            return "--device cuda"
        if self.ray_address is not None:
            return "--ray-address"
        sizes = ("replicas", "tensor_parallel_size", "pipeline_parallel_size")
        return next((flag(option) for option in sizes if getattr(self, option) != 1), None)

    @property
    def memory_limit(self) -> int | None:
        """`memory_gb` in bytes."""
        return None if self.memory_gb is None else round(self.memory_gb * 1e9)

    @property
    def adapters(self) -> dict[str, str]:
        """The folder or hub id of each of `lora_modules`, by its name."""
        return {name: source for name, _, source in (each.partition("=") for each in self.lora_modules or ())}

    def pinned_date(self) -> datetime | None:
        return None if self.template_date is None else datetime.fromisoformat(self.template_date)

    def __post_init__(self) -> None:
        if isinstance(tokens := self.max_num_batched_tokens, _Unset):
            default = _GPU_BATCHED_TOKENS if needs_gpu(self.device) else int(tokens)
            object.__setattr__(self, "max_num_batched_tokens", default)
        if self.chat_template:
            # A file is read here, once, so that every process has the same source.
            object.__setattr__(self, "chat_template", read_given_template(str(self.chat_template)))
        if not isinstance(self.worker_timeout, int | float) or not 0 < self.worker_timeout < 1e6:
            raise SetupError(
                f"--worker-timeout must be a number of seconds above 0, not {self.worker_timeout!r}"
            )
        self._check_memory()
        self._check_prefix_cache_dir()
        self._check_drafting()
        self._check_adapters()
        try:
            self.pinned_date()
        except (TypeError, ValueError):
            raise SetupError(
                f"--template-date must be a date such as 2025-01-31, not {self.template_date!r}"
            ) from None
        for option in fields(self):
            value = getattr(self, option.name)
            if value is None and option.default is None:
                continue
            if option.name in _RANGES:
                low, high = _RANGES[option.name]
                if type(value) is not int or not low <= value <= high:
                    raise SetupError(
                        f"{flag(option.name)} must be an integer from {low} to {high}, not {value!r}"
                    )
            elif (choices := _choices(option.type)) and value not in choices:
                raise SetupError(
                    f"{flag(option.name)} must be one of {', '.join(map(str, choices))}, not {value!r}"
                )

    def _check_memory(self) -> None:
        if self.memory_gb is None:
            return
        if type(self.memory_gb) not in (int, float) or not 0 < self.memory_gb < 1e9:
            raise SetupError(f"--memory-gb must be a number above 0, not {self.memory_gb!r}")
        if other := self.flag_beyond_one_cpu:
            raise SetupError(f"--memory-gb does not work with {other}; size the cache with --kv-cache-tokens")

    def _check_prefix_cache_dir(self) -> None:
        size = self.prefix_cache_dir_gb
        if type(size) not in (int, float) or not 0 < size < 1e9:
            raise SetupError(f"--prefix-cache-dir-gb must be a number above 0, not {size!r}")
        if self.prefix_cache_dir is None:
            return
        if not isinstance(self.prefix_cache_dir, str | os.PathLike) or not self.prefix_cache_dir:
            raise SetupError(f"--prefix-cache-dir must name a folder, not {self.prefix_cache_dir!r}")
        if not self.enable_prefix_caching:
            raise SetupError(
                "--prefix-cache-dir needs the prefix cache; leave out --no-enable-prefix-caching"
            )
        # Workers may have another working directory.
        object.__setattr__(
            self, "prefix_cache_dir", os.path.abspath(os.path.expanduser(self.prefix_cache_dir))
        )

    def _check_drafting(self) -> None:
        if self.speculate == "mtp" and self.shards > 1:
            raise SetupError("--speculate mtp does not work with a parallel layout; use --draft-model")
        if self.draft_model is None:
            return
        if not isinstance(self.draft_model, str | os.PathLike) or not self.draft_model:
            raise SetupError(f"--draft-model must name a model, not {self.draft_model!r}")
        if self.speculate:
            raise SetupError(
                "--draft-model and --speculate each choose how tokens are guessed; give only one"
            )
        object.__setattr__(self, "draft_model", os.fspath(self.draft_model))

    def _check_adapters(self) -> None:
        """From Python they may also be a mapping."""
        given: object = self.lora_modules
        if isinstance(given, Mapping):
            pairs = list(given.items())
        else:
            words = given if isinstance(given, list | tuple) else [given] if given else []
            pairs = [str(word).partition("=")[::2] for word in words]
        adapters = {}
        for typed, source in pairs:
            name = adapter_name(typed)
            if not source or "=" in name:
                raise SetupError(f"--lora-modules takes NAME=FOLDER, not {name[:200]!r}")
            if name in adapters:
                raise SetupError(f"--lora-modules has the name {name!r} twice")
            adapters[name] = f"{name}={str(source).strip()}"
        object.__setattr__(self, "lora_modules", list(adapters.values()) or None)


def adapter_name(typed: object) -> str:
    """A checked name, without the spaces around it."""
    name = typed.strip() if isinstance(typed, str) else ""
    if not name.isprintable() or not 0 < len(name) <= _MAX_NAME_CHARS:
        raise SetupError(
            f"an adapter's name needs 1 to {_MAX_NAME_CHARS} visible characters, not {repr(typed)[:80]}"
        )
    return name


def flag(option: str) -> str:
    """An option's name on the command line."""
    return "--" + option.replace("_", "-")


def _choices(annotation: object) -> tuple[object, ...]:
    """The values that a type allows, if it lists them."""
    if annotation is bool:
        return (True, False)
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return tuple(choice for member in get_args(annotation) for choice in _choices(member))
