"""Tells what a folder's model is for, and builds it for that."""

import re
from typing import Literal

from elinvar.checkpoint.folder import ModelFolder
from elinvar.checkpoint.templates import read_template
from elinvar.checkpoint.token_ids import token_ids
from elinvar.errors import SetupError
from elinvar.model.decoder import Decoder
from elinvar.model.loading import sentence_transformers
from elinvar.model.loading.architecture import family_of, is_encoder, read_backbone, read_config, read_decoder
from elinvar.model.loading.pipeline import Pipeline
from elinvar.model.pooler import Model, Pooler
from elinvar.model.pooling_settings import PoolingSettings, Task
from elinvar.model.settings import Settings

TASK_KEY = "elinvar_task"
"""In a converted model's config.json, where its other files would say something else."""
POOLING_KEY = "elinvar_pooling"
"""In the config that a GGUF embedder stands for: a Pooling module's settings, with a list of Dense
modules' under "dense", and "normalize"."""

_TASKS: dict[str, Task] = {"generate": "generate", "embed": "embed", "rerank": "rerank"}
_CLASSIFIER = "ForSequenceClassification"
_OTHER_HEADS = ("ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice")


def task_of(folder: ModelFolder) -> Task:
    """What the files say that the model is for."""
    config = Settings(read_config(folder))
    if config.get(TASK_KEY):
        return config.choice(TASK_KEY, _TASKS, "")
    if task := sentence_transformers.saved_task(folder):
        return task
    if config.get(POOLING_KEY) is not None:
        return "embed"
    if _architecture(config).endswith(_CLASSIFIER):
        return "rerank"
    if not is_encoder(folder):
        return "generate"
    if _architecture(config).endswith(_OTHER_HEADS):
        raise SetupError(
            f"{folder.root} is a {_architecture(config)[:80]}, whose head is not served; --task embed "
            "serves the mean of its hidden states"
        )
    return "embed"


def read_model(folder: ModelFolder, context: int | None = None, task: Task | None = None) -> Model:
    """The architecture alone, for a task, by default the files' own. `context` is --max-model-len."""
    if task != "generate" and folder.modules:
        sentence_transformers.check_modules(folder)
    task = task or task_of(folder)
    if folder.is_converted and task != (converted := task_of(folder)):
        raise SetupError(f"{folder.root} was converted for --task {converted}; use the original for {task}")
    return read_decoder(folder, context) if task == "generate" else _read_pooler(folder, context, task)


def read_pooling(folder: ModelFolder, context: int | None, task: Task | None) -> PoolingSettings | None:
    """The settings of `read_model`'s result, unless it generates."""
    if (task or task_of(folder)) == "generate":
        return None
    model = read_model(folder, context, task)
    return model.settings if isinstance(model, Pooler) else None


def _read_pooler(folder: ModelFolder, context: int | None, task: Literal["embed", "rerank"]) -> Pooler:
    config = Settings(read_config(folder))
    pipeline = Pipeline(read_backbone(folder, context))
    if task == sentence_transformers.saved_task(folder):
        sentence_transformers.read_modules(folder, pipeline)
    elif task == "embed":
        _read_plain_embedder(config, pipeline)
    else:
        _read_plain_reranker(folder, config, pipeline)
    if task == "rerank" and pipeline.sigmoid is None:
        pipeline.sigmoid = _read_sigmoid(config)
    settings = PoolingSettings(
        task=task,
        dimensions=pipeline.width,
        max_length=_max_length(folder, pipeline, context),
        normalize=pipeline.normalize,
        sigmoid=bool(pipeline.sigmoid),
        prompts=pipeline.prompts,
        default_prompt=pipeline.default_prompt,
        pools_prompt=pipeline.pools_prompt,
        lower_case=pipeline.lower_case,
        has_token_types=pipeline.backbone.embedding.token_types > 1 and _sends_token_types(folder),
        pair_template=pipeline.pair_template,
    )
    return Pooler(
        backbone=pipeline.backbone,
        modes=pipeline.modes,
        head=pipeline.head,
        settings=settings,
        subfolders=pipeline.subfolders,
    )


def _architecture(config: Settings) -> str:
    """The class that was saved, or nothing."""
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def _read_plain_embedder(config: Settings, pipeline: Pipeline) -> None:
    """Without further settings it is pooled as sentence-transformers would, and not normalized."""
    mode = "lasttoken" if isinstance(pipeline.backbone, Decoder) else "mean"
    pooling = config.section(POOLING_KEY).over(pooling_mode=mode)
    pipeline.add_pooling(pooling)
    for dense in pooling.items("dense"):
        pipeline.add_dense(pooling.replacing(dense=dense).section("dense"))
    pipeline.normalize = pooling.flag("normalize", False)


def _read_plain_reranker(folder: ModelFolder, config: Settings, pipeline: Pipeline) -> None:
    is_causal = isinstance(pipeline.backbone, Decoder)
    template = _pair_template(folder) if is_causal else None
    pipeline.pair_template = template
    if _architecture(config).endswith(_CLASSIFIER):
        pipeline.add_classifier(config)
    elif not is_causal:
        raise SetupError(
            f"{folder.root} has no head that scores a pair, since its architecture is not one {_CLASSIFIER}; "
            "serve it as an embedder, without --task rerank"
        )
    elif template is None:
        raise SetupError(
            f'{folder.root} cannot rerank: its chat template has no roles "query" and "document", and only '
            "Qwen3's rerankers are known without them"
        )
    else:
        pipeline.add_answer_logit(_answer_tokens(folder))


def _pair_template(folder: ModelFolder) -> str | None:
    """The model's chat template if it knows the roles of a pair, or else its family's."""
    own = read_template(folder) or ""
    if all(re.search(f"[\"']{role}[\"']", own) for role in ("query", "document")):
        return own
    return family_of(folder).pair_template


def _answer_tokens(folder: ModelFolder) -> Settings:
    yes, no = token_ids(folder, ["yes", "no"])
    if yes is None or no is None:
        raise SetupError(f'{folder.root} cannot rerank: its tokenizer lacks the token "yes" or "no"')
    tokens = Settings({"true_token_id": yes, "false_token_id": no})
    tokens.file = str(folder.file("tokenizer.json"))
    return tokens


def _read_sigmoid(config: Settings) -> bool:
    """Before sentence-transformers had files of its own for a reranker, it wrote into config.json."""
    older = sentence_transformers.read_sigmoid(config, "sbert_ce_default_activation_function", default=True)
    return sentence_transformers.read_sigmoid(config.section("sentence_transformers"), "activation_fn", older)


def _max_length(folder: ModelFolder, pipeline: Pipeline, context: int | None) -> int:
    """The user's limit, or the module's, or the tokenizer's, for which Transformers writes 1e30 if none."""
    positions = pipeline.backbone.max_positions
    if context and context > positions:
        raise SetupError(f"--max-model-len is {context}, but the model's limit is {positions}")
    limit = context or pipeline.max_length or folder.tokenizer_config.get("model_max_length") or positions
    if type(limit) not in (int, float) or not limit >= 1:
        raise SetupError(f"model_max_length in {folder.file('tokenizer_config.json')} must be at least 1")
    return int(min(limit, positions))


def _sends_token_types(folder: ModelFolder) -> bool:
    names = folder.tokenizer_config.get("model_input_names")
    return not isinstance(names, list) or "token_type_ids" in names
