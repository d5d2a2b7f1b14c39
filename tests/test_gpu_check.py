"""`make gpu-check`, in its rehearsal. Faults are planted by a sitecustomize, so the product has no switch."""

import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch
from packaging.requirements import Requirement

from benchmarks.gpu import kernels, transfers
from benchmarks.gpu.logprobs import Scored, judge
from benchmarks.gpu.results import Recorder, read_results, results_path
from benchmarks.gpu.shapes import REHEARSAL
from kvrelay_core.api import TokenLogprobs
from support.processes import has_ended, wait_until

ROOT = Path(__file__).parents[1]

# What a process with each fault does first.
FAULTS = {
    "transfer": """
        from kvrelay_kernels.triton.pool import TritonPool

        def write(pool, slots, rows, write=TritonPool.write):  # after the checksum, the last token is lost
            rows = rows.clone()
            rows[-1] = 0
            write(pool, slots, rows)

        TritonPool.write = write
    """,
    "decode attention": """
        from dataclasses import replace
        from kvrelay_kernels.triton import ops

        def attention(queries, layer, batch, extent, *others, attention=ops.attention, **options):
            positions = batch.positions.clone()
            positions[: extent.num_decode_rows].sub_(1).clamp_(min=0)  # a row misses its own key
            return attention(queries, layer, replace(batch, positions=positions), extent, *others, **options)

        ops.attention = attention
    """,
    "killed after a result": """
        from benchmarks.gpu.results import Recorder

        def add(*arguments, add=Recorder.add, **options):
            add(*arguments, **options)
            os.kill(os.getpid(), 9)

        Recorder.add = add
    """,
    "stuck with a server": """
        import pkgutil, subprocess, time

        sys.modules["torch"] = sys  # which saves its import

        def resolve_name(name):
            print("server", subprocess.Popen(["sleep", "600"]).pid, flush=True)
            time.sleep(600)

        pkgutil.resolve_name = resolve_name
    """,
}


def start_check(folder, stages, faults=None, *, options=""):
    """`faults` are by a stage's name, or by a flag of the server that has them."""
    lines = ["import os, sys", "words = [] if 'benchmarks.gpu' in sys.orig_argv else sys.orig_argv"]
    lines += [f"if {word!r} in words:{FAULTS[name]}" for word, name in (faults or {}).items()]
    (folder / "sitecustomize.py").write_text("\n".join(lines))
    arguments = f"--rehearse --scratch {folder} --results {folder / 'results'} --stages {stages} {options}"
    path = os.pathsep.join(filter(None, [str(folder), str(ROOT), os.environ.get("PYTHONPATH")]))
    return psutil.Popen(
        ["make", "--silent", "gpu-check", f"ARGS={arguments}"],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": path},
        stdout=subprocess.DEVNULL,
    )


def verdicts(folder, stage):
    return {result.item: result.verdict for result in read_results(folder) if result.stage == stage}


def errors(own):
    return {item.removeprefix("Error in "): own[item] for item in own if item.startswith("Error in")}


def test_a_rehearsal_passes_and_meets_no_target_that_it_has_not_measured(tmp_path):
    """The next test has the dense model."""
    code, folder = start_check(tmp_path, "setup kernels nixl tests hybrid").wait(), tmp_path / "results"
    table = (folder / "table.md").read_text()
    assert code == 0, table
    assert list(errors(verdicts(folder, "hybrid")).values()) == ["met"] * 6
    assert verdicts(folder, "hybrid")["Error that a lost state would give"] == "met"
    assert len(json.loads((folder / "hybrid.json").read_text())["samples"]) == 6
    assert list(errors(verdicts(folder, "nixl")).values()) == ["met"] * 3
    assert verdicts(folder, "kernels")["Prefill attention against SDPA's FLASH_ATTENTION"] == "not run"
    assert verdicts(folder, "dense") == {"The stage": "not run"}
    assert "| Skipped: it needs a GPU | pass | not run |" in table
    assert re.search(r"NIXL took \| reads over (cma|posix|sysv)/memory \|", table)
    assert (folder / "hybrid.log").read_text().count("Listening on") == 3


def test_planted_faults_fail_the_check_and_a_killed_stage_leaves_the_others_results(tmp_path):
    faults = {
        "kernels": "killed after a result",
        "--cuda-graphs=on": "transfer",
        "--cuda-graphs=off": "decode attention",
    }
    assert start_check(tmp_path, "kernels dense", faults).wait() != 0
    folder = tmp_path / "results"
    assert verdicts(folder, "kernels") == {"A copy": "", "The stage's process": "FAILED"}
    assert errors(verdicts(folder, "dense")) == {
        "a prompt, with graphs on": "met",
        "answers to transferred prompts, with graphs on": "FAILED",
        "answers to local prompts, with graphs on": "met",
        "a prompt, with graphs off": "met",
        "answers to transferred prompts, with graphs off": "FAILED",
        "answers to local prompts, with graphs off": "FAILED",
    }
    speeds = [(r.target, r.verdict) for r in read_results(folder) if r.target.endswith("x")]
    assert speeds == [("0.75x", "not run"), ("3x", "not run"), ("3x", "not run")]


