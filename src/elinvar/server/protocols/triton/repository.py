"""The served models under Triton's names.

TensorRT-LLM's three names mean the model that the URL's query or the call's metadata names, or else the
first. A served name has the tensors of `ensemble`.
"""

from elinvar.server.errors import ApiError
from elinvar.server.picking import pick_by_name
from elinvar.server.protocols.triton.models import MODELS, check_version, unknown_model
from elinvar.server.serializing import Json
from elinvar.server.server import Server
from elinvar.server.service import Service


class Repository:
    """The models as one caller sees them."""

    def __init__(self, server: Server, outer_name: str | None, is_trusted: bool) -> None:
        """`outer_name` is from the query or the metadata. Only a trusted caller may learn served names."""
        self._server = server
        self._outer_name = outer_name if server.has_several or server.find_adapter(outer_name) else None
        self._generators = [name for name, service in server.services.items() if service.task == "generate"]
        self._is_trusted = is_trusted

    def find(self, name: str, version: str) -> Service:
        server = self._server
        is_served = self._is_trusted and bool(server.names.matching(name) or server.find_adapter(name))
        if not is_served and name not in MODELS:
            raise unknown_model(name, self._listed_names())
        check_version(name, version)
        if self._outer_name and not self._is_trusted:
            raise ApiError(401, "only a caller with the API key may ask for a model by its served name")
        if not (self._is_trusted or self._generators):
            raise ApiError(400, "no text generator is served here")
        return pick_by_name(server, name if is_served else None, self._outer_name, "generate")

    def is_ready(self, name: str, version: str = "") -> bool:
        try:
            return self.find(name, version).healthy
        except ApiError:
            return False

    def index(self) -> list[Json]:
        return [
            {"name": name, "version": "1", "state": "READY" if self.is_ready(name) else "UNAVAILABLE"}
            for name in self._listed_names()
        ]

    def _listed_names(self) -> list[str]:
        if not (self._server.has_several and self._is_trusted):
            return list(MODELS)
        return list(dict.fromkeys([*self._generators, *MODELS]))
