"""Has each format's own library quantize one small layer, and say what the values then are.

The libraries are too heavy for every test run, so their output is kept here. To write it again, install
autoawq 0.2.9, gptqmodel 7.7.0 and compressed-tensors 0.21.0, and run this module from the project's root.
"""

import hashlib
import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from tests.support import tiny

HERE = Path(__file__).parent
SIZES = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 32,
}


def network(dtype):
    config = tiny.CONFIG | SIZES
    made = transformers.LlamaForCausalLM(transformers.AutoConfig.for_model(**config))
    made.load_state_dict({name: torch.tensor(each) for name, each in tiny.random_weights(config).items()})
    # A group of positive weights has the zero point 0, which GPTQ's first version cannot store plainly.
    made.model.layers[0].self_attn.q_proj.weight.data[:3].abs_()
    return made.to(dtype).requires_grad_(False)


def linears(made):
    modules = made.named_modules()
    return {name: each for name, each in modules if name.endswith("_proj")}


def ranges(weight, groups, bits):
    """Scales and zero points, `[outputs, groups]`."""
    runs = [weight.float()[:, groups == group] for group in groups.unique()]
    low = torch.stack([run.amin(1).clamp(max=0) for run in runs], 1)
    high = torch.stack([run.amax(1) for run in runs], 1)
    scales = (1.15 * (high - low) / (2**bits - 1)).half()
    return scales, (-low / scales).round()


def awq(group):
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    tensors, values = {}, {}
    for name, linear in linears(network(torch.float16)).items():
        scales, zeros = ranges(linear.weight, torch.arange(128) // group, 4)
        packed = WQLinear_GEMM.from_linear(
            linear, 4, group, False, scales.T.contiguous(), zeros.T.contiguous()
        )
        tensors |= packed.state_dict(prefix=f"{name}.")
        values[name] = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, group).T
    return tensors, values, AwqConfig(q_group_size=group).to_transformers_dict()


def gptq(bits, group, desc_act, format):
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    settings = {"bits": bits, "group_size": group, "sym": False, "desc_act": desc_act}
    config = QuantizeConfig(**settings, format=format, offload_to_disk=False)
    tensors, values = {}, {}
    for name, linear in linears(network(torch.float16)).items():
        groups = (torch.randperm(128) if desc_act else torch.arange(128)) // (group if group > 0 else 128)
        packed = TorchLinear(
            **settings, in_features=128, out_features=linear.out_features, register_buffers=True
        )
        packed.pack_original(linear, *ranges(linear.weight, groups, bits), groups.int())
        packed.optimize = lambda *arguments, **options: None  # It would compile the module.
        packed.post_init()
        values[name] = packed.dequantize_weight().T
        if format == "gptq":
            convert_gptq_v2_to_v1_format_module(packed, config)
        tensors |= {
            f"{name}.{part}": getattr(packed, part) for part in ("qweight", "qzeros", "scales", "g_idx")
        }
    return tensors, values, {key: value for key, value in config.to_dict().items() if key != "meta"}


def compressed(dtype, weights, inputs=None):
    import tempfile

    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    made = network(dtype)
    scheme = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    ignored = ["lm_head", "re:.*up_proj"]
    apply_quantization_config(made, QuantizationConfig(config_groups={"group_0": scheme}, ignore=ignored))
    chosen = {name: each for name, each in linears(made).items() if hasattr(each, "weight_scale")}
    for linear in chosen.values():
        largest = 448 if weights["type"] == "float" else 2 ** (weights["num_bits"] - 1)
        linear.weight_scale.data.uniform_(0.25 / largest, 0.3 / largest)
        if not weights.get("symmetric", True):
            linear.weight_zero_point.data.random_(-2, 3)
        if hasattr(linear, "input_scale"):
            linear.input_scale.data.fill_(0.1)
    compressor = ModelCompressor.from_pretrained_model(made)
    compressor.compress_model(made)
    tensors = {
        name: each.clone() for name, each in made.state_dict().items() if name.startswith(tuple(chosen))
    }
    with tempfile.TemporaryDirectory() as folder:
        made.config.save_pretrained(folder)
        compressor.update_config(folder)
        config = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
    compressor.decompress_model(made)
    return tensors, {name: linear.weight for name, linear in chosen.items()}, config


def fp8(block):
    from types import SimpleNamespace

    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = transformers.FineGrainedFP8Config(weight_block_size=block)
    quantizer = SimpleNamespace(quantization_config=config)
    tensors, values = {}, {}
    for name, linear in linears(network(torch.float32)).items():
        own = Fp8Quantize(quantizer).convert({f"{name}.weight": [linear.weight]})
        tensors |= own
        parts = {"weight": [own[f"{name}.weight"]], "weight_scale_inv": [own[f"{name}.weight_scale_inv"]]}
        (values[name],) = Fp8Dequantize(quantizer).convert(parts, full_layer_name=name).values()
    return tensors, values, config.to_dict()


INT4 = {"type": "int", "num_bits": 4, "strategy": "group"}
INT8 = {"type": "int", "num_bits": 8}
FP8 = {"type": "float", "num_bits": 8}
SAMPLES = {
    "awq": lambda: awq(64),
    "gptq-desc-act": lambda: gptq(4, 32, True, "gptq"),
    "gptq-3-bits": lambda: gptq(3, 128, False, "gptq"),
    "gptq-v2-8-bits": lambda: gptq(8, -1, False, "gptq_v2"),
    "compressed-w4a16": lambda: compressed(torch.bfloat16, INT4 | {"group_size": 128}),
    "compressed-asymmetric": lambda: compressed(torch.float16, INT4 | {"group_size": 32, "symmetric": False}),
    "compressed-w8a8": lambda: compressed(
        torch.float32, INT8 | {"strategy": "channel"}, INT8 | {"strategy": "tensor"}
    ),
    "compressed-fp8": lambda: compressed(
        torch.bfloat16, FP8 | {"strategy": "tensor"}, FP8 | {"strategy": "tensor"}
    ),
    "fp8-blocks": lambda: fp8((32, 64)),
}


def digest(values):
    """Of a matrix's values. The sign of a zero does not count."""
    return hashlib.sha256((values.float() + 0).contiguous().numpy().tobytes()).hexdigest()[:16]


if __name__ == "__main__":
    for sample, make in SAMPLES.items():
        torch.manual_seed(0)
        tensors, values, config = make()
        expected = {
            name: [str(each.dtype).removeprefix("torch."), digest(each)] for name, each in values.items()
        }
        metadata = {"quantization_config": json.dumps(config, default=str), "values": json.dumps(expected)}
        save_file(
            {name: each.contiguous() for name, each in tensors.items()},
            HERE / f"{sample}.safetensors",
            metadata,
        )
