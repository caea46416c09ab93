"""Reads a folder that sentence-transformers saved. What would change a result is obeyed or refused."""

from typing import Literal

from elinvar.checkpoint.folder import ModelFolder
from elinvar.checkpoint.modules import MODULES_FILE, PIPELINE_FILE, TRANSFORMER_FILES, Module
from elinvar.checkpoint.templates import read_template
from elinvar.errors import SetupError
from elinvar.model.loading.pipeline import Pipeline, torch_class
from elinvar.model.settings import Settings

_TASKS: dict[str, Literal["embed", "rerank"]] = {"SentenceTransformer": "embed", "CrossEncoder": "rerank"}
_KINDS = ("Transformer", "Pooling", "Dense", "LayerNorm", "Normalize", "Dropout", "LogitScore")
# For each `transformer_task` that is served: what the module passes on, and under which name.
_OUTPUTS = {
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "sequence-classification": ("logits", "scores"),
    "text-generation": ("logits", "causal_logits"),
}
_ARGUMENTS = (
    *("model_args", "tokenizer_args", "config_args"),
    *("model_kwargs", "processor_kwargs", "config_kwargs"),
)
# These choose how Transformers computes or pads, and not what.
_HARMLESS_ARGUMENTS = (
    *("trust_remote_code", "safe_serialization", "dtype", "torch_dtype", "attn_implementation"),
    *("add_pooling_layer", "use_cache", "use_fast", "padding_side"),
)


def read_settings(folder: ModelFolder, name: str) -> Settings:
    """A JSON file's settings, which are none if it is absent."""
    settings = Settings(folder.read_json(name))
    settings.file = str(folder.file(name))
    return settings


def saved_task(folder: ModelFolder) -> Literal["embed", "rerank"] | None:
    if not folder.has(MODULES_FILE):
        return None
    return read_settings(folder, PIPELINE_FILE).choice("model_type", _TASKS, "SentenceTransformer")


def read_sigmoid(config: Settings, name: str, default: bool) -> bool:
    """Whether a reranker's activation is the sigmoid."""
    choices = {"Sigmoid": True, "Identity": False}
    return torch_class(config, name).choice(name, choices, "Sigmoid" if default else "Identity")


def check_modules(folder: ModelFolder) -> None:
    """Refuses a module that is not served. Such a folder may have no config.json to read."""
    file = folder.file(MODULES_FILE)
    for module in folder.modules:
        if module.kind not in _KINDS:
            raise SetupError(
                f"the module {module.type[:200]!r} in {file} is not supported; these are: {', '.join(_KINDS)}"
            )
    first = folder.modules[0]
    if first.kind != "Transformer":
        raise SetupError(f"the first module in {file} must be a Transformer")
    if folder.path != folder.root / first.path:
        raise SetupError(f"{file} names a model in {first.path}, but {folder.root} has weights of its own")


def read_modules(folder: ModelFolder, pipeline: Pipeline) -> None:
    transformer_task = _read_transformer(folder, pipeline)
    if transformer_task == "sequence-classification":
        pipeline.add_classifier(read_settings(folder, "config.json"))
    for module in folder.modules[1:]:
        _read_module(folder, module, pipeline, transformer_task)
    if not pipeline.modes:
        raise SetupError(f"{folder.file(MODULES_FILE)} has no module that pools or scores the tokens")
    config = read_settings(folder, PIPELINE_FILE)
    _read_prompts(config, pipeline)
    if saved_task(folder) == "embed":
        if transformer_task != "feature-extraction":
            raise SetupError(f"{config.file} is for an embedder, but its Transformer does {transformer_task}")
        pipeline.truncate(config.size("truncate_dim", pipeline.width))
    elif pipeline.width != 1 or pipeline.normalize:
        raise SetupError(f"the modules in {folder.file(MODULES_FILE)} must end in one score, as a reranker's")
    elif config.get("activation_fn"):
        pipeline.sigmoid = read_sigmoid(config, "activation_fn", True)


