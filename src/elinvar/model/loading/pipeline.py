"""Puts together what follows a backbone, one module at a time, from sentence-transformers' settings."""

from elinvar.backend.base import Activation
from elinvar.backend.ops.encoder import PoolingMode
from elinvar.errors import SetupError
from elinvar.model.decoder import Decoder
from elinvar.model.encoder import Classifier, Encoder
from elinvar.model.layers import LayerNorm
from elinvar.model.layers.head import AnswerLogit, Dense, HeadLayer, HeadNorm, Truncation, UnitLength
from elinvar.model.settings import Settings

_MODES: dict[str, PoolingMode] = {
    "cls": "first",
    "max": "max",
    "mean": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len",
    "weightedmean": "weighted_mean",
    "lasttoken": "last",
}
# Older files have a flag for each mode, and join the results in this order.
_MODE_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS: dict[str, Activation] = {
    "Identity": "none",
    "Tanh": "tanh",
    "ReLU": "relu",
    "GELU": "gelu_erf",
    "SiLU": "silu",
}
_POOLED = "sentence_embedding"
_LAYER_NORM_EPSILON = 1e-5


def torch_class(config: Settings, name: str) -> Settings:
    """The config with a setting such as "torch.nn.modules.linear.Identity" cut to its last word."""
    value = config.get(name)
    is_torch = isinstance(value, str) and value.startswith("torch.nn.")
    return config.replacing(**{name: value.rpartition(".")[2]}) if is_torch else config


class Pipeline:
    """A `Pooler` while its files are being read."""

    def __init__(self, backbone: Decoder | Encoder) -> None:
        self.backbone = backbone
        self.modes: list[PoolingMode] = []
        self.head: list[HeadLayer] = []
        self.subfolders: dict[str, str] = {}
        """As in `Pooler`."""
        self.normalize = False
        """Whether it ends by scaling to length 1. That is left to the request, which may cut first."""
        self.max_length: int | None = None
        self.sigmoid: bool | None = None
        """Both are None unless sentence-transformers' files say."""
        self.prompts: dict[str, str] = {}
        self.default_prompt: str | None = None
        self.pools_prompt = True
        self.lower_case = False
        self.pair_template: str | None = None
        """These are as in `PoolingSettings`."""
        self._weighted_modules = 0

    @property
    def width(self) -> int:
        return self.head[-1].outputs if self.head else len(self.modes) * self.backbone.embedding.hidden_size

    def add_pooling(self, config: Settings) -> None:
        names = config.get("pooling_mode")
        if names is None:
            names = [name for flag, name in _MODE_FLAGS.items() if config.flag(flag, False)] or ["mean"]
        names = names if isinstance(names, list) and names else [names]
        self.modes = config.replacing(pooling_mode=names).choices("pooling_mode", _MODES)
        if isinstance(self.backbone, Decoder) and self.modes != ["last"]:
            raise SetupError(
                f"{config.file} pools by {' and '.join(names)}; a causal model is served only with lasttoken"
            )
        self.pools_prompt = config.flag("include_prompt", True)

    def add_dense(self, config: Settings, subfolder: str | None = None) -> None:
        config.require(module_input_name=_POOLED, module_output_name=(_POOLED, "scores"))
        prefix = self._next_prefix(subfolder)
        dense = Dense(
            f"{prefix}linear",
            self._checked_width(config, "in_features"),
            config.size("out_features"),
            config.flag("bias", True),
            torch_class(config, "activation_function").choice("activation_function", _ACTIVATIONS, "Tanh"),
            f"{prefix}residual" if config.flag("use_residual", False) else None,
        )
        self._append(dense)

    def add_layer_norm(self, config: Settings, subfolder: str) -> None:
        size = self._checked_width(config, "dimension")
        self._append(HeadNorm(LayerNorm(f"{self._next_prefix(subfolder)}norm", size, _LAYER_NORM_EPSILON)))

    def add_normalize(self, config: Settings) -> None:
        config.require(module_input_name=_POOLED, module_output_name=_POOLED)
        self.normalize = True

    def truncate(self, dimensions: int) -> None:
        if dimensions < self.width:
            self._append(Truncation(dimensions))

    def add_classifier(self, config: Settings) -> None:
        """The head of a checkpoint for sequence classification, by its config.json."""
        labels = len(config.section("id2label").values) or config.size("num_labels", 2)
        if labels != 1:
            raise SetupError(
                f"{config.file} has {labels} labels (id2label, num_labels), and a reranker must have one; "
                "classifiers are not served"
            )
        if isinstance(self.backbone, Decoder):
            score = Dense("score", self.backbone.hidden_size, 1, bias=False)
            classifier = Classifier("last", [score])
        elif self.backbone.classifier:
            classifier = self.backbone.classifier
        else:
            raise SetupError(f"the model of {config.file} is served only as an embedder")
        self.modes = [classifier.mode]
        self.head = list(classifier.head)

    def add_answer_logit(self, config: Settings) -> None:
        """Scores by a language model's next token."""
        if not isinstance(self.backbone, Decoder):
            raise SetupError(f"{config.file} scores by the next token, which an encoder does not predict")
        config.require(module_input_name="causal_logits")
        yes = self._token(config, "true_token_id")
        no = None if config.get("false_token_id") is None else self._token(config, "false_token_id")
        self.modes = ["last"]
        self.head = [
            AnswerLogit(lm_head=self.backbone.lm_head, embedding=self.backbone.embedding, yes=yes, no=no)
        ]

    def _append(self, layer: HeadLayer) -> None:
        if self.normalize:
            self.head.append(UnitLength(self.width))
            self.normalize = False
        self.head.append(layer)

    def _next_prefix(self, subfolder: str | None) -> str:
        """Of a module's tensors. It does not depend on where they are stored."""
        prefix = f"pooling.{self._weighted_modules}."
        self._weighted_modules += 1
        if subfolder is not None:
            self.subfolders[prefix] = subfolder
        return prefix

    def _checked_width(self, config: Settings, name: str) -> int:
        if (size := config.size(name)) != self.width:
            raise SetupError(f"{name} in {config.file} is {size}, but the module before gives {self.width}")
        return size

    def _token(self, config: Settings, name: str) -> int:
        token = config.get(name)
        if type(token) is not int or not 0 <= token < self.backbone.embedding.vocab_size:
            raise SetupError(f"{name} in {config.file} must be a token id, but is {repr(token)[:80]}")
        return token
