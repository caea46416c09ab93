"""ONNX Runtime with dynamic int8, in this process, on batches of texts that are sorted by length."""

import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding

from benchmarks.embedding_texts import Run, Subject
from benchmarks.machine import THREADS, work_path

RELEASES = ("onnxruntime==1.32.0", "onnx==1.24.0")
BATCH_SIZES = (1, 2, 4, 8)
_INPUTS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
"""The fields of an `Encoding`, by the graph's names for them."""


def settings(subject: Subject) -> dict[str, Run]:
    """Either the threads share each batch, or each takes batches of its own."""
    _install()
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    found: dict[str, Run] = {}
    for name, callers in {"shared by the threads": 1, "one a thread": THREADS}.items():
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = THREADS // callers
        session = onnxruntime.InferenceSession(_quantized(subject), options, ["CPUExecutionProvider"])
        for size in BATCH_SIZES:
            run = partial(_run, subject, session, ThreadPoolExecutor(callers), size)
            found[f"batches of {size}, {name}"] = run
    return found


def _run(
    subject: Subject, session: Any, pool: ThreadPoolExecutor, size: int, texts: list[str]
) -> NDArray[np.float32]:
    encodings = subject.encode(texts)
    order = np.argsort([-len(each) for each in encodings], kind="stable")
    batches = [[encodings[i] for i in order[start : start + size]] for start in range(0, len(texts), size)]
    results = (map if len(batches) == 1 else pool.map)(partial(_run_batch, session), batches)
    return np.concatenate(list(results))[np.argsort(order)]


def _run_batch(session: Any, batch: list[Encoding]) -> NDArray[np.float32]:
    """Its longest text is first. Vectors are pooled by the mean."""
    for encoding in batch[1:]:
        encoding.pad(len(batch[0]))
    inputs = {
        entry.name: np.array([getattr(each, _INPUTS[entry.name]) for each in batch], np.int64)
        for entry in session.get_inputs()
    }
    (output,) = session.run(None, inputs)
    if output.ndim == 2:  # [texts, 1]
        return output[:, 0]
    sums = (inputs["attention_mask"].astype(np.float32)[:, None] @ output)[:, 0]  # [texts, width]
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def _quantized(subject: Subject) -> Path:
    """The model with the fusions for transformers, and a scale for each output. It is made once."""
    path = work_path(f"{Path(subject.model).name}.int8.onnx")
    if path.exists():
        return path
    from onnx import TensorProto
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        exported, fused, quantized = (f"{scratch}/{name}.onnx" for name in ("exported", "fused", "quantized"))
        config = _export(subject, exported)
        model = optimize_model(exported, "bert", config.num_attention_heads, config.hidden_size)
        print(model.get_fused_operator_statistics(), file=sys.stderr)
        model.save_model_to_file(fused)
        options = {"DefaultTensorType": TensorProto.FLOAT}
        quantize_dynamic(fused, quantized, per_channel=True, extra_options=options)
        Path(quantized).rename(path)
    return path


def _export(subject: Subject, path: str) -> Any:
    """Writes the model in fp32, and returns its config."""
    import torch
    from transformers import AutoModel, AutoModelForSequenceClassification

    kind = AutoModelForSequenceClassification if subject.reranks else AutoModel
    model = kind.from_pretrained(subject.folder, attn_implementation="eager")
    names = list(_INPUTS)[: 3 if getattr(model.config, "type_vocab_size", 1) > 1 else 2]

    class FirstOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
            return self.model(**dict(zip(names, inputs, strict=True)))[0]

    example = tuple(torch.tensor([[1, 1, 1], [1, 1, 0]]) for _ in names)
    axes = {name: {0: "texts", 1: "tokens"} for name in names}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            FirstOutput().eval(),
            example,
            path,
            input_names=names,
            dynamic_axes=axes,
            opset_version=17,
            dynamo=False,
        )
    return model.config


def _install() -> None:
    """Into the benchmarks' folder, once, since nothing else needs it."""
    folder = work_path("onnxruntime")
    if not folder.exists():
        command = [
            sys.executable,
            "-m",
            "pip",
            "install",
            "--quiet",
            "--no-warn-conflicts",
            "--target",
            folder,
            *RELEASES,
        ]
        subprocess.run(command, check=True, stdout=sys.stderr)
    sys.path.append(str(folder))
