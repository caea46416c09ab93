"""elinvar batch"""

import sys
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Annotated

import uvloop
from cyclopts import Parameter

from elinvar.cli.flags import EngineFlags, Sampling, SamplingFlags
from elinvar.cli.terminal import escaped
from elinvar.errors import ElinvarError, SetupError
from elinvar.request.fingerprint import TODAY, Fingerprint
from elinvar.request.options import EngineOptions
from elinvar.sampling.params import SamplingParams
from elinvar.server.limits import Limits
from elinvar.tools.batch.options import InputOptions, PoolingFlags


def batch(
    model: str,
    input: Path,
    *,
    output: Annotated[Path, Parameter(name=["--output", "-o"])],
    chat: Annotated[bool, Parameter(negative=())] = False,
    system: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    reading: Annotated[InputOptions | None, Parameter(name="*", group="Input")] = None,
    sampling: SamplingFlags = None,
    pooling: Annotated[PoolingFlags | None, Parameter(name="*", group="Embedding and reranking")] = None,
    engine: EngineFlags = None,
    max_request_mb: Annotated[int, Parameter(group="Limits")] = Limits.max_request_mb,
    max_prepare_seconds: Annotated[int, Parameter(group="Limits")] = Limits.max_prepare_seconds,
) -> None:
    """Answer a file of requests. If it is interrupted, the same command resumes it.

    The sampling flags apply to rows that lack those fields. A row without a seed gets one from
    --seed (0 by default) and its position. For an embedder a row is a text, and for a reranker a query
    and a document.

    Args:
        model: A Hugging Face id, a folder or a GGUF file, or a LoRA adapter.
        input: A table (CSV, TSV or .xlsx), text with a prompt a line, JSON or JSONL; - is standard input.
        output: The results, as a line of JSON for each row, in the input's order; - is standard output.
        chat: Send each prompt as a user's message, through the model's chat template.
        system: A system message for the rows that have none. It implies --chat.
        max_request_mb: The most memory that one row may take.
        max_prepare_seconds: The most CPU time for preparing one row; as much again for each MiB.
    """
    from elinvar.tools.batch.bodies import RowDefaults
    from elinvar.tools.batch.reading.source import STANDARD_STREAM, open_source
    from elinvar.tools.batch.results import fingerprint_of
    from elinvar.tools.batch.run import run_batch

    settings = (sampling or Sampling()).given()
    SamplingParams(**settings)  # A bad flag should not have to wait for the model.
    seed = settings.pop("seed", 0)
    defaults = RowDefaults(seed, settings, chat, system, (pooling or PoolingFlags()).given())
    limits = Limits(max_request_mb=max_request_mb, max_prepare_seconds=max_prepare_seconds)
    if output == STANDARD_STREAM:
        output = Path("/dev/stdout")
    elif output.exists() and input.exists() and output.samefile(input):
        raise SetupError("--output is the input file; choose another")
    if output.suffix.lower() in (".csv", ".tsv", ".xlsx"):
        print(f"The results in {output} are JSON Lines, whatever its name.", file=sys.stderr)
    engine = _as_begun(engine or EngineOptions(), fingerprint_of(output))
    with open_source(input, reading or InputOptions()) as source:
        results = uvloop.run(run_batch(model, source, output, engine, limits, defaults))

    summary = f"{output} has {results.rows} results, of which {results.errors} are errors"
    if error := results.first_error:
        summary += f"; the first is on line {error['line']}: {error['message']}"
    if results.errors == results.rows:
        raise ElinvarError(f"no row succeeded. {summary}")
    print(escaped(summary), file=sys.stderr)


def _as_begun(engine: EngineOptions, earlier: Fingerprint | None) -> EngineOptions:
    """The options with what must not change between the tries of a run."""
    # All rows must see one date, however many days the run and its later tries take.
    earlier_date = earlier.date if earlier and earlier.date != TODAY else None
    engine = replace(engine, template_date=engine.template_date or earlier_date or date.today().isoformat())
    # A run that was begun on widened weights ends on them, as release 0.1.0 had no others.
    if earlier and earlier.may_be_widened:
        engine = replace(engine, widen_weights=True)
    return engine
