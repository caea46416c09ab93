"""elinvar convert"""

import signal
import sys
from pathlib import Path
from typing import Annotated, NoReturn

from cyclopts import Parameter

from elinvar.backend.base import Quantization
from elinvar.request.options import EngineOptions
from elinvar.request.pooling import Task

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def convert(
    model: str,
    *,
    output: Annotated[Path, Parameter(name=["--output", "-o"])],
    quantization: Quantization = "none",
    task: Task | None = None,
    widen_weights: bool = False,
    revision: str | None = None,
    tokenizer: str | None = None,
    threads: int | None = None,
) -> None:
    """Quantize and pack a model once. Serving the folder gives the same bits as quantizing at start-up.

    Args:
        model: A Hugging Face id, a folder or a GGUF file.
        output: The folder to create.
        quantization: The weights' format; none only repacks them.
        task: What the model is to be served for. By default, what its files say.
        widen_weights: Widen K-quants and their like to 8 bits, as release 0.1.0 did.
        revision: A branch, tag or commit of a hub model.
        tokenizer: A folder or hub id whose tokenizer replaces the model's.
        threads: Kernel threads.
    """
    from elinvar.tools.convert import convert_model

    for number in _STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, _stop)
    size = convert_model(
        model,
        output,
        EngineOptions(
            quantization=quantization,
            task=task,
            widen_weights=widen_weights,
            revision=revision,
            tokenizer=tokenizer,
            threads=threads,
        ),
    )
    print(f"Wrote {output} ({size / 1e6:,.0f} MB, --quantization {quantization})")


def _stop(number: int, frame: object) -> NoReturn:
    """Exits through the code that removes the unfinished folder, which no further signal interrupts."""
    for each in _STOP_SIGNALS:
        signal.signal(each, signal.SIG_IGN)
    sys.exit(128 + number)
