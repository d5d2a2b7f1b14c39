"""Runs the tests that use a GPU where there is one, and records each as it ends."""

from collections import Counter
from pathlib import Path

import pytest

from benchmarks.gpu.results import Recorder
from benchmarks.gpu.shapes import Sizes
from benchmarks.gpu.transfers import why_no_nixl

# With the one test that is wanted from each, if not all. pytest would run nothing if it were given FILE::TEST
# and that file failed to import.
TESTS = {
    "tests/kernels/triton": None,
    "tests/pod_engine/execution/test_device_forward.py": None,
    "tests/kvtransfer/test_on_device.py": None,
    "tests/kvrelay/process/test_ranks.py": "test_triton_ranks_give_the_tokens_of_transformers_over_nixl",
    "tests/test_families.py": "test_the_triton_kernels_give_transformers_tokens",
    "tests/pod_engine/models/test_packed_weights.py": "triton",
    "tests/pod_engine/models/test_integer_weights.py": "triton",
}
# A rehearsal imports them all, but the interpreter is slow. So it runs one, and some that skip without a GPU.
_REHEARSED = "one_token_repeated or test_a_step_neither_waits"


class _Reporter:
    """A pytest plugin."""

    def __init__(self, record: Recorder) -> None:
        self.counts = Counter[str]()
        self._record = record

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._add(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._add(report)

    def _add(self, report: pytest.CollectReport | pytest.TestReport) -> None:
        self.counts[report.outcome] += 1
        if report.passed:
            self._record.add(report.nodeid, "passed", "pass", "met", in_table=False)
        elif isinstance(report.longrepr, tuple):  # where it skipped, and why
            self._record.add(report.nodeid, report.longrepr[2], "pass", "not run")
        else:
            print(report.longreprtext)  # now, since pytest's own summary is lost if the stage is killed
            lines = report.longreprtext.splitlines()
            cause = next((line[1:].strip() for line in lines if line.startswith("E ")), "see the log")
            self._record.add(report.nodeid, cause[:200], "pass", "FAILED")


def run_tests(record: Recorder, sizes: Sizes, scratch: Path) -> None:
    for path, name in TESTS.items():
        if not Path(path).exists() or (name and name not in Path(path).read_text()):
            record.add(f"{path} {name or ''}".strip(), "there is no such test", "pass", "FAILED")
    conditions = [f"(not {Path(path).name} or {name})" for path, name in TESTS.items() if name]
    if why := why_no_nixl():
        conditions.append("not nixl")
        record.add("The tests that use NIXL, among them NCCL's", why, "pass", "not run")
    if record.is_rehearsal:
        conditions.append(f"({_REHEARSED})")
        record.add("Most tests", "a rehearsal only imports them", "pass", "not run")
    # Most of their time goes to compiling, so they share the machine's cores.
    options = [] if record.is_rehearsal else ["--numprocesses=auto", "--maxprocesses=8"]
    options += ["-q", "--continue-on-collection-errors", "-k", " and ".join(conditions)]
    options += [f"--basetemp={scratch / 'pytest'}"]
    reporter = _Reporter(record)
    code = pytest.main([*options, *(path for path in TESTS if Path(path).exists())], [reporter])
    counts = ", ".join(f"{count} {outcome}" for outcome, count in reporter.counts.items())
    has_passed = code == pytest.ExitCode.OK and reporter.counts["passed"] > 0
    measured = counts or f"none, and pytest's exit code is {int(code)}"
    record.add("The tests that ran", measured, "pass", "met" if has_passed else "FAILED")
