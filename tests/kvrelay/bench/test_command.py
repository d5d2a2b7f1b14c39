import asyncio
import contextlib
import json
import signal
import socket
from pathlib import Path
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from kvrelay.bench import targets
from kvrelay.bench.results import Run, Targets, load_run, summarize
from kvrelay.bench.targets import Record
from kvrelay.cli.commands import app
from kvrelay_core.errors import SetupError


def test_runs_are_saved_compared_and_plotted_and_a_failure_shows(processes, tiny, tmp_path):
    server = processes.start("serve", tiny, "--prefill-pods=0")
    load = [
        "bench",
        "batch",
        "poisson",
        "--rates=100,200",
        "--requests=3",
        "--prompt-tokens=40",
        "--output-tokens=6",
    ]
    done = processes.run(*load, "--url", server.url(), "--label=$http$ [red]", "--json=a.json")
    assert (done.returncode, "3/3" in done.stderr) == (0, True)
    results = json.loads((tmp_path / "a.json").read_text())["results"]
    assert [(each["rate"], each["prompt_tokens"], each["output_tokens"]) for each in results] == [
        (None, 120, 18),
        (100, 120, 18),
        (200, 120, 18),
    ]

    assert (
        processes.run(*load, "--address", server.address(), "--label=grpc", "--json=b.json").returncode == 0
    )
    done = processes.run("bench", "--compare=a.json", "--compare=b.json", "--plot=both.svg")
    rows = [line.split() for line in done.stdout.splitlines()]
    assert ["batch", "batch", "poisson", "100/s", "poisson", "100/s"] in rows
    assert ["$http$", "[red]", "grpc"] * 2 in rows
    words = set(ElementTree.parse(tmp_path / "both.svg").getroot().itertext())
    assert {"$http$ [red]", "grpc", "batch: output tokens/s", "poisson: goodput, requests/s"} <= words

    done = processes.run(
        "bench", "prompt", "--prompt-tokens=40000", "--url", server.url(), "--plot=failed.png"
    )
    assert (done.returncode, "1 of 1 failed. The first: HTTP 400" in done.stdout) == (1, True)
    assert (tmp_path / "failed.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("burst", "no workload 'burst'"),
        ("single --rates=1", "--rates is for the poisson"),
        ("poisson --rates=1,x", "--rates takes numbers"),
        ("poisson --rates=0", "--rates must be above 0"),
        ("--gap-target-ms=nan", "--gap-target-ms must be above 0"),
        ("--extra-body=[]", "--extra-body takes a JSON object"),
        ('--extra-body={"n":2}', "--extra-body can't set n"),
        ("--json=same.svg --plot=./same.svg", "--json and --plot both name"),
        pytest.param(f"--json={'x' * 300}", r"cannot write x+ \(--json\)", id="unwritable"),
        ("--address=127.0.0.1:1", "--url is for HTTP"),
        ("--plot=out.gif", "--plot takes a file ending in"),
        ("--json=absent/run.json", "--json takes a file in a folder that exists"),
        ("single --compare=absent.json", "cannot read absent.json"),
        ("--compare=saved.json", "--url is for a new run"),
        ("single", "no list of models from"),
        ("single --model=./absent", "give its folder or hub id as --tokenizer"),
    ],
)
def test_a_mistake_is_named_before_any_load_is_sent(arguments, message):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        words = ["bench", *arguments.split(), f"--url=127.0.0.1:{unheard.getsockname()[1]}"]
        with pytest.raises(SetupError, match=message):
            CliRunner().invoke(app, words, catch_exceptions=False)


@pytest.fixture
def bench(tiny, tmp_path, monkeypatch):
    """Runs the command against a stand-in server, at which a request for one token presses Ctrl-C."""

    class Server:
        async def model(self):
            return str(tiny)

        async def complete(self, prompt, max_tokens, record):
            if max_tokens == 1:
                signal.raise_signal(signal.SIGINT)
                await asyncio.Event().wait()
            record.arrivals.append(record.sent + 1)

    def connect(*arguments):
        run.connected = arguments
        return contextlib.nullcontext(Server())

    def run(arguments, **variables):
        env = {f"KVRELAY_BENCH_{name}": value for name, value in variables.items()}
        return CliRunner().invoke(app, f"bench {arguments}", env=env, catch_exceptions=False)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(targets, "over_http", connect)
    monkeypatch.setattr(targets, "over_grpc", connect)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    yield run
    signal.signal(signal.SIGINT, before)


def save(name, *records):
    Run("same", "m", Targets(), [summarize("batch", None, records, Targets())]).save(Path(name))


def test_a_variable_gives_way_to_a_flag_and_is_ignored_where_it_does_not_apply(bench):
    both = {"URL": "web:1", "ADDRESS": "router:1", "API_KEY": "key", "RATES": "1"}
    assert bench("single --address=router:2 --timeout=7 --json=a.json", **both).exit_code == 0
    assert bench.connected == ("router:2", 7, "key")
    assert bench("single --url=web:2 --timeout=8", **both).exit_code == 0
    assert bench.connected == ("web:2", None, "key", {}, 8)
    assert bench("--compare=a.json", JSON="b.json", **both).exit_code == 0
    assert not Path("b.json").exists()
    with pytest.raises(SetupError, match="KVRELAY_BENCH_URL and KVRELAY_BENCH_ADDRESS are both set"):
        bench("single", **both)


def test_ctrl_c_keeps_the_workloads_that_finished_and_writes_nothing_if_none_did(bench):
    assert (bench("prompt --json=a.json").exit_code, Path("a.json").exists()) == (130, False)
    done = bench("single prompt batch --json=a.json")
    assert (done.exit_code, "goodput" in done.stdout) == (130, True)
    assert [each.workload for each in load_run(Path("a.json")).results] == ["single"]


def test_a_password_is_neither_shown_nor_saved(bench):
    assert "secret" not in bench("single --url=http://me:secret@web:1 --json=a.json").output
    assert load_run(Path("a.json")).label == "http://web:1"


def test_a_comparison_tells_equal_labels_apart_and_shows_other_sizes_and_failures(bench):
    short, long = (Record(0, [1], prompt_tokens, 4) for prompt_tokens in (16, 200))
    save("a.json", short, short)
    save("b.json", short, Record(0, error="lost"))
    save("c.json", long, long)
    assert "Sizes differ" not in bench("--compare=a.json --compare=b.json --plot=p.svg").stdout
    assert {"same (a.json)", "same (b.json) (1 failed)"} <= set(
        ElementTree.parse("p.svg").getroot().itertext()
    )
    assert (
        "Sizes differ in batch: same (a.json) has 2 x 16 tokens in, 4 out; same (c.json) has 2 x 200"
        in bench("--compare=a.json --compare=c.json").stdout
    )
