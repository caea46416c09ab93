"""Qwen3: Llama with a norm on each head of the queries and the keys."""

from dataclasses import replace

from elinvar.model.decoder import Decoder
from elinvar.model.families import qwen2
from elinvar.model.families.family import Family
from elinvar.model.fingerprint import describe_v1
from elinvar.model.gguf import Gguf
from elinvar.model.layers import Sublayer
from elinvar.model.settings import Settings

_PAIR_TEMPLATE = (
    "{% set given = namespace(system='Given a web search query, retrieve relevant passages that answer the "
    "query') %}"
    "{% for message in messages if message.role == 'system' %}{% set given.system = message.content %}"
    "{% endfor %}"
    "<|im_start|>system\n"
    "Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
    'Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n"
    "<Instruct>: {{ given.system }}\n"
    "<Query>: {{ (messages | selectattr('role', 'eq', 'query') | first).content }}\n"
    "<Document>: {{ (messages | selectattr('role', 'eq', 'document') | first).content }}<|im_end|>\n"
    "<|im_start|>assistant\n"
    "<think>\n\n</think>{{ '\\n\\n' }}"
)
"""The prompt that Qwen3-Reranker was trained on. Jinja would drop a plain newline at the end."""


def build(settings: Settings) -> Decoder:
    config, windows = qwen2.read_config(settings.over(head_dim=128))
    attention = replace(config.attention(), qk_norms=config.qk_norms())
    layers = [
        (
            Sublayer(config.norm("input_layernorm"), replace(attention, window=window)),
            Sublayer(config.norm("post_attention_layernorm"), config.mlp()),
        )
        for window in windows
    ]
    return config.decoder(layers)


FAMILIES = {"qwen3": Family(build, describe_v1, Gguf(architecture="qwen3"), pair_template=_PAIR_TEMPLATE)}
