"""The errors that a user can act on. Each message is one line that names the cause."""

_MAX_PROBLEM_CHARS = 1000


class ElinvarError(Exception):
    """Base class of every error that Elinvar raises on purpose."""


class SetupError(ElinvarError):
    """A model, an option or the machine does not allow the engine to start."""


class RequestError(ElinvarError, ValueError):
    """A request is invalid. `field` names the part that is wrong."""

    def __init__(self, field: str, problem: str) -> None:
        if len(problem) > _MAX_PROBLEM_CHARS:  # It may quote a template, which may quote a request.
            problem = problem[:_MAX_PROBLEM_CHARS] + "..."
        super().__init__(field, problem)
        self.field = field
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.field} {self.problem}"


class ContextLengthError(RequestError):
    """A prompt leaves no room for an answer. Agents shorten their history when they are told so."""

    def __init__(self, field: str, problem: str, prompt_tokens: int, limit: int) -> None:
        super().__init__(field, problem)
        self.args = (field, problem, prompt_tokens, limit)
        self.prompt_tokens = prompt_tokens
        """A lower bound, if the prompt is far too long."""
        self.limit = limit


class UnavailableError(ElinvarError):
    """The engine is not running, so it cannot take a request."""
