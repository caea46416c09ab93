"""Compares each numeric recipe with Transformers in fp32, beside llama.cpp's recipes simulated there.

python -m benchmarks.accuracy [MODEL]
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers

from elinvar.backend.base import BLOCK_SIZE, AttentionDtype, KvDtype, Quantization, Span, StateShape
from elinvar.backend.devices import Device, open_backend
from elinvar.checkpoint.locate import locate
from elinvar.model.loading.loader import load_model
from elinvar.text.tokenizer import Tokenizer
from elinvar.tools.bench.prompts import sample_text
from elinvar.worker.runner import host_for

TOKENS = 1500
LONG_TOKENS = 8000
Rounding = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Accuracy:
    mean_kl: float
    top1_agreement: float
    logprob_error: float
    """The mean absolute error in the log-probabilities of the text's own tokens."""


def sample_tokens(model: str) -> list[int]:
    text = " ".join((topics["execmodel"] + topics["types"]).split())
    return Tokenizer(locate(model)).encode(text)[:TOKENS]


def compare(reference: torch.Tensor, logits: torch.Tensor, tokens: list[int]) -> Accuracy:
    exact, rough = reference.log_softmax(-1), logits.log_softmax(-1)
    following = (torch.arange(len(tokens) - 1), torch.tensor(tokens[1:]))
    return Accuracy(
        mean_kl=(exact.exp() * (exact - rough)).sum(-1).mean().item(),
        top1_agreement=(exact.argmax(-1) == rough.argmax(-1)).float().mean().item(),
        logprob_error=(exact[following] - rough[following]).abs().mean().item(),
    )


def elinvar_logits(
    model: str,
    tokens: list[int],
    quantization: Quantization = "none",
    kv_dtype: KvDtype = "f16",
    device: Device = "cpu",
    attention: AttentionDtype = "f32",
    widen: bool = False,
    outputs: int | None = None,
) -> tuple[torch.Tensor, int]:
    """The logits of the last `outputs` tokens, or of all. Also returns the bytes of the packed matrices."""
    backend = open_backend(device, None)
    loaded = load_model(
        locate(model),
        backend,
        quantization,
        lambda fraction: None,
        context=len(tokens),
        host=host_for(backend, None),
        widen=widen,
    )
    shapes = loaded.decoder.cache_shapes(kv_dtype, attention=attention)
    pages = list(range(len(tokens) // BLOCK_SIZE + 1))
    tables = [[0, 0] if isinstance(shape, StateShape) else pages for shape in shapes]
    program = backend.compile(loaded.forward, shapes, [max(table) + 1 for table in tables])
    program.step([Span(tokens, 0, outputs or len(tokens), tables)])
    pieces = [piece for matrix in loaded.weights.matrices.values() for piece in matrix.pieces or [matrix]]
    size = sum(piece.data.size for piece in pieces if device == "cpu")
    return torch.from_numpy(np.array(program.logits())), size


@torch.no_grad()
def reference_logits(model: str, tokens: list[int], weights: Rounding | None = None) -> torch.Tensor:
    """With `weights`, simulates llama.cpp: 8-bit activations, and an 8-bit embedding table."""
    path = locate(model).path
    is_wrapper = getattr(transformers.AutoConfig.from_pretrained(path), "text_config", None) is not None
    loader = transformers.AutoModelForImageTextToText if is_wrapper else transformers.AutoModelForCausalLM
    network = loader.from_pretrained(path, dtype=torch.float32, attn_implementation="eager")
    for name, module in network.named_modules():
        if weights and isinstance(module, torch.nn.Linear):
            module.weight.copy_((q8_0 if name == "lm_head" else weights)(module.weight))
            module.register_forward_pre_hook(lambda _, inputs: q8_0(inputs[0]))
    return network(torch.tensor([tokens])).logits[0]


def long_attention(model: str, length: int = LONG_TOKENS, scored: int = 1000) -> Accuracy:
    """What int8 attention alone changes in the last tokens of a long text."""
    tokens = Tokenizer(locate(model)).encode(sample_text())[:length]
    exact, rough = (
        elinvar_logits(model, tokens, attention=each, outputs=scored)[0] for each in ("f32", "int8")
    )
    return compare(exact, rough, tokens[-scored:])


def q8_0(values: torch.Tensor) -> torch.Tensor:
    """Groups of 32 with an f16 scale: 8.5 bits a weight."""
    groups = values.reshape(-1, 32)
    scale = groups.abs().amax(1, keepdim=True) / 127
    return ((groups / scale).nan_to_num().round() * scale.half().float()).reshape(values.shape)


def q4_0(values: torch.Tensor) -> torch.Tensor:
    """Groups of 32 whose largest value becomes -8, with an f16 scale: 4.5 bits a weight."""
    groups = values.reshape(-1, 32)
    scale = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8
    levels = ((groups / scale).nan_to_num() + 8.5).floor().clamp(0, 15) - 8
    return (levels * scale.half().float()).reshape(values.shape)


def main(model: str = "HuggingFaceTB/SmolLM2-360M-Instruct") -> None:
    tokens = sample_tokens(model)
    reference = reference_logits(model, tokens)

    def report(recipe: str, logits: torch.Tensor, size: int | None) -> None:
        found = compare(reference, logits, tokens)
        megabytes = f"{size / 1e6:.0f}" if size else ""
        print(
            f"| {recipe} | {found.mean_kl:.2g} | {found.top1_agreement:.1%} | "
            f"{found.logprob_error:.2g} | {megabytes} |"
        )

    print("| Recipe | Mean KL | Top-1 agreement | Log-probability error | MB |\n|---|---|---|---|---|")
    for quantization in ("none", "int8", "int4"):
        for kv_dtype in ("f16", "int8"):
            report(f"{quantization}, {kv_dtype} KV", *elinvar_logits(model, tokens, quantization, kv_dtype))
        report(
            f"{quantization}, int8 attention", *elinvar_logits(model, tokens, quantization, attention="int8")
        )
    report("Q8_0", reference_logits(model, tokens, q8_0), None)
    report("Q4_0", reference_logits(model, tokens, q4_0), None)
    print(f"\nint8 attention at {LONG_TOKENS:,} tokens, against f32 attention: {long_attention(model)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
