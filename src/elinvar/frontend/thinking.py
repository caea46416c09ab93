"""A chat's thinking budget, from its settings and its template's format."""

from elinvar.frontend.chat_request import Chat
from elinvar.sampling.params import SamplingParams
from elinvar.sampling.thinking import ThinkingBudget
from elinvar.text.chat.reply import ReplySpec
from elinvar.text.chat.template import ChatTemplate
from elinvar.text.tokenizer import Tokenizer


def thinking_budget(
    tokenizer: Tokenizer, template: ChatTemplate, chat: Chat, params: SamplingParams, spec: ReplySpec
) -> ThinkingBudget | None:
    """None if the reply cannot think, or may think without limit."""
    tokens = _tokens(template, chat, params)
    if tokens is None or not spec.thinking:
        return None

    def encode(*pieces: str) -> tuple[int, ...]:
        return tuple(tokenizer.encode("".join(pieces), add_special_tokens=False))

    end_id = tokenizer.control_id(spec.thinking.end)
    closing = encode(spec.thinking.end) if end_id is None else (end_id,)
    final_closing: tuple[int, ...] = ()
    if spec.channels:
        # With tools the model chooses what comes next, and may choose to think again.
        final_closing = encode(*spec.channels.between, *spec.channels.answer_header)
        closing = encode(*spec.channels.between) if spec.calls else final_closing
    return ThinkingBudget(
        tokens=tokens,
        start=spec.thinking.start,
        end=spec.thinking.end,
        has_begun=spec.thinking_has_begun,
        closing=closing,
        final_closing=final_closing,
    )


def _tokens(template: ChatTemplate, chat: Chat, params: SamplingParams) -> int | None:
    if params.thinking_token_budget is not None or chat.reasoning_effort is None:
        return params.thinking_token_budget
    if chat.reasoning_effort == "none" and (chat.template_kwargs or {}).get("enable_thinking"):
        return None  # The template's own variables overrule the effort.
    return template.efforts.budget(chat.reasoning_effort)
