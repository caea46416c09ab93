"""Real chat templates, from TRL and from llama.cpp's source, and tiny models that carry them."""

import importlib.metadata
from functools import cache
from pathlib import Path
from typing import NamedTuple

import tokenizers

from benchmarks.peers.llama_cpp_source import source_folder
from tests.support import tiny

_CHATML = "<|im_end|> <|im_start|> <think> </think> <tool_call> </tool_call> <tool_response> </tool_response>"
_LFM2 = "<|im_end|> <|im_start|> <think> </think> <|tool_call_start|> <|tool_call_end|>"
_GLM = (
    "<|endoftext|> <|system|> <|user|> <|assistant|> <|observation|> <think> </think> <tool_call>"
    " </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>"
)
_GEMMA = '<eos> <|turn> <turn|> <|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <|"|>'
_HARMONY = "<|return|> <|channel|> <|message|> <|constrain|> <|call|>"
_MUSE = "<|end_of_text|> <|message|> <|eom|> <|eot|>"
_MISTRAL = "</s> [INST] [/INST] [TOOL_CALLS] [ARGS] [THINK] [/THINK]"
_PHI = "<|endoftext|> <|user|> <|assistant|> <|tool|> <|tool_call|> <|/tool_call|> <|tool_response|>"
_LLAMA = "<|eot_id|> <|start_header_id|> <|end_header_id|> <|python_tag|>"


class Family(NamedTuple):
    call_format: str
    tokens: str
    """Its control tokens. The configuration names only the first as an end token."""


FAMILIES = {
    "qwen3_5_think": Family("QwenXml", _CHATML),
    "qwen3_8": Family("QwenXml", _CHATML),
    "qwen3_coder": Family("QwenXml", _CHATML),
    "nemotron_3_super": Family("QwenXml", _CHATML),
    "LFM3": Family("QwenXml", _CHATML),
    "gemma4_v10": Family("Gemma4", _GEMMA),
    "gemma4_v3": Family("Gemma4", _GEMMA),
    "gptoss": Family("Harmony", _HARMONY),
    "lfm2": Family("Pythonic", _LFM2),
    "lfm2_2_5_v4": Family("Pythonic", _LFM2),
    "glm4_7": Family("Glm", _GLM),
    "glm4moe": Family("Glm", _GLM),
    "muse_glimmer": Family("Muse", _MUSE),
    "ibm-granite-granite-4.0": Family("Hermes", "<|end_of_text|> <|start_of_role|> <tool_call> </tool_call>"),
    "phi4_mini": Family("Phi4Mini", _PHI),
    "mistralai-Ministral-3-14B-Reasoning-2512": Family("MistralArgs", _MISTRAL),
    "llama3_2": Family("Llama3", _LLAMA),
    "qwen3": Family("Hermes", _CHATML),
}


def trl_templates():
    """By name. Importing TRL would need its dependencies."""
    folder = Path(importlib.metadata.distribution("trl").locate_file("trl/chat_templates"))
    return {path.stem: path for path in sorted(folder.glob("*.jinja")) if "training" not in path.stem}


@cache
def template_source(name):
    return (trl_templates().get(name) or source_folder() / "models/templates" / f"{name}.jinja").read_text()


def write_family_model(folder, name):
    """A tiny model with a family's template and control tokens, all of them special."""
    added = FAMILIES[name].tokens.split()
    tiny.write_model(
        folder, vocab_size=tiny.TOKENS + len(added), eos_token_id=tiny.TOKENS, max_position_embeddings=8192
    )
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(added)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"chat_template": template_source(name), "eos_token": added[0], "bos_token": "<|pad|>"}
    tiny.edit_json(folder / "tokenizer_config.json", **settings)
    return folder


def token_id(name, text):
    return tiny.TOKENS + FAMILIES[name].tokens.split().index(text)
