"""Keeps other sites' web pages from using the server through their visitors' browsers."""

import ipaddress
import re
import socket

from starlette.datastructures import Headers

from elinvar.server.errors import ApiError
from elinvar.server.options import ServerOptions

# Every browser names its engine. PowerShell and some crawlers begin with "Mozilla" too, but name none.
_BROWSER_AGENT = re.compile(r"AppleWebKit/|Gecko/|Trident/")
_PLAYGROUND_HEADER = "x-elinvar-playground"


def check_origin(options: ServerOptions, headers: Headers) -> None:
    """Refuses pages of other origins. CORS alone cannot, since browsers send some requests unasked."""
    origin = headers.get("origin")
    if not origin or origin.partition("://")[2] == headers.get("host"):
        return
    if _is_listed(options, origin) or "*" in (options.allowed_origins or ()):
        return
    if not _is_same_origin(headers):
        raise ApiError(403, "pages of this origin may not call the server (--allowed-origins)")
    # A proxy has replaced the Host header, so only the origin can show a rebound name. Over TLS there is
    # none, since the proxy has no certificate for it.
    name = _host_name(origin)
    if options.api_key is None and not origin.startswith("https://") and not _is_our_name(options, name):
        raise _foreign_name(name)


def origins_regex(options: ServerOptions) -> str | None:
    """Matches the allowed origins that are patterns."""
    patterns = [
        re.escape(origin).replace(r":\*", r"(:\d+)?").replace(r"\*\.", r"[\w.-]+\.").replace(r"\*", "[^/]*")
        for origin in options.allowed_origins or ()
        if "*" in origin and origin != "*"
    ]
    return "|".join(patterns) or None


def _is_listed(options: ServerOptions, origin: str | None) -> bool:
    if origin in (options.allowed_origins or ()):
        return True
    regex = origins_regex(options)
    return bool(origin and regex and re.fullmatch(regex, origin))


def _is_same_origin(headers: Headers) -> bool:
    """Whether the browser has sent the request to its page's own origin.

    It says so only over TLS and to localhost. Elsewhere the playground's header shows it: a page of another
    origin can send that only after a preflight, which the server refuses.
    """
    if "sec-fetch-site" in headers:
        return headers["sec-fetch-site"] == "same-origin"
    return _PLAYGROUND_HEADER in headers


def check_host(options: ServerOptions, headers: Headers) -> None:
    """Refuses a browser that calls the server by a foreign name. A request with the key needs no check.

    A site can give its own name the server's address (DNS rebinding). Its pages then have the server's
    origin, and only the Host header shows it.
    """
    if "host" not in headers or not _is_browser(headers):
        return
    name = _host_name(headers["host"])
    if _is_our_name(options, name) or _is_listed(options, headers.get("origin")):
        return
    raise _foreign_name(name)


def _foreign_name(name: str) -> ApiError:
    return ApiError(
        403,
        f"a browser may call this server as {name[:255]!r} only with an API key (--api-key), or if "
        "--allowed-hosts lists that name",
    )


def _is_browser(headers: Headers) -> bool:
    """A browser's POST always has an Origin, but its GET over plain HTTP may show only its agent.

    Sec-Fetch-Mode is no sign, since Node's fetch sends it.
    """
    if "origin" in headers or "sec-fetch-site" in headers:
        return True
    return bool(_BROWSER_AGENT.search(headers.get("user-agent", "")))


def _is_our_name(options: ServerOptions, name: str) -> bool:
    """Whether a name is one that no stranger's DNS server decides, or one that the operator gave."""
    if name == "localhost" or name.endswith(".localhost") or _is_address(name):
        return True
    machine = socket.gethostname()
    short = machine.partition(".")[0]
    origins = [origin for origin in options.allowed_origins or () if "*" not in origin]
    given = [machine, short, f"{short}.local", options.host, *origins, *(options.allowed_hosts or ())]
    return any(_host_name(each) in (name, "*") for each in given)


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _host_name(host: str) -> str:
    """The name in a Host header or an origin, in lower case and without a port."""
    authority = host.rpartition("://")[2].partition("/")[0].lower()
    if authority.startswith("["):
        return authority[1:].partition("]")[0]
    return authority.partition(":")[0].removesuffix(".")
