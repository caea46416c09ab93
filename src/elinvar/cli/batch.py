"""elinvar batch"""

import sys
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Annotated

import uvloop
from cyclopts import Parameter

from elinvar.cli.flags import EngineFlags, Sampling, SamplingFlags
from elinvar.request.fingerprint import TODAY
from elinvar.request.options import EngineOptions
from elinvar.sampling.params import SamplingParams
from elinvar.server.limits import Limits


def batch(
    model: str,
    input: Path,
    *,
    output: Annotated[Path, Parameter(name=["--output", "-o"])],
    sampling: SamplingFlags = None,
    engine: EngineFlags = None,
    max_request_mb: Annotated[int, Parameter(group="Limits")] = Limits.max_request_mb,
    max_prepare_seconds: Annotated[int, Parameter(group="Limits")] = Limits.max_prepare_seconds,
) -> None:
    """Answer a file of requests. If it is interrupted, the same command resumes it.

    The sampling flags apply to rows that lack those fields. A row without a seed gets one from
    --seed (0 by default) and its position.

    Args:
        model: A Hugging Face id, a folder or a GGUF file.
        input: JSON Lines or a JSON array of prompts, of messages, or in OpenAI's batch format.
        output: The results, one line for each row, in the input's order.
        max_request_mb: The most memory that one row may take.
        max_prepare_seconds: The most CPU time for preparing one row; as much again for each MiB.
    """
    from elinvar.tools.batch.results import fingerprint_of
    from elinvar.tools.batch.run import run_batch

    defaults = (sampling or Sampling()).given()
    SamplingParams(**defaults)  # A bad flag should not have to wait for the model.
    seed = defaults.pop("seed", 0)
    engine = engine or EngineOptions()
    earlier = fingerprint_of(output)
    # All rows must see one date, however many days the run and its later tries take.
    earlier_date = earlier.date if earlier and earlier.date != TODAY else None
    engine = replace(engine, template_date=engine.template_date or earlier_date or date.today().isoformat())
    # A run that was begun on widened weights ends on them, as release 0.1.0 had no others.
    if earlier and earlier.may_be_widened:
        engine = replace(engine, widen_weights=True)
    limits = Limits(max_request_mb=max_request_mb, max_prepare_seconds=max_prepare_seconds)
    results = uvloop.run(run_batch(model, input, output, engine, limits, seed, defaults))
    print(f"{output} has {results.rows} results, of which {results.errors} are errors", file=sys.stderr)
