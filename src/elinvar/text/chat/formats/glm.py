"""The calls of GLM, whose older models put each tag's pair on a line:

<tool_call>weather<arg_key>city</arg_key><arg_value>Bern</arg_value></tool_call>
"""

from elinvar.text.chat.formats.tagged import TaggedCallFormat
from elinvar.text.chat.lark import Gap


class Glm(TaggedCallFormat):
    marker = "<tool_call>"
    between = ("</tool_call>", Gap(""), "<tool_call>")
    last = ("</tool_call>", Gap(""))
    after_name = (Gap(""),)
    before_key = ("<arg_key>",)
    after_key = ("</arg_key>", Gap(""), "<arg_value>")
    after_value = ("</arg_value>", Gap(""))
    reply_lead = (Gap(""),)
    turn_ends = ("<|observation|>",)

    def matches(self, template: str) -> bool:
        return self.marker in template and "<arg_key>" in template
