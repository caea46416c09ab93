"""The values of `format` that are enforced. Any other is an annotation."""

from functools import cache

from elinvar.text.chat.grammars.patterns import whole_language
from elinvar.text.chat.grammars.regular import Regular

_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_FOURTH = "0[48]|[2468][048]|[13579][26]"
_YEAR = "[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9]"
_DATE = f"(({_YEAR})-({_DAY})|([0-9]{{2}}({_FOURTH})|({_FOURTH})00)-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?([Zz]|[+-]{_CLOCK})"

_HOURS = "T(#H(#M(#S)?)?|#M(#S)?|#S)"
_DURATION = f"P((#Y(#M(#D)?)?|#M(#D)?|#D)({_HOURS})?|{_HOURS}|#W)".replace("#", "[0-9]+")

_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_BYTE}(\.{_BYTE}){{3}}"
_WORD = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
_DOMAIN_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]*[A-Za-z0-9])?"


def _ipv6() -> str:
    """Eight groups, or at most seven around `::`."""
    group = "[0-9A-Fa-f]{1,4}"

    def groups(fewest: int, most: int) -> str:
        return (
            f"({group}(:{group}){{{max(fewest - 1, 0)},{most - 1}}}){'' if fewest else '?'}" if most else ""
        )

    shortened = (f"{groups(before, before)}::{groups(0, 7 - before)}" for before in range(8))
    return f"({'|'.join([groups(8, 8), *shortened])})"


def _uri() -> str:
    """By the rules of RFC 3986."""
    plain = "A-Za-z0-9._~!$&'()*+,;="

    def character(more: str) -> str:
        return f"([{plain}{more}-]|%[0-9A-Fa-f]{{2}})"

    host = rf"(\[({_ipv6()}|v[0-9A-Fa-f]+\.[{plain}:-]+)\]|{character('')}*)"
    segments = f"(/{character(':@')}*)*"
    with_authority = f"//({character(':')}*@)?{host}(:[0-9]*)?{segments}"
    path = f"/?({character(':@')}+{segments})?"
    suffix = f"{character(':@/?')}*"
    return rf"[A-Za-z][A-Za-z0-9+.-]*:({with_authority}|{path})(\?{suffix})?(#{suffix})?"


FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": _DURATION,
    "email": rf"{_WORD}(\.{_WORD})*@({_DOMAIN_LABEL}(\.{_DOMAIN_LABEL})*|\[{_IPV4}\])",
    "hostname": rf"(?=.{{1,253}}$){_LABEL}(\.{_LABEL})*",
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "uri": _uri(),
    "uuid": "[0-9A-Fa-f]{8}(-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}",
}

_COMMON_DATE = "([1-9][0-9-]*|0[48]00-02-29)"
_COMMON_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_CLOCK})"
_COMMON_FORMS = {
    "date": _COMMON_DATE,
    "time": _COMMON_TIME,
    "date-time": f"{_COMMON_DATE}T{_COMMON_TIME}",
    "email": rf"[A-Za-z0-9_%+.-]+@{_LABEL}(\.{_LABEL})+",
}
"""The formats of calls that are not JSON keep to these."""


@cache
def format_language(name: str) -> Regular:
    return whole_language(FORMATS[name])


def common_form(name: str) -> Regular:
    return whole_language(_COMMON_FORMS[name]) if name in _COMMON_FORMS else format_language(name)
