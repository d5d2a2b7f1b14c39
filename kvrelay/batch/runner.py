"""Runs what OUT doesn't yet answer, a bounded number of requests at a time, with a progress bar."""

import asyncio
from collections.abc import Iterator
from pathlib import Path

import uvloop
from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

from kvrelay.batch.entries import Entry, Failure, read_entries
from kvrelay.batch.results import Results, open_results
from kvrelay.batch.sender import Sender, Server, connect
from kvrelay_core.errors import SetupError

_REFRESH_S = 0.5  # it may share the server's cores, so it redraws seldom


def run_batch(source: Path, target: Path, server: Server, concurrency: int) -> int:
    """Return how many requests failed."""
    digests = _survey(source)
    with open_results(target, source) as results:
        results.find_answers(set(digests))
        run = _Run(results, len(digests))
        pending = (entry for entry in read_entries(source) if entry.digest not in results)
        try:
            uvloop.run(run.finish(pending, server, concurrency))
        except KeyboardInterrupt:
            run.say(f"Interrupted: {run.state(target)}")
            raise
        except SetupError as error:
            if not results:
                raise
            raise SetupError(f"{error}. {run.state(target)}") from None
        results.sort(digests)
    earlier = f" ({run.num_earlier} by an earlier run)" if run.num_earlier else ""
    run.say(f"{len(results) - run.num_failed} answered{earlier} and {run.num_failed} failed, in {target}.")
    return run.num_failed


def _survey(source: Path) -> list[str]:
    """Each line's digest. A file in which no line has a custom_id is not a batch, and gets one error."""
    digests, is_batch, first_problem = [], False, ""
    for entry in read_entries(source):
        digests.append(entry.digest)
        is_batch |= entry.custom_id is not None
        if isinstance(entry.content, Failure) and not first_problem:
            first_problem = f"line {entry.line}: {entry.content.message}"
    if not is_batch:
        raise SetupError(
            f"{source} is not a batch file, which has a JSON object with custom_id, url and body "
            f"on each line: {first_problem or 'it is empty'}"
        )
    return digests


class _Run:
    def __init__(self, results: Results, total: int) -> None:
        self._results = results
        self._total = total
        self._console = Console(stderr=True)
        self.num_earlier = len(results)
        self.num_failed = 0

    async def finish(self, pending: Iterator[Entry], server: Server, concurrency: int) -> None:
        async with connect(server) as sender:
            if self.num_earlier < self._total:
                await sender.check()
            self._results.drop_all_but_answers()
            try:
                async with asyncio.TaskGroup() as tasks:
                    bar = tasks.create_task(self._show_progress(sender))
                    await asyncio.wait(
                        [tasks.create_task(self._work(pending, sender)) for _ in range(concurrency)]
                    )
                    bar.cancel()
            except* (SetupError, OSError) as errors:
                raise errors.exceptions[0] from None

    def state(self, target: Path) -> str:
        answered = len(self._results) - self.num_failed
        return f"{answered} of {self._total} are answered in {target}; the same command resumes."

    def say(self, text: str) -> None:
        """As one line. Control characters from a file or a server must not reach the terminal."""
        self._console.out("".join(each if each.isprintable() else " " for each in text), highlight=False)

    async def _work(self, pending: Iterator[Entry], sender: Sender) -> None:
        for entry in pending:
            content = entry.content
            response, failure = (
                (None, content) if isinstance(content, Failure) else await sender.send(content)
            )
            self._results.add(entry, response, failure)
            if failure:
                self.num_failed += 1
                name = "" if entry.custom_id is None else f" ({entry.custom_id})"
                status = f"HTTP {response.status_code}: " if response else ""
                self.say(f"line {entry.line}{name}: {status}{failure.message}")
                await asyncio.sleep(0)  # a long run of bad lines awaits nothing else, and Ctrl-C needs a turn

    async def _show_progress(self, sender: Sender) -> None:
        times = TimeElapsedColumn(), TimeRemainingColumn()
        columns = BarColumn(), MofNCompleteColumn(), *times, TextColumn("{task.description}")
        with Progress(*columns, console=self._console, auto_refresh=False) as progress:
            task = progress.add_task("", total=self._total, completed=self.num_earlier)
            try:
                while True:
                    counts = {"failed": self.num_failed, "waiting to retry": sender.num_waiting}
                    notes = ", ".join(f"{count} {what}" for what, count in counts.items() if count)
                    progress.update(task, completed=len(self._results), description=notes, refresh=True)
                    await asyncio.sleep(_REFRESH_S)
            finally:
                progress.update(task, completed=len(self._results), description="")
