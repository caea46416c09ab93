"""Ways in which a client may ask for its conversation to be shortened."""

from bisect import bisect_left
from dataclasses import replace

from elinvar.frontend.chat_request import Chat
from elinvar.server.preparation.served_model import ServedModel
from elinvar.text.chat.messages import THINKING_KEYS

# A truncated chat leaves at most this fraction of the context for its answer.
_ANSWER_SHARE = 4


def count_tokens(served: ServedModel, chat: Chat) -> int:
    return len(served.input_processor.encode_chat(chat))


def question_position(chat: Chat) -> int:
    """The position of the user's last message, or -1."""
    return max((index for index, each in enumerate(chat.messages) if each["role"] == "user"), default=-1)


def without_thinking_before(chat: Chat, position: int) -> Chat:
    messages = [
        {key: value for key, value in message.items() if index >= position or key not in THINKING_KEYS}
        for index, message in enumerate(chat.messages)
    ]
    return replace(chat, messages=messages)


def truncated(served: ServedModel, chat: Chat, max_tokens: int | None) -> Chat:
    """A chat that is too long, without as few of its oldest messages as leaves room for an answer.

    System messages and the user's last one stay, and a call goes with its result.
    """
    roles = [message["role"] for message in chat.messages]
    question = question_position(chat)
    cuts = [
        index
        for index, role in enumerate(roles)
        if role == "user" or (role == "assistant" and index > question)
    ]
    if not cuts:
        return chat

    def cut_at(cut: int) -> Chat:
        kept = [
            message
            for index, message in enumerate(chat.messages)
            if index >= cut or index == question or roles[index] in ("system", "developer")
        ]
        return replace(chat, messages=kept)

    context = served.info.max_model_len
    room = min(max_tokens or context, context // _ANSWER_SHARE)
    longest = min(served.max_input_tokens, context - room)
    first_fitting = bisect_left(cuts[:-1], True, key=lambda cut: count_tokens(served, cut_at(cut)) <= longest)
    served.left_out.add("oldest messages")
    return cut_at(cuts[first_fitting])
