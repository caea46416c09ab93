"""What the stages of one run share."""

from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.gpu.sizes import Sizes


@dataclass
class Run:
    folder: Path
    sizes: Sizes
    figures: dict[str, float] = field(default_factory=dict)
    """What later stages compare themselves with."""
    failures: int = 0

    def say(self, text: str) -> None:
        """Writes to the terminal and the file at once, so that a run that is cut short keeps its results."""
        print(text, flush=True)
        with (self.folder / "results.txt").open("a") as file:
            print(text, file=file)

    def check(self, holds: bool, claim: str) -> None:
        self.failures += not holds
        self.say(f"{'pass' if holds else 'FAIL'}  {claim}")
