"""Preparing a chat takes work in proportion to its size, in every format."""

from functools import partial

import pytest

from elinvar.checkpoint.locate import locate
from elinvar.checkpoint.templates import read_template
from elinvar.frontend.guard import Guard
from elinvar.frontend.reply_grammar import reply_grammar
from elinvar.text.chat.reply import ReplySpec
from elinvar.text.chat.template import ChatTemplate
from elinvar.text.chat.tools import read_tools
from elinvar.text.tokenizer import Tokenizer
from tests.support.tool_models import FORMATS, write_tool_model
from tests.support.work import assert_linear

pytestmark = pytest.mark.slow

TEXT = "some words " * 30
CALL = {"id": "1", "function": {"name": "f", "arguments": '{"a": 1}'}}
CHATS = {
    "one role": lambda count: [{"role": "user", "content": TEXT}] * count,
    "system messages": lambda count: [{"role": "system", "content": TEXT}] * count,
    "results": lambda count: [{"role": "tool", "content": TEXT, "tool_call_id": "1"}] * count,
    "parts": lambda count: [{"role": "user", "content": [{"type": "text", "text": TEXT}] * count}],
    "calls": lambda count: [{"role": "assistant", "content": TEXT, "tool_calls": [CALL] * count}],
}
# It refuses the first two forms of the messages, so the third is rendered.
ALTERNATING = (
    "{% if messages | length > 1 %}{{ raise_exception('turns') }}{% endif %}{{ messages[0].content }}"
)


@pytest.fixture(scope="module", params=FORMATS)
def folder(request, tmp_path_factory):
    return locate(str(write_tool_model(tmp_path_factory.mktemp("model"), request.param)))


@pytest.mark.parametrize("chat", CHATS)
def test_many_messages(folder, chat):
    template = ChatTemplate(read_template(folder), {})
    assert_linear(lambda count: partial(template.render, CHATS[chat](count)), 50)


def test_many_messages_for_a_template_that_insists_on_turns():
    template = ChatTemplate(ALTERNATING, {})
    assert template.render(CHATS["one role"](3)) == "\n\n".join([TEXT] * 3)
    assert_linear(lambda count: partial(template.render, CHATS["one role"](count)), 100)


def test_many_tools(folder, monkeypatch):
    monkeypatch.setattr(Guard, "run", lambda guard, field, function, *arguments: function(*arguments))
    template = ChatTemplate(read_template(folder), {})
    tokenizer = Tokenizer(folder)

    def prepare(tools):
        use = read_tools(tools, "required", None)
        template.render(CHATS["one role"](1), tools=use.shown)
        reply_grammar(tokenizer, Guard(), ReplySpec(calls=template.call_format), use, None)

    assert_linear(lambda count: partial(prepare, [{"name": f"f{number}"} for number in range(count)]), 50)
