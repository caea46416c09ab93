"""The grammar of a chat reply: perhaps thinking, then tool calls or the answer."""

from elinvar.frontend.call_grammar import call_grammar
from elinvar.frontend.guard import Guard
from elinvar.sampling.grammar import Grammar, Part, check_whole, joined
from elinvar.text.chat.formats.channels import NEXT_MESSAGE, ChannelFormat
from elinvar.text.chat.lark import TERMINALS, LarkWriter, literal, one_of
from elinvar.text.chat.reply import ReplySpec
from elinvar.text.chat.tools import ToolUse
from elinvar.text.tokenizer import Tokenizer


def reply_grammar(
    tokenizer: Tokenizer, guard: Guard, spec: ReplySpec, use: ToolUse, answer: Part | None
) -> Grammar | None:
    """None if nothing is enforced. `answer` is the format that a reply without calls must have."""
    if not answer and not use.is_enforced:
        return None
    found = {marker: tokenizer.control_id(marker) for marker in spec.markers}
    control_ids = {marker: token for marker, token in found.items() if token is not None}
    lark = LarkWriter(control_ids)
    has_prose = not answer and not use.required
    text = None if use.required else "@answer" if answer else "PROSE"
    calls = None
    if spec.calls:
        choices = []
        for index, tool in enumerate(use.callable):
            field = f"tools ({tool.name})"
            call = guard.run(
                field, call_grammar, field, spec.calls, control_ids, str(index), tool, use.required
            )
            choices.append(call.expression)
            lark.rules += call.rules
        calls = spec.calls.calls_grammar(lark, choices, use.parallel, has_prose and not spec.channels)
    if spec.channels:
        start = _messages(lark, spec, spec.channels, text, calls, has_prose)
    else:
        thinking = spec.thinking.grammar(lark, spec.thinking_has_begun) if spec.thinking else ""
        lead = lark.spell(*spec.calls.reply_lead) if spec.calls else ""
        start = f"{lead} {thinking} {one_of([body for body in (text, calls) if body])}"
    rules = [f"start: {start}", *lark.rules, _prose_rule(spec), *TERMINALS]

    parts = {"answer": answer} if answer else {}
    grammar = joined({"lark_grammar": "\n".join(rules)}, has_prose, **parts)
    if calls:
        guard.run("tools", check_whole, "tools", grammar)
    return grammar


def _messages(
    lark: LarkWriter,
    spec: ReplySpec,
    channels: ChannelFormat,
    text: str | None,
    calls: str | None,
    has_prose: bool,
) -> str:
    """A reply in channels. Prose may come before calls, in a message of its own."""
    end = channels.thinking.end
    to_calls = f"{lark.text_until(end) if has_prose else lark.spell(end)} {lark.spell(*NEXT_MESSAGE)} {calls}"
    if not spec.thinking:  # The prompt has begun the answer.
        return one_of([body for body in (text, calls and to_calls) if body])
    bodies = [f"{lark.spell(*channels.answer_header)} {text}"] if text else []
    if calls:
        bodies.append(calls)
    if calls and has_prose:
        bodies.append(f"{lark.spell(*channels.preamble_header)} {to_calls}")
    return f"{channels.thinking_grammar(lark, spec.thinking_has_begun)} {one_of(bodies)}"


def _prose_rule(spec: ReplySpec) -> str:
    """Free text, without what the parser would take for something else."""
    if spec.channels:
        return f"PROSE: TEXT & ~(TEXT {literal(spec.channels.thinking.end)} TEXT)"
    openings: list[str] = []
    if spec.thinking and not spec.thinking_has_begun:
        openings.append(spec.thinking.start)
    if spec.calls:
        openings += spec.calls.openings(spec.tools)
    if not openings:
        return "PROSE: TEXT"
    return f"PROSE: TEXT & ~(/\\s*/ ({' | '.join(map(literal, openings))}) TEXT)"
