"""Keys, addresses and origins as people type and paste them, in the form in which requests carry them."""

import logging
import re
from collections.abc import Iterable
from urllib.parse import urlsplit

from elinvar.errors import SetupError

_log = logging.getLogger(__name__)

_BYTE_ORDER_MARK = "\ufeff"
_DEFAULT_PORTS = {"http": 80, "https": 443}
_HOST_NAME = re.compile(r"[\w-][\w.-]*|[0-9a-f:.]*:[0-9a-f:.]*", re.ASCII)
_ORIGIN_PATTERN = re.compile(
    r"(?=.*\*)([a-z][\w+.-]*://(\*|(\*\.)?\w[\w.-]*|\[[0-9a-f:.]+\])(:\*|:\d+)?)/?", re.ASCII
)


def trimmed(value: str) -> str:
    """A value without what a text file leaves around it."""
    return value.removeprefix(_BYTE_ORDER_MARK).strip()


def api_key(typed: str) -> str:
    """No message shows the key."""
    key = trimmed(typed)
    if not key:
        raise SetupError("--api-key is empty; leave it out to serve without a key")
    for position, character in enumerate(key, 1):
        if not character.isprintable():
            raise SetupError(
                f"--api-key has a line break or an invisible character (U+{ord(character):04X}) at position "
                f"{position}; give one key, on one line"
            )
    if not key.isascii():
        _log.warning("--api-key is not ASCII, so gRPC and most SDKs cannot send it; curl can, as UTF-8")
    return key


def listening_host(typed: str) -> str:
    host = trimmed(typed).removeprefix("[").removesuffix("]")
    has_port = host.count(":") == 1 or "]" in host
    # Only a host that was given as empty means every address.
    if has_port or "/" in host or (typed and not host):
        raise SetupError(
            f"--host takes only an address or a name, such as 0.0.0.0, not {typed!r}; --port takes the port"
        )
    return host


def origins(typed: Iterable[str]) -> list[str]:
    """Each as a browser writes it in Origin."""
    return [each if each in ("*", "null") else _origin(each) for each in _items(typed)]


def host_names(typed: Iterable[str]) -> list[str]:
    """Each without a scheme, a port or a path."""
    return [each if each == "*" else _name_and_port("--allowed-hosts", each)[0] for each in _items(typed)]


def _items(lists: Iterable[str]) -> list[str]:
    return [item for each in lists for item in trimmed(each).replace(",", " ").split()]


def _origin(url: str) -> str:
    """* may stand for the whole host, for its subdomains, or for the port."""
    if pattern := _ORIGIN_PATTERN.fullmatch(url.lower()):
        return pattern[1]
    name, port = _name_and_port("--allowed-origins", url)
    if "://" not in url:
        raise SetupError(f"--allowed-origins needs a scheme, as in http://{url} or https://{url}")
    scheme = url.partition("://")[0].lower()
    host = f"[{name}]" if ":" in name else name
    if port in (None, _DEFAULT_PORTS.get(scheme)):
        return f"{scheme}://{host}"
    return f"{scheme}://{host}:{port}"


def _name_and_port(flag: str, url: str) -> tuple[str, int | None]:
    try:
        parts = urlsplit(url if "://" in url else f"//{url}")
        name = (parts.hostname or "").encode("idna").decode()
        if _HOST_NAME.fullmatch(name) and (parts.scheme or "://" not in url):
            return name, parts.port
    except ValueError:
        pass
    if flag == "--allowed-origins":
        allowed = (
            "whole origins without quotes, or patterns such as https://*.example.com and http://localhost:*"
        )
    else:
        allowed = "whole names, without patterns or quotes, or * alone"
    raise SetupError(f"{flag} takes {allowed}; not {url!r}")