@pytest.mark.parametrize("ending", ["deadline", signal.SIGTERM, signal.SIGKILL])
def test_a_stuck_stage_ends_with_its_servers(tmp_path, ending):
    options, log = "--deadline 3" * (ending == "deadline"), tmp_path / "results/setup.log"
    check = start_check(tmp_path, "setup", {"setup": "stuck with a server"}, options=options)
    server = int(wait_until(lambda: log.exists() and re.search(r"server (\d+)\n", log.read_text()))[1])
    if ending != "deadline":
        check.children()[0].send_signal(ending)
    assert check.wait() != 0
    wait_until(lambda: not psutil.pid_exists(server) or has_ended(psutil.Process(server)))
    if ending != signal.SIGKILL:
        why = "killed at its deadline" if ending == "deadline" else "the check was stopped"
        assert re.search(rf"{why} \| \d+ s \| FAILED", (tmp_path / "results/table.md").read_text())


@pytest.fixture
def record(tmp_path):
    results_path(tmp_path).touch()
    return Recorder(tmp_path, "stage", is_rehearsal=False)


def test_one_exception_ends_no_other_measurement_and_no_slow_sdpa_stands_in(record, monkeypatch):
    timer = mock.Mock(**{"sdpa_rate.return_value": None, "prefill_rate.return_value": 1e15})
    timer.decode_bandwidth.side_effect, timer.packed_speed_up.return_value = RuntimeError("broken"), 1.0
    monkeypatch.setattr(kernels, "KernelTimer", lambda sizes: timer)
    kernels.time_kernels(record, REHEARSAL, record.folder)
    own = verdicts(record.folder, "stage")
    assert (own["Decode attention against a copy"], own["Prefill attention against SDPA"]) == (
        "FAILED",
        "not run",
    )
    assert sum("nvfp4" in item for item in own) == 3


def test_a_test_file_that_is_missing_or_cannot_be_imported_stops_no_other(record, tmp_path):
    (tmp_path / "test_broken.py").write_text("import none_such\ndef test_wanted(): pass")
    (tmp_path / "test_whole.py").write_text(
        "import pytest\ndef test_passes(): pass\ndef test_skips(): pytest.skip()\ndef test_nixl(): assert 0"
    )
    program = """
import pathlib, sys, types
sys.modules["benchmarks.gpu.transfers"] = types.SimpleNamespace(why_no_nixl=lambda: "none here")
from benchmarks.gpu import gpu_tests, results
gpu_tests.TESTS = {"test_gone.py": None, "test_broken.py": "test_wanted", "test_whole.py": None}
gpu_tests.run_tests(results.Recorder(pathlib.Path(), "stage", False), None, pathlib.Path())
"""
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_XDIST_AUTO_NUM_WORKERS": "2"}
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, check=True)
    assert verdicts(tmp_path, "stage") == {
        "test_gone.py": "FAILED",
        "The tests that use NIXL, among them NCCL's": "not run",
        "test_broken.py": "FAILED",
        "test_whole.py::test_passes": "met",
        "test_whole.py::test_skips": "not run",
        "The tests that ran": "FAILED",
    }


def test_without_nixl_its_stage_is_not_run(record, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "99.0")
    transfers.check_nixl(record, REHEARSAL, record.folder)
    assert verdicts(record.folder, "stage") == {"NIXL": "not run"}


def test_a_nan_is_an_error_beyond_any_limit():
    model = mock.Mock(return_value=SimpleNamespace(logits=torch.randn(1, 1, 9)), device="cpu")
    entry = TokenLogprobs(token_id=1, logprob=torch.nan, top_token_ids=(), top_logprobs=())
    assert judge(model, [Scored([3], [entry])]).errors == [torch.inf]


def test_the_bundle_has_each_need_of_kvrelay_that_the_machine_lacks_and_none_of_the_large_ones():
    spec = importlib.util.spec_from_file_location("gpu_bundle", ROOT / "scripts/gpu_bundle.py")
    spec.loader.exec_module(bundle := importlib.util.module_from_spec(spec))
    gathered = {Requirement(each).name for group in bundle.requirements() for each in group}
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {Requirement(each).name for each in needed} <= gathered | bundle.ON_THE_MACHINE
    assert {"gguf", "llguidance", "grpcio-reflection", "pytest-asyncio", "compressed-tensors"} <= gathered
    assert not gathered & {"torch", "triton", "nixl-cu12", "nixl-cu13"}
