"""The calls of Qwen3.5, Qwen3-Coder, LFM3 and Nemotron 3:

<tool_call>
<function=weather>
<parameter=city>
Bern
</parameter>
</function>
</tool_call>
"""

from elinvar.text.chat.formats.tagged import TaggedCallFormat
from elinvar.text.chat.lark import Gap


class QwenXml(TaggedCallFormat):
    marker = "<tool_call>"
    first = ("\n",)
    between = ("\n", "</tool_call>", Gap("\n"), "<tool_call>", "\n")
    last = ("\n", "</tool_call>", Gap(""))
    before_name = ("<function=",)
    after_name = (">", "\n")
    before_key = ("<parameter=",)
    after_key = (">",)
    after_value = ("</parameter>", "\n")
    after_call = ("</function>",)
    padding = "\n"

    def matches(self, template: str) -> bool:
        return self.marker in template and "<function=" in template and "<parameter=" in template
