"""elinvar chat"""

import os
import re
import sys
from dataclasses import fields
from typing import Annotated, Any

from cyclopts import Parameter

from elinvar.cli.chat.keyboard import typed_messages
from elinvar.cli.chat.local import LocalModel
from elinvar.cli.chat.session import Model, Session
from elinvar.cli.flags import EngineFlags, Sampling, SamplingFlags
from elinvar.cli.terminal import note
from elinvar.errors import SetupError
from elinvar.request.options import DEFAULT_MODEL, EngineOptions, flag
from elinvar.sampling.params import SamplingParams

# The API's defaults sample the raw distribution, whose tail makes a small model ramble.
_CHAT_DEFAULTS: dict[str, Any] = {"temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.05}
_ADDRESS = re.compile(r"https?://.*|([\w.-]+|\[[\da-f:]+\]):\d{2,5}(/.*)?", re.IGNORECASE)


def chat(
    model: str = DEFAULT_MODEL,
    *,
    system: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    url: str | None = None,
    api_key: str | None = None,
    sampling: SamplingFlags = None,
    engine: EngineFlags = None,
) -> None:
    """Talk to a model in the terminal. /help lists the commands.

    Args:
        model: A Hugging Face id, a folder, a GGUF file, or a running server's URL. With --url, the name of
            one of that server's models.
        system: A system message to begin with.
        url: A running OpenAI-compatible server, such as http://127.0.0.1:8000.
        api_key: That server's key.
    """
    engine = engine or EngineOptions()
    defaults = {} if engine.generation_config else _CHAT_DEFAULTS
    settings = defaults | (sampling or Sampling()).given()
    SamplingParams(**settings)  # A bad flag should not have to wait for the model.
    session = Session(_open_model(model, url, api_key, engine), settings, system)
    note(f"{session.describe()}\nCtrl-C stops an answer, /help lists commands, and /exit or Ctrl-D leaves.")
    for message in typed_messages():
        session.take(message)
        if session.has_ended:
            break
    if session.has_failed and not sys.stdin.isatty():
        sys.exit(1)


def _open_model(model: str, url: str | None, api_key: str | None, engine: EngineOptions) -> Model:
    if _ADDRESS.fullmatch(model) and not os.path.exists(model):
        url = model
        model = DEFAULT_MODEL
    elif model != DEFAULT_MODEL and url == os.environ.get("ELINVAR_URL"):
        url = None  # The variable may be meant for `bench` and `audit`.
    if not url:
        return LocalModel(model, engine)
    from elinvar.cli.chat.remote import RemoteModel

    _refuse_engine_flags(engine)
    return RemoteModel(url, None if model == DEFAULT_MODEL else model, api_key)


def _refuse_engine_flags(engine: EngineOptions) -> None:
    """A variable may be meant for the server beside us. --generation-config leaves out our own defaults."""
    for option in fields(engine):
        is_given = getattr(engine, option.name) != option.default
        if (
            is_given
            and option.name != "generation_config"
            and f"ELINVAR_{option.name.upper()}" not in os.environ
        ):
            raise SetupError(
                f"{flag(option.name)} cannot change a running server; give it to `elinvar serve`"
            )