def _read_transformer(folder: ModelFolder, pipeline: Pipeline) -> str:
    """Returns its `transformer_task`."""
    config = read_settings(folder, next(filter(folder.has, TRANSFORMER_FILES), TRANSFORMER_FILES[0]))
    for name in ("query_length", "document_length", "query_expansion", "tokenizer_name_or_path"):
        config.refuse(name, "remove it to serve the model without it")
    method_output, module_output = config.choice("transformer_task", _OUTPUTS, "feature-extraction")
    config.require(module_output_name=module_output)
    modalities = config.section("modality_config")
    for modality in ("text", "message"):
        modalities.section(modality).require(method="forward", method_output_name=method_output)

    if config.get("max_seq_length") is not None:
        pipeline.max_length = config.size("max_seq_length")
    for name in _ARGUMENTS:
        arguments = config.section(name)
        _refuse_others(arguments, name, *_HARMLESS_ARGUMENTS, "model_max_length")
        if arguments.get("model_max_length") is not None:
            pipeline.max_length = arguments.size("model_max_length")
    pipeline.lower_case = config.flag("do_lower_case", False)
    pipeline.pair_template = _read_template(folder, config)
    return str(config.get("transformer_task", "feature-extraction"))


def _read_template(folder: ModelFolder, config: Settings) -> str | None:
    """The chat template, if the module makes messages of its inputs."""
    processing = config.section("processing_kwargs")
    _refuse_others(processing, "processing_kwargs", "chat_template", "audio", "image", "video")
    modalities = config.section("modality_config")
    if modalities.get("message") is None:
        return None
    if saved_task(folder) == "embed":
        raise SetupError(
            f'the modality "message" in {config.file} is not supported for an embedder, since it wraps '
            "texts in the chat template; remove it to embed them as they are"
        )
    modalities.section("message").require(format="flat")
    arguments = processing.section("chat_template")
    _refuse_others(arguments, "processing_kwargs.chat_template", "add_generation_prompt")
    if (template := read_template(folder)) is None:
        raise SetupError(f'{config.file} has the modality "message", but the model has no chat template')
    adds_prompt = arguments.flag("add_generation_prompt", False)
    return "{% set add_generation_prompt = true %}" + template if adds_prompt else template


def _refuse_others(section: Settings, name: str, *known: str) -> None:
    for key, value in section.values.items():
        if key not in known and value not in (None, {}):
            raise SetupError(f"{key[:80]!r} of {name} in {section.file} is not supported")


def _read_module(folder: ModelFolder, module: Module, pipeline: Pipeline, transformer_task: str) -> None:
    if module.kind == "Dropout":
        return
    name = module.file("config.json")
    if module.kind != "Normalize" and not (module.path and folder.has(name)):
        raise SetupError(
            f"{folder.root} lacks a subfolder {module.path!r} with the config.json of its {module.kind} "
            "module; copy or download the whole model"
        )
    config = read_settings(folder, name) if module.path else Settings({})
    is_pooled = bool(pipeline.modes) and transformer_task == "feature-extraction"
    match module.kind:
        case "Pooling" if not pipeline.modes and transformer_task == "feature-extraction":
            pipeline.add_pooling(config)
        case "LogitScore" if not pipeline.modes and transformer_task == "text-generation":
            pipeline.add_answer_logit(config)
        case "Dense" if is_pooled:
            pipeline.add_dense(config, module.path)
        case "LayerNorm" if is_pooled:
            pipeline.add_layer_norm(config, module.path)
        case "Normalize" if is_pooled:
            pipeline.add_normalize(config)
        case _:
            raise SetupError(
                f"the {module.kind} module in {folder.file(MODULES_FILE)} is not supported in its place; "
                "a Transformer comes first, then one Pooling or LogitScore, and the others after a Pooling"
            )


def _read_prompts(config: Settings, pipeline: Pipeline) -> None:
    prompts = {name: "" if text is None else text for name, text in config.section("prompts").values.items()}
    if not all(isinstance(text, str) for text in prompts.values()):
        raise SetupError(f"the prompts in {config.file} must be texts")
    default = config.get("default_prompt_name")
    if default is not None and default not in list(prompts):
        raise SetupError(f"default_prompt_name {repr(default)[:80]} in {config.file} is none of its prompts")
    if "first" in pipeline.modes and any(prompts.values()) and not pipeline.pools_prompt:
        raise SetupError(
            f"{config.file} has prompts, and include_prompt false is not supported with cls pooling: "
            "versions of sentence-transformers disagree on which token it takes"
        )
    pipeline.prompts = prompts
    pipeline.default_prompt = default
