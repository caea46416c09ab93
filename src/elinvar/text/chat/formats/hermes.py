"""The calls of Hermes, Qwen2.5, Qwen3 and SmolLM3, each on a line between tags:

<tool_call>
{"name": "weather", "arguments": {"city": "Bern"}}
</tool_call>
"""

from elinvar.text.chat.formats.json_calls import JsonCallFormat


class Hermes(JsonCallFormat):
    marker = "<tool_call>"
    first = ("\n",)
    between = ("\n", "</tool_call>", "\n", "<tool_call>", "\n")
    last = ("\n", "</tool_call>")

    def matches(self, template: str) -> bool:
        return self.marker in template
