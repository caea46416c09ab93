"""On its real weights, SmolLM3-3B thinks, chooses a tool by itself, and uses the result.

It needs 6 GB of weights and some minutes, so it is no part of the suite:

    python -m tests.server.smollm3_agent [flags of elinvar serve]
"""

import json
import sys

from tests.support.server import serving

MODEL = "HuggingFaceTB/SmolLM3-3B"


def tool(name, description, parameter):
    parameters = {"type": "object", "properties": {parameter: {"type": "string"}}, "required": [parameter]}
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


TOOLS = [
    tool("get_share_price", "The latest price of a share", "ticker"),
    tool("get_weather", "The present weather in a city", "city"),
]


def main():
    messages = [{"role": "user", "content": "How warm is it in Bern right now?"}]
    with serving(
        MODEL,
        "--quantization",
        "int8",
        "--max-model-len",
        4096,
        "--template-date",
        "2025-07-08",
        *sys.argv[1:],
    ) as server:

        def answer():
            stream = server.client.with_options(timeout=3600).chat.completions.stream(
                model=MODEL,
                messages=messages,
                tools=TOOLS,
                temperature=0,
                max_tokens=600,
                extra_body={"thinking_token_budget": 300},
            )
            with stream as events:
                message = events.get_final_completion().choices[0].message
            print(json.dumps(message.model_dump(exclude_none=True), indent=2), flush=True)
            return message

        first = answer()
        (call,) = first.tool_calls
        assert first.reasoning_content
        assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Bern"})
        messages.append(first.model_dump(exclude_none=True))
        messages.append(
            {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17.5, "sky": "fog"}'}
        )
        second = answer()
        assert not second.tool_calls and "17.5" in second.content and "<think>" not in second.content


if __name__ == "__main__":
    main()
