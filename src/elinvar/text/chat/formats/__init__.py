"""The ways in which models write tool calls and thinking, and which of them a template uses.

Each format is one file, which detects, parses and constrains it, and one entry here.
"""

import re

from elinvar.text.chat.formats.base import CallFormat, ThinkingFormat
from elinvar.text.chat.formats.channels import ChannelFormat
from elinvar.text.chat.formats.gemma4 import Gemma4, Gemma4Thinking
from elinvar.text.chat.formats.glm import Glm
from elinvar.text.chat.formats.harmony import Harmony
from elinvar.text.chat.formats.hermes import Hermes
from elinvar.text.chat.formats.hermes_text import HermesText
from elinvar.text.chat.formats.llama3 import Llama3
from elinvar.text.chat.formats.mistral import Mistral
from elinvar.text.chat.formats.mistral_args import MistralArgs
from elinvar.text.chat.formats.mistral_think import MistralThink
from elinvar.text.chat.formats.muse import Muse
from elinvar.text.chat.formats.phi4_mini import Phi4Mini
from elinvar.text.chat.formats.prompted import Prompted
from elinvar.text.chat.formats.pythonic import Pythonic
from elinvar.text.chat.formats.qwen_xml import QwenXml
from elinvar.text.chat.formats.think_tags import ThinkTags

# The first that matches is taken, so a format comes before any whose markers it shares.
CALL_FORMATS: tuple[CallFormat, ...] = (
    QwenXml(),
    Glm(),
    HermesText(),
    Hermes(),
    MistralArgs(),
    Mistral(),
    Llama3(),
    Gemma4(),
    Pythonic(),
    Phi4Mini(),
)
THINKING_FORMATS: tuple[ThinkingFormat, ...] = (ThinkTags(), Gemma4Thinking(), MistralThink())
CHANNEL_FORMATS: tuple[ChannelFormat, ...] = (Muse(), Harmony())
"""Each is a format of both calls and thinking."""


def detect_channel_format(template: str) -> ChannelFormat | None:
    return next((known for known in CHANNEL_FORMATS if known.matches(template)), None)


def detect_call_format(template: str) -> CallFormat:
    """The template's own format, or `Prompted` if it takes no tools or its format is unknown."""
    if channels := detect_channel_format(template):
        return channels
    takes_tools = re.search(r"\btools\b", template)
    # Other calls in XML have no parser here, and share their markers with formats that do.
    writes_other_xml = "<function=" in template and not QwenXml().matches(template)
    if not takes_tools or writes_other_xml:
        return Prompted()
    return next((known for known in CALL_FORMATS if known.matches(template)), Prompted())


def detect_thinking_format(template: str) -> ThinkingFormat | None:
    if channels := detect_channel_format(template):
        return channels.thinking
    return next((known for known in THINKING_FORMATS if known.matches(template)), None)
