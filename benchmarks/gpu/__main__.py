"""Checks the NVIDIA path in stages, each in a process of its own, and prints a table."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu.results import Recorder, as_table, read_results, results_path
from benchmarks.gpu.stages import STAGES, USUAL_STAGES

_STACK_DUMP_S = 0.5


def main() -> None:
    args = _parse_arguments()
    folder = args.results or args.scratch / "gpu-check" / time.strftime("%Y%m%d-%H%M%S")
    if results_path(folder).exists():
        sys.exit(f"{folder} has the results of an earlier check. Give --results another folder.")
    for each in (folder, args.scratch):
        each.mkdir(parents=True, exist_ok=True)
    results_path(folder).touch()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))

    started, waiting = time.monotonic(), list(args.stages)
    try:
        while waiting:
            record = Recorder(folder.absolute(), waiting.pop(0), args.rehearse)
            print(f"Stage {record.stage}, whose log is {record.log_path}", flush=True)
            _run_stage(record, args.scratch, args.deadline or STAGES[record.stage].deadline_s)
            own = [result for result in read_results(folder) if result.stage == record.stage]
            print(as_table(own), flush=True)
    finally:
        for name in USUAL_STAGES:
            if name in waiting or name not in args.stages:
                why = "the check was stopped" if name in waiting else "not selected"
                Recorder(folder, name, args.rehearse).add("The stage", why, verdict="not run")
        results = read_results(folder)
        (folder / "table.md").write_text(as_table(results))
        failed = dict.fromkeys(result.stage for result in results if result.verdict == "FAILED")
        not_run = sum(result.verdict == "not run" for result in results)
        print(
            f"The {'rehearsal, with toy models,' if args.rehearse else 'check'} took "
            f"{time.monotonic() - started:.0f} s. Failed: {', '.join(failed) or 'nothing'}. "
            f"Items not run: {not_run}. The whole table is {folder / 'table.md'}"
        )
    sys.exit(bool(failed))


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--rehearse", action="store_true", help="tiny sizes on the CPU, whose speeds mean nothing")
    add("--scratch", type=Path, default=Path("build"), help="on a disk with 17 GB to spare")
    add("--results", type=Path, help="the folder for results and logs. Default: a new one under --scratch")
    add("--deadline", type=float, metavar="S", help="seconds for each stage, in place of its own")
    which = parser.add_mutually_exclusive_group().add_argument
    which("--stages", nargs="+", choices=STAGES, default=USUAL_STAGES, help="only these, in this order")
    which(
        "--sweep", dest="stages", action="store_const", const=["sweep"], help="time attention's other tiles"
    )
    args = parser.parse_args()
    if args.deadline is not None and not 0 < args.deadline <= 86400:
        parser.error(f"--deadline must be above 0 and at most 86400, not {args.deadline}")
    args.stages = list(dict.fromkeys(args.stages))
    return args


def _run_stage(record: Recorder, scratch: Path, deadline_s: float) -> None:
    """However it ends, its servers and its files go, so that the next has the whole card and disk."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("KVRELAY_")}
    environment |= {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "TRITON_INTERPRET": "0"}
    if record.is_rehearsal:
        environment |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    started, failure = time.monotonic(), "the check was stopped"
    with tempfile.TemporaryDirectory(dir=scratch) as own, record.log_path.open("a") as log:
        mode = "rehearsal" if record.is_rehearsal else "real"
        command = [sys.executable, "-m", "benchmarks.gpu.stages", record.stage, str(record.folder), own, mode]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment, process_group=0
        ) as process:
            try:
                code = process.wait(deadline_s)
                failure = f"killed by signal {-code}" if code < 0 else f"exit code {code}" if code else ""
            except subprocess.TimeoutExpired:
                failure = "killed at its deadline"
                process.send_signal(signal.SIGUSR1)
                time.sleep(_STACK_DUMP_S)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                took = f"{time.monotonic() - started:.0f} s" + (f", {failure}" if failure else "")
                record.add("The stage's process", took, f"{deadline_s:g} s", "FAILED" if failure else "")


if __name__ == "__main__":
    main()
