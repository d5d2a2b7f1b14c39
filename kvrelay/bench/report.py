"""Shows runs side by side, as a table or as plots."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from kvrelay.bench.results import Result, Run
from kvrelay.bench.workloads import WORKLOADS
from kvrelay_core.errors import SetupError

PLOT_SUFFIXES = (".svg", ".png", ".pdf")

_ROWS = {
    "first token ms, mean": "first_token_ms.mean",
    "  p50": "first_token_ms.p50",
    "  p99": "first_token_ms.p99",
    "gap ms, p50": "gap_ms.p50",
    "  p99 ": "gap_ms.p99",
    "  max": "gap_ms.max",
    "prompt tokens/s": "prompt_tokens_per_s",
    "output tokens/s": "output_tokens_per_s",
    "one stream tokens/s": "stream_tokens_per_s",
    "goodput requests/s": "goodput_per_s",
    "failed": "failed",
}
_MAX_COLUMNS = 5  # so that a table fits in 80 characters
# A workload, the figure that it is about, and that figure's name.
_PANELS = (
    ("single", "stream_tokens_per_s", "tokens/s after the first"),
    ("batch", "output_tokens_per_s", "output tokens/s"),
    ("prompt", "prompt_tokens_per_s", "prompt tokens/s"),
    ("shared", "first_token_ms.mean", "mean ms to first token"),
    ("stall", "gap_ms.p99", "p99 ms between tokens"),
    ("stall", "first_token_ms.mean", "mean ms to first token"),
    ("chats", "first_token_ms.mean", "mean ms to first token"),
    ("poisson", "first_token_ms.p99", "p99 ms to first token"),
    ("poisson", "gap_ms.p99", "p99 ms between tokens"),
    ("poisson", "goodput_per_s", "goodput, requests/s"),
)


def figure_of(result: Result, path: str) -> float:
    """NaN if the workload has no such figure."""
    try:
        return float(attrgetter(path)(result))
    except (AttributeError, TypeError):
        return math.nan


def number(value: float) -> str:
    if math.isnan(value):
        return "-"
    return f"{value:,.0f}" if value >= 100 or value.is_integer() else f"{value:.3g}"


def told_apart(runs: Mapping[str, Run]) -> list[Run]:
    """The keys say where the runs came from, and are added to labels that are equal."""
    labels = [run.label for run in runs.values()]
    return [
        replace(run, label=f"{run.label} ({origin})") if labels.count(run.label) > 1 else run
        for origin, run in runs.items()
    ]


def size_notes(runs: Sequence[Run]) -> Iterator[str]:
    """A line for each workload whose runs sent different loads."""
    sizes: dict[str, list[tuple[str, str]]] = {}
    for run in runs:
        for each in run.results:
            if size := _size(each):
                sizes.setdefault(each.title, []).append((run.label, size))
    for title, found in sizes.items():
        if len({size for _, size in found}) > 1:
            yield f"Sizes differ in {title}: {'; '.join(f'{label} has {size}' for label, size in found)}."


def _size(result: Result) -> str | None:
    """From the token totals, which leave failed requests out. None if those can't tell."""
    if result.workload == "stall":
        num_long = WORKLOADS["stall"].num_awaited
        size = f"{result.requests - num_long} live x {result.prompt_tokens / num_long:.0f} tokens in"
        return None if result.failed else size
    if not (num_good := result.requests - result.failed):
        return None
    tokens_in, tokens_out = result.prompt_tokens / num_good, result.output_tokens / num_good
    return f"{result.requests} x {tokens_in:.0f} tokens in, {tokens_out:.0f} out"


def tables(runs: Sequence[Run]) -> Iterator[Table]:
    """A column for each result, with those of one workload together."""
    titles = dict.fromkeys(result.title for run in runs for result in run.results)
    columns = [(run, each) for title in titles for run in runs for each in run.results if each.title == title]
    width = _MAX_COLUMNS // len(runs) * len(runs) or _MAX_COLUMNS
    for start in range(0, len(columns), width):
        table, shown = Table(box=box.SIMPLE, collapse_padding=True), columns[start : start + width]
        table.add_column(no_wrap=True)
        for run, result in shown:
            heading = result.title + f"\n{run.label}" * (len(runs) > 1)
            table.add_column(heading, justify="right", overflow="fold")
        for name, path in _ROWS.items():
            table.add_row(name, *(number(figure_of(result, path)) for _, result in shown))
        yield table


def plotter(path: Path) -> Callable[[Sequence[Run]], None]:
    """Fails now, and not after a long run, if it couldn't plot."""
    if path.suffix not in PLOT_SUFFIXES:
        raise SetupError(f"--plot takes a file ending in {', '.join(PLOT_SUFFIXES)}, not {path.name!r}")
    try:
        import matplotlib
        from matplotlib.figure import Figure
    except ImportError:
        raise SetupError("--plot needs kvrelay's `plots` extra, which is the matplotlib package") from None

    def plot(runs: Sequence[Run]) -> None:
        present = {result.workload for run in runs for result in run.results}
        panels = [panel for panel in _PANELS if panel[0] in present]
        num_columns = max(1, min(3, len(panels)))
        num_rows = max(1, math.ceil(len(panels) / num_columns))
        with matplotlib.rc_context({"svg.fonttype": "none", "text.parse_math": False, "font.size": 9}):
            figure = Figure(
                (4.2 * num_columns, (1.5 + 0.22 * max(len(runs), 4 * ("poisson" in present))) * num_rows),
                layout="constrained",
            )
            for index, (workload, name, title) in enumerate(panels):
                axes = figure.add_subplot(num_rows, num_columns, index + 1)
                axes.set_title(f"{workload}: {title}", loc="left")
                axes.spines[["top", "right"]].set_visible(False)
                (_lines if workload == "poisson" else _bars)(axes, runs, workload, name)
            try:
                figure.savefig(path, dpi=110)
            except OSError as error:
                raise SetupError(f"cannot write {path} (--plot): {error.strerror}") from None

    return plot


def _marked(run: Run, workload: str) -> str:
    num_failed = sum(each.failed for each in run.results if each.workload == workload)
    return f"{run.label} ({num_failed} failed)" if num_failed else run.label


def _bars(axes: Any, runs: Sequence[Run], workload: str, name: str) -> None:
    found = [
        (f"C{index}", _marked(run, workload), figure_of(each, name))
        for index, run in enumerate(runs)
        for each in run.results
        if each.workload == workload
    ]
    colors, labels, values = zip(*reversed(found), strict=True)
    bars = axes.barh(
        range(len(found)),
        [0 if math.isnan(value) else value for value in values],
        color=colors,
        tick_label=labels,
    )
    axes.bar_label(bars, list(map(number, values)), padding=3)
    axes.margins(x=0.2)
    axes.locator_params(axis="x", nbins=4)


def _lines(axes: Any, runs: Sequence[Run], workload: str, name: str) -> None:
    for index, run in enumerate(runs):
        if points := sorted(
            (each.rate or 0, figure_of(each, name)) for each in run.results if each.workload == workload
        ):
            axes.plot(*zip(*points, strict=True), marker="o", color=f"C{index}", label=_marked(run, workload))
    axes.set(xlabel="requests/s offered", ylim=0)
    axes.legend(frameon=False)
