"""A tiny model that follows a script, so that a real server writes known calls in little time.

Its template renders the whole chat, and ends with a cue: that of the last message with one of the
script's triggers. Its weights make each token depend only on the one before, and lead from a cue
through its reply. So a reply proves that its trigger reached the prompt.
"""

import json
from itertools import pairwise

import numpy as np
from tokenizers import AddedToken, Tokenizer, pre_tokenizers

from tests.support import tiny

DEFAULT_REPLY = "Hello there."

_HIDDEN = 192
_CHAT = (
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for message in messages %}<|start|>{{ message.role }}\n"
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
    "{{ message.content }}"
    "{% for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|end|>{% endfor %}<|start|>assistant\n"
)


def call(tool, /, **arguments):
    """A reply that calls a tool. Its text comes in two tokens, so that a stream has to join them."""
    compact = json.dumps(arguments, ensure_ascii=False, separators=(",", ":"))
    text = f'<tool_call>\n{{"name": "{tool}", "arguments": {compact}}}\n</tool_call>'
    return [text[:-20], text[-20:]]


def write_scripted_model(folder, script, context=1 << 17):
    """`script` maps each trigger to a reply: a text, or a list of its tokens' texts."""
    replies = [[reply] if isinstance(reply, str) else reply for reply in (DEFAULT_REPLY, *script.values())]
    cues = [f"<|cue{index}|>" for index in range(len(replies))]
    pieces = list(dict.fromkeys(text for reply in replies for text in reply))
    ids = {text: token for token, text in enumerate([*pieces, *cues], tiny.TOKENS)}
    successors = {}
    for cue, reply in zip(cues, replies, strict=True):
        chain = [*(ids[text] for text in (cue, *reply)), tiny.END]
        for token, successor in pairwise(chain):
            assert successors.setdefault(token, successor) == successor, f"{reply} shares a token"

    def edit(weights):
        for name, weight in weights.items():
            weight[:] = "norm" in name
        embedding, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
        embedding[:, 0] = 1
        head[tiny.END, 0] = 4
        for dimension, (token, successor) in enumerate(successors.items(), 1):
            embedding[token] = np.eye(_HIDDEN)[dimension]
            head[successor, dimension] = 4

    sizes = {"hidden_size": _HIDDEN, "intermediate_size": 16, "head_dim": 16, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    vocabulary = tiny.TOKENS + len(ids)
    tiny.write_model(
        folder, edit=edit, vocab_size=vocabulary, max_position_embeddings=context, **sizes, **heads
    )
    _extend_tokenizer(folder / "tokenizer.json", pieces, cues)
    tiny.edit_json(folder / "tokenizer_config.json", chat_template=_CHAT + _choose_cue(script, cues))
    return folder


def _extend_tokenizer(path, pieces, cues):
    """No merge leads to a reply's pieces, so only the model writes them."""
    content = json.loads(path.read_text())
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    for token, text in enumerate(pieces, tiny.TOKENS):
        ((spelling, _),) = byte_level.pre_tokenize_str(text)
        assert content["model"]["vocab"].setdefault(spelling, token) == token, f"{text!r} is a token already"
    tokenizer = Tokenizer.from_str(json.dumps(content))
    tokenizer.add_special_tokens([AddedToken(cue, normalized=False) for cue in cues])
    tokenizer.save(str(path))


def _choose_cue(script, cues):
    tests = "".join(
        f"{{% if {json.dumps(trigger)} in message.content %}}{{% set found.cue = {index} %}}{{% endif %}}"
        for index, trigger in enumerate(script, 1)
    )
    written = "".join(f"{{% if found.cue == {index} %}}{cue}{{% endif %}}" for index, cue in enumerate(cues))
    return (
        f"{{% set found = namespace(cue=0) %}}{{% for message in messages %}}{tests}{{% endfor %}}{written}"
    )
