"""The fields of other servers that would change an answer, and that are refused by name.

Each has the values that change nothing. A field that only tunes one, as `mirostat_tau`, needs no row.
"""

from elinvar.server.preparation.bodies import Harmless

_VLLM: Harmless = {
    "early_stopping": (False,),
    "guided_whitespace_pattern": (),
    "kv_transfer_params": ({},),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "prompt_embeds": (),
    "repetition_detection": ({},),
    "return_weight_versions": (False,),
    "structural_tag": (),
    "vllm_xargs": ({},),
    "watermarking": (False,),
}
_LLAMA_CPP: Harmless = {
    "adaptive_target": (-1,),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "grammar_lazy": (False,),
    "grammar_triggers": ([],),
    "lora": ([],),
    "min_keep": (0, 1),
    "mirostat": (0,),
    "n_indent": (0,),
    "post_sampling_probs": (False,),
    "preserved_tokens": ([],),
    "reasoning_budget_end_tag": ("",),
    "reasoning_budget_end_tags": ([],),
    "reasoning_budget_message": ("",),
    "reasoning_budget_start_tag": ("",),
    "reasoning_control": (False,),
    "reasoning_format": ("auto", "deepseek"),
    "response_fields": ([],),
    "samplers": (),
    "t_max_predict_ms": (0, -1),
    "tfs_z": (1,),
    "top_n_sigma": (0, -1),
    "xtc_probability": (0,),
}

IN_COMPLETIONS: Harmless = _VLLM | _LLAMA_CPP | {"functions": ([],), "tools": ([],)}
IN_CHAT_PROMPTS: Harmless = {"chat_template": (), "functions": ([],), "verbosity": ("medium",)}
IN_CHATS: Harmless = {
    **_VLLM,
    **_LLAMA_CPP,
    **IN_CHAT_PROMPTS,
    "audio": (),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "moderation": (),
    "suffix": ("",),
    "web_search_options": (),
}
