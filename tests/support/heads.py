"""Checkpoints with a multi-token-prediction head, which is Transformers' own `MtpLayer`."""

import copy

import torch
from safetensors.torch import load_file, save_file
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_layers import MtpLayer

from tests.support import families, tiny

QWEN_NAMES = {
    "eh_proj": "mtp.fc",
    "enorm": "mtp.pre_fc_norm_embedding",
    "hnorm": "mtp.pre_fc_norm_hidden",
    "post_norm": "mtp.norm",
}


def write_with_head(folder, family):
    """Returns the folder, and the network with the head as `head`."""
    made = families.network(family)
    families.save(made, folder)
    count = len(made.model.layers)
    is_qwen = family.startswith("qwen")
    pattern = made.config.layer_types.index("full_attention") if is_qwen else count - 1
    head = MtpLayer(made.config, type(made.model.layers[pattern]), type(made.model.norm), pattern)
    head.mtp_block = copy.deepcopy(made.model.layers[pattern])
    head.mtp_block.mlp = copy.deepcopy(made.model.layers[-1].mlp)
    for weights in head.parameters():
        weights.data += torch.randn_like(weights) * 0.1

    prefix = f"model.layers.{count}."
    layer = revert_weight_conversion(made, head.mtp_block.state_dict(prefix=prefix))
    tensors = {
        name.replace(prefix, "mtp.layers.0.") if is_qwen else name: each for name, each in layer.items()
    }
    for ours, qwens in QWEN_NAMES.items():
        stored = qwens if is_qwen else prefix + ours.replace("post_norm", "shared_head.norm")
        tensors[f"{stored}.weight"] = getattr(head, ours).weight.data
    tensors = {name: each.clone().contiguous() for name, each in tensors.items()}
    save_file(load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors")
    tiny.edit_json(
        folder / "config.json", **{"mtp_num_hidden_layers" if is_qwen else "num_nextn_predict_layers": 1}
    )
    made.head = head
    return folder, made.eval()
