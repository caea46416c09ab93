"""What adapter_config.json says about the arithmetic. Which modules are adapted, the tensors tell."""

import math
from collections.abc import Mapping
from typing import Any

import regex

from elinvar.errors import SetupError

MAX_RANK = 4096

_MERGE = "merge it into its model first, with PEFT's merge_and_unload"
_UNSUPPORTED = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "layer_replication": "replicated layers",
    "lora_bias": "a bias in B",
    "trainable_token_indices": "trained tokens",
}
# PEFT names its variants `use_…` or `…_config`, so any other such setting is refused too.
_VARIANT = regex.compile(r"use_.*|.*_config")
_HARMLESS = ("use_rslora", "eva_config", "runtime_config", "megatron_config")
_OF_INITIALIZATION = ("corda_config", "astra_config", "lora_ga_config", "loftq_config")
# Other ways to initialize also change the model's own weights.
_PLAIN_INITIALIZATIONS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
_PATTERN_SECONDS = 0.1


class PeftConfig:
    def __init__(self, origin: str, config: Mapping[str, Any]) -> None:
        """Raises for anything but plain LoRA and rsLoRA."""
        self._origin = origin
        self._config = config
        self._check_kind()
        self._is_rslora = bool(config.get("use_rslora"))
        self._ranks = self._patterns("rank_pattern", "r")
        self._alphas = self._patterns("alpha_pattern", "lora_alpha")
        targets = config.get("target_parameters") or []
        if not isinstance(targets, list | tuple | set):
            raise self._error("has target_parameters that are not a list")
        self._parameters = [str(target) for target in targets]

    @property
    def base_model(self) -> str:
        return str(self._config.get("base_model_name_or_path") or "")

    @property
    def saves_modules(self) -> bool:
        return bool(self._config.get("modules_to_save"))

    @property
    def swaps_expert_sides(self) -> bool:
        """Before 0.19, PEFT took every stack of experts to be [experts, inputs, outputs]."""
        found = regex.match(r"0\.(\d{1,4})\.", str(self._config.get("peft_version") or "0.17.0"))
        return bool(found and int(found[1]) < 19)

    def targets(self, parameter: str) -> bool:
        """Whether it adapts a parameter by name, as it does where there is no linear module to wrap."""
        return any(f".{parameter}".endswith(f".{target}") for target in self._parameters)

    def rank(self, key: str) -> float:
        return self._look_up(self._ranks, key)

    def scale(self, key: str) -> float:
        rank = self.rank(key)
        return self._look_up(self._alphas, key) / (math.sqrt(rank) if self._is_rslora else rank)

    def _check_kind(self) -> None:
        config = self._config
        kind = config.get("peft_type", "LORA")
        if kind != "LORA":
            raise self._error(f"is of the type {str(kind)[:40]!r}, and only LORA is supported; {_MERGE}")
        if (task := config.get("task_type")) not in (None, "CAUSAL_LM"):
            raise self._error(f"is for the task {str(task)[:40]!r}, not CAUSAL_LM; {_MERGE}")
        for name, value in config.items():
            is_variant = _VARIANT.fullmatch(name) and name not in (*_HARMLESS, *_OF_INITIALIZATION)
            if value and (name in _UNSUPPORTED or is_variant):
                feature = _UNSUPPORTED.get(name, "a variant of LoRA")
                raise self._error(f"uses {feature} ({name[:40]!r}), which is not supported; {_MERGE}")
        if (start := config.get("init_lora_weights")) not in _PLAIN_INITIALIZATIONS:
            raise self._error(
                f"has init_lora_weights {str(start)[:40]!r}, which changed its model's weights too; save it "
                f"with path_initial_model_for_weight_conversion, or {_MERGE}"
            )

    def _patterns(self, name: str, default_name: str) -> list[tuple[regex.Pattern[str], float]]:
        """Each pattern with its value, and last the default."""
        patterns = self._config.get(name) or {}
        if not isinstance(patterns, Mapping):
            raise self._error(f"has a {name} that is not an object")
        rules = []
        for pattern, value in [*patterns.items(), (".*", self._config.get(default_name))]:
            if not isinstance(value, int | float) or not abs(value) < 1e30:
                raise self._error(f"needs numbers in {default_name} and {name}, not {repr(value)[:40]}")
            try:
                rules.append((regex.compile(rf"(.*\.)?({pattern})$"), value))
            except regex.error as error:
                raise self._error(f"has a broken pattern in {name}: {error}") from None
        return rules

    def _look_up(self, rules: list[tuple[regex.Pattern[str], float]], key: str) -> float:
        *patterns, (_, default) = rules
        try:
            matches = (value for rule, value in patterns if rule.match(key, timeout=_PATTERN_SECONDS))
            return next(matches, default)
        except TimeoutError:
            raise self._error("has a rank_pattern or alpha_pattern that takes too long to match") from None

    def _error(self, problem: str) -> SetupError:
        return SetupError(f"the adapter {self._origin} {problem}")
