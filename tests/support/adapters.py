"""LoRA adapters: random ones that PEFT makes and saves, and seeded ones for the tiny model."""

import json
import warnings

import numpy as np
from safetensors.numpy import save_file

from tests.support import tiny

CONFIG = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 5, "lora_alpha": 8}


def tiny_tensors(seed=0, rank=5, config=tiny.CONFIG):
    """For every linear layer but the head. They are the same on every machine."""
    generator = np.random.Generator(np.random.PCG64(seed))
    tensors = {}
    for name, weight in tiny.random_weights(config).items():
        if name.endswith("_proj.weight"):
            for side, shape in (("A", (rank, weight.shape[1])), ("B", (len(weight), rank))):
                key = f"base_model.model.{name.removesuffix('.weight')}.lora_{side}.weight"
                tensors[key] = generator.integers(-1024, 1024, shape).astype(np.float32) / np.float32(5000)
    return tensors


def write_tiny(folder, seed=0, tensors=None, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    config = CONFIG | changes
    (folder / "adapter_config.json").write_text(json.dumps(config))
    tensors = tiny_tensors(seed, changes.get("r", 5)) if tensors is None else tensors
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def write_other_weights(folder, factor=1.5, **changes):
    """The tiny model after some training."""

    def edit(weights):
        weights["model.layers.0.mlp.down_proj.weight"] *= factor

    return tiny.write_model(folder, edit=edit, **changes)


def with_peft(network, seed=0, size=0.1, **settings):
    """A random adapter, by default on every linear layer, expert and router."""
    import peft
    import torch
    from transformers.pytorch_utils import Conv1D

    modules = dict(network.named_modules())
    linear = [name for name, module in modules.items() if type(module) in (torch.nn.Linear, Conv1D)]
    if network.config.model_type == "nemotron_h":  # PEFT refuses this one.
        linear = [name for name in linear if not name.endswith("out_proj")]
    bare = [
        name
        for name, weight in network.named_parameters()
        if (weight.ndim == 3 and ".experts." in name)
        or (weight.ndim == 2 and name.endswith(("gate.weight", "router.weight")) and name[:-7] not in linear)
    ]
    defaults = {"r": 3, "lora_alpha": 5, "target_modules": linear, "target_parameters": bare or None}
    with warnings.catch_warnings(action="ignore"):
        adapted = peft.get_peft_model(network, peft.LoraConfig(**defaults | settings)).eval()
    torch.manual_seed(seed)
    for name, weight in adapted.named_parameters():
        if "lora_" in name:
            weight.data.normal_(std=size)
    return adapted


def save(adapted, folder, **options):
    with warnings.catch_warnings(action="ignore"):
        adapted.save_pretrained(folder, **options)
    return folder


def scores_of_peft(adapted, tokens):
    """The log-probability of each token after the first."""
    import torch

    with torch.no_grad():
        logits = adapted(input_ids=torch.tensor([tokens]), use_cache=False).logits[0, :-1]
    return logits.float().log_softmax(-1)[range(len(tokens) - 1), tokens[1:]].numpy()


def scores(llm, tokens, adapter=None):
    from elinvar import SamplingParams

    params = SamplingParams(max_tokens=0, prompt_logprobs=0)
    (output,) = llm.generate(tokens, params, adapter=adapter, progress=False)
    return np.array([each.logprob for each in output.prompt_logprobs])
