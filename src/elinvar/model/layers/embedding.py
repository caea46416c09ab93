"""The two ends of a model: from token ids to rows, and from rows to logits."""

from collections.abc import Callable
from dataclasses import dataclass

from elinvar.backend.base import PackedMatrix, Rows
from elinvar.model.layers.context import Description, Forward, ForwardPass, Scope
from elinvar.model.layers.norm import Norm
from elinvar.model.names import EMBEDDING, HEAD, POSITIONS, TOKEN_TYPES
from elinvar.model.parallel import WHOLE


@dataclass(frozen=True)
class Embedding:
    """Every rank of the first stage has the whole table."""

    vocab_size: int
    hidden_size: int
    scale: float = 1.0
    learned_positions: int = 0
    """The rows of a second table, which is indexed by position and added."""
    norm: Norm | None = None
    """Applied last."""
    first_position: int = 0
    """The row of the learned positions that a text starts at."""
    token_types: int = 0
    """The rows of a third table. The second is for the second text of a pair, and the first for all else."""

    def describe(self) -> Description:
        description: Description = {
            "vocab_size": self.vocab_size,
            "hidden_size": self.hidden_size,
            "scale": self.scale,
            "learned_positions": self.learned_positions,
        }
        if self.norm:
            description["norm"] = self.norm.describe()
        if self.first_position:
            description["first_position"] = self.first_position
        if self.token_types:
            description["token_types"] = self.token_types
        return description

    def load_table(self, scope: Scope) -> PackedMatrix:
        return scope.weights.table(EMBEDDING, WHOLE.split(self.vocab_size), self.hidden_size)

    def load(self, scope: Scope, table: PackedMatrix) -> Callable[[ForwardPass], Rows]:
        positions = None
        if self.learned_positions:
            positions = scope.weights.unquantized(POSITIONS, self.learned_positions, self.hidden_size)
        types = None
        if self.token_types:
            types = scope.weights.floats(TOKEN_TYPES, (self.token_types, self.hidden_size))[:2].ravel()
        norm = self.norm.load(scope) if self.norm else None

        def forward(run: ForwardPass) -> Rows:
            x = run.ops.embed(table, self.scale, positions, self.first_position)  # [tokens, hidden]
            if types is not None:
                x = run.ops.add_token_types(x, types)
            return norm(run, x, None) if norm else x

        return forward


@dataclass(frozen=True)
class LmHead:
    """Ranks split it by tokens of the vocabulary."""

    tied: bool
    """Whether its matrix is the embedding's table."""
    soft_cap: float = 0.0
    """If not 0, logits become `soft_cap * tanh(logit / soft_cap)`."""
    scale: float = 1.0
    """Multiplies the logits, before any cap."""

    def describe(self) -> Description:
        description: Description = {"tied": self.tied, "soft_cap": self.soft_cap}
        if self.scale != 1.0:
            description["scale"] = self.scale
        return description

    def load(self, scope: Scope, embedding: Embedding, table: PackedMatrix | None) -> Forward:
        """`table` is the embedding's, if this shard holds it. An unsplit tied head shares it."""
        vocabulary = scope.shard.split(embedding.vocab_size)
        if table and self.tied and vocabulary.is_whole:
            matrix = table
        else:
            matrix = scope.weights.table(EMBEDDING if self.tied else HEAD, vocabulary, embedding.hidden_size)

        return lambda run, x: run.gather(self.forward(matrix, run, x), vocabulary)

    def forward(self, matrix: PackedMatrix, run: ForwardPass, x: Rows) -> Rows:
        logits = run.ops.linear(x, matrix)  # [output rows, own vocabulary]
        if self.scale != 1.0:
            logits = run.ops.scale(logits, self.scale)
        return run.ops.soft_cap(logits, self.soft_cap) if self.soft_cap else logits
