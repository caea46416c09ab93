"""elinvar convert"""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from elinvar.backend.base import Quantization
from elinvar.request.options import EngineOptions


def convert(
    model: str,
    *,
    output: Annotated[Path, Parameter(name=["--output", "-o"])],
    quantization: Quantization = "none",
    revision: str | None = None,
    tokenizer: str | None = None,
    threads: int | None = None,
) -> None:
    """Quantize and pack a model once. Serving the folder gives the same bits as quantizing at start-up.

    Args:
        model: A Hugging Face id, a folder or a GGUF file.
        output: The folder to create.
        quantization: The weights' format; none only repacks them.
        revision: A branch, tag or commit of a hub model.
        tokenizer: A folder or hub id whose tokenizer replaces the model's.
        threads: Kernel threads.
    """
    from elinvar.tools.convert import convert_model

    size = convert_model(
        model,
        output,
        EngineOptions(quantization=quantization, revision=revision, tokenizer=tokenizer, threads=threads),
    )
    print(f"Wrote {output} ({size / 1e6:,.0f} MB, --quantization {quantization})")
