"""The whole server."""

from typing import TypeAlias

from elinvar.server.service import Service

Server: TypeAlias = Service
