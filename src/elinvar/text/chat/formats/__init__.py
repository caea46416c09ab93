"""The ways in which models write tool calls and thinking, and which of them a template uses.

Each format is one file, which detects, parses and constrains it, and one entry here.
"""

import re

from elinvar.text.chat.formats.base import CallFormat, ThinkingFormat
from elinvar.text.chat.formats.hermes import Hermes
from elinvar.text.chat.formats.hermes_text import HermesText
from elinvar.text.chat.formats.llama3 import Llama3
from elinvar.text.chat.formats.mistral import Mistral
from elinvar.text.chat.formats.mistral_args import MistralArgs
from elinvar.text.chat.formats.prompted import Prompted
from elinvar.text.chat.formats.think_tags import ThinkTags

# The first that matches is taken, so a format comes before any whose markers it shares.
CALL_FORMATS: tuple[CallFormat, ...] = (HermesText(), Hermes(), MistralArgs(), Mistral(), Llama3())
THINKING_FORMATS: tuple[ThinkingFormat, ...] = (ThinkTags(),)


def detect_call_format(template: str) -> CallFormat:
    """The template's own format, or `Prompted` if it takes no tools or its format is unknown."""
    takes_tools = re.search(r"\btools\b", template)
    # Calls in XML have no parser here, and share their markers with formats that do.
    writes_xml = "<function=" in template
    if not takes_tools or writes_xml:
        return Prompted()
    return next((known for known in CALL_FORMATS if known.matches(template)), Prompted())


def detect_thinking_format(template: str) -> ThinkingFormat | None:
    return next((known for known in THINKING_FORMATS if known.matches(template)), None)
