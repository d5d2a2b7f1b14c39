"""The check's results: a line of JSON for each, written as it comes, and a table made from those lines."""

import contextlib
import json
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

# Only FAILED fails the check. "missed" is for speed, and "" for a figure that has no target.
Verdict = Literal["met", "missed", "FAILED", "not run", ""]


@dataclass(frozen=True)
class Result:
    stage: str
    item: str
    measured: str
    target: str
    verdict: Verdict
    in_table: bool


@dataclass(frozen=True)
class Recorder:
    """Writes one stage's results."""

    folder: Path
    stage: str
    is_rehearsal: bool

    @property
    def log_path(self) -> Path:
        """Of all that the stage and its servers print."""
        return self.folder / f"{self.stage}.log"

    def add(
        self, item: str, measured: str, target: str = "", verdict: Verdict = "", *, in_table: bool = True
    ) -> None:
        result = Result(self.stage, item, measured, target, verdict, in_table)
        with results_path(self.folder).open("a") as file:
            file.write(json.dumps(asdict(result)) + "\n")

    def speed(self, item: str, measured: str, ratio: float, target: float) -> None:
        """A rehearsal's speeds say nothing of a GPU's, so they meet no target."""
        verdict: Verdict = "not run" if self.is_rehearsal else "met" if ratio >= target else "missed"
        self.add(item, f"{measured}, {ratio:.2f}x", f"{target}x", verdict)

    @contextlib.contextmanager
    def attempt(self, item: str) -> Iterator[None]:
        """An exception fails this item, and the stage goes on to the next."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            first_line = str(error).strip().partition("\n")[0]
            self.add(item, f"{type(error).__name__}: {first_line[:200]}", verdict="FAILED")


def results_path(folder: Path) -> Path:
    return folder / "results.jsonl"


def read_results(folder: Path) -> list[Result]:
    return [Result(**json.loads(line)) for line in results_path(folder).read_text().splitlines()]


def as_table(results: Sequence[Result]) -> str:
    """In Markdown."""
    rows = [("Stage", "Item", "Measured", "Target on an H100", "Verdict"), ("---",) * 5]
    rows += [(r.stage, r.item, r.measured, r.target, r.verdict) for r in results if r.in_table]
    return "".join("| " + " | ".join(cell.replace("|", "/") for cell in row) + " |\n" for row in rows)
