import pytest
import transformers

from elinvar import RequestError
from elinvar.checkpoint.locate import locate
from elinvar.checkpoint.templates import read_template
from elinvar.text.chat.template import ChatTemplate
from elinvar.text.tokenizer import Tokenizer

TALK = [
    {"role": "system", "content": "Be <b>brief</b> & {{ kind }}."},
    {"role": "user", "content": "héllo"},
    {"role": "assistant", "content": "Hi.", "notes": [{"z": "é<", "a": 1}]},
    {"role": "user", "content": " again "},
]
EVERY_FEATURE = """{{ bos_token }}
{% for message in messages %}
    {% generation %}{{ message.content | trim }}{% endgeneration %}
    {% if loop.index > 3 %}{% break %}{% endif %}
    {{ message | tojson }} {{ message | tojson(indent=2) }}
{% endfor %}
{{ strftime_now('%Y') }} {{ tools is none }} {{ missing is defined }} {{ mood }}{{ eos_token }}
"""
STRICT = """{% for message in messages %}
{% if message.role != ['user', 'assistant'][loop.index0 % 2] %}
{{ raise_exception('roles must alternate') }}
{% endif %}
[{{ message.content + '' }}]{% endfor %}"""
ONE_SYSTEM = """{% for message in messages %}
{% if message.role == 'system' and not loop.first %}{{ raise_exception('system goes first') }}{% endif %}
[{{ message.role }} {{ message.content + '' }}]{% endfor %}"""
UNTIDY = [
    {"role": "developer", "content": [{"type": "text", "text": "a"}]},
    {"role": "system", "content": "b"},
    {"role": "user", "content": "c"},
    {"role": "assistant", "content": None},
]


@pytest.mark.parametrize("source", [None, EVERY_FEATURE])
@pytest.mark.parametrize("messages", [TALK, TALK[1:2]])
@pytest.mark.parametrize("opening", [True, False])
def test_templates_render_as_in_transformers(small_model, source, messages, opening):
    folder = locate(small_model)
    expected = transformers.AutoTokenizer.from_pretrained(folder.path).apply_chat_template(
        messages, chat_template=source, add_generation_prompt=opening, tokenize=False, mood="calm"
    )
    template = ChatTemplate(source or read_template(folder), Tokenizer(folder).special_tokens)
    assert template.render(messages, opening, {"mood": "calm"}) == expected


def test_messages_that_a_template_would_refuse_are_normalized():
    assert ChatTemplate(ONE_SYSTEM, {}).render(UNTIDY) == "[system a\n\nb][user c][assistant ]"
    assert ChatTemplate(STRICT, {}).render(UNTIDY) == "[a\n\nb\n\nc][]"


def test_earlier_calls_reach_a_template_that_ignores_them():
    source = "{{ tools }} <tool_call>{% for message in messages %}[{{ message.content }}]{% endfor %}"
    call = {"id": "1", "function": {"name": "weather", "arguments": '{"city": "Bern"}'}}
    messages = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Rain"}]
    written = '<tool_call>\n{"name": "weather", "arguments": {"city": "Bern"}}\n</tool_call>'
    assert ChatTemplate(source, {}).render(messages).endswith(f"[{written}][Rain]")


def test_a_templates_refusal_is_passed_on():
    with pytest.raises(RequestError, match="roles must alternate"):
        ChatTemplate(STRICT, {}).render([{"role": "assistant", "content": "first"}])


def test_a_template_cannot_leave_its_sandbox():
    with pytest.raises(RequestError, match="unsafe"):
        ChatTemplate("{{ raise_exception.__globals__['json'] }}", {}).render(TALK)
