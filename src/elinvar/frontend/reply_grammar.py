"""The grammar of a chat reply: perhaps thinking, then tool calls or the answer."""

from elinvar.frontend.guard import Guard
from elinvar.sampling.grammar import Grammar, Part, checked, joined, json_part
from elinvar.text.chat.lark import TERMINALS, LarkWriter, literal
from elinvar.text.chat.reply import ReplySpec
from elinvar.text.chat.tools import Schema, Tool, ToolUse
from elinvar.text.tokenizer import Tokenizer


def reply_grammar(
    tokenizer: Tokenizer, guard: Guard, spec: ReplySpec, use: ToolUse, answer: Part | None
) -> Grammar | None:
    """None if nothing is enforced. `answer` is the format that a reply without calls must have."""
    if not answer and not use.is_enforced:
        return None
    lark = LarkWriter(tokenizer)
    has_prose = not answer and not use.required
    bodies = []
    if not use.required:
        bodies.append("@answer" if answer else "PROSE")
    if spec.calls:
        schemas = {tool.name: _arguments_schema(tool, use) for tool in use.callable}
        bodies.append(spec.calls.calls_grammar(lark, schemas, use.parallel, after_prose=has_prose))
    thinking = spec.thinking.grammar(lark, spec.thinking_has_begun) if spec.thinking else ""
    rules = [f"start: {thinking} ({' | '.join(bodies)})", *lark.rules, _prose_rule(spec), *TERMINALS]

    parts = {}
    for name, (tool_name, schema) in lark.schemas.items():
        field = f"tools ({tool_name})"
        parts[name] = guard.run(field, checked, field, json_part(schema))
    if answer:
        parts["answer"] = answer
    return joined({"lark_grammar": "\n".join(rules)}, has_prose, **parts)


def _arguments_schema(tool: Tool, use: ToolUse) -> Schema:
    schema: Schema = {"type": "object"}
    if not use.required and not tool.strict:
        return schema
    # A function that lists its parameters, or has none, takes no others.
    if "properties" in tool.parameters or not tool.parameters:
        schema["additionalProperties"] = False
    return schema | tool.parameters


def _prose_rule(spec: ReplySpec) -> str:
    """Free text, which may not begin with what the parser would take for something else."""
    openings: list[str] = []
    if spec.thinking and not spec.thinking_has_begun:
        openings.append(spec.thinking.start)
    if spec.calls:
        openings += spec.calls.openings
    if not openings:
        return "PROSE: TEXT"
    return f"PROSE: TEXT & ~(/\\s*/ ({' | '.join(map(literal, openings))}) TEXT)"
