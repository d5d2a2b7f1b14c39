"""The flags of `kvrelay bench`. What it runs is imported late, to keep the other commands quick to start."""

import json
import math
import os
import secrets
from pathlib import Path
from typing import Annotated, Any

import typer

from kvrelay.cli import flags
from kvrelay.cli.login import split_login
from kvrelay_core.errors import SetupError

_SERVER, _LOAD, _OUTPUT = "Server", "Load", "Output"
_LOCAL_URL = "http://127.0.0.1:8000"
_USUAL = ["single", "batch", "prompt", "shared", "stall"]


def _option(flag: str, description: str, *, panel: str, **details: Any) -> Any:
    return flags.option(flag, description, envvar=_variable(flag), rich_help_panel=panel, **details)


def _size(flag: str, description: str) -> Any:
    description += " Default: the workload's."
    return flags.count(flag, description, 1, 1 << 24, envvar=_variable(flag), rich_help_panel=_LOAD)


def _variable(flag: str) -> str:
    """--address and --json mean other things to other commands."""
    return "KVRELAY_BENCH" + flag[1:].replace("-", "_").upper()


def bench(
    context: typer.Context,
    workloads: Annotated[
        list[str] | None,
        typer.Argument(
            help=f"Any of {', '.join(_USUAL)}, chats and poisson. Default: all but the last two.",
            metavar="WORKLOAD...",
        ),
    ] = None,
    url: Annotated[
        str | None,
        _option("--url", f"An OpenAI-compatible server. Default: {_LOCAL_URL}.", panel=_SERVER),
    ] = None,
    address: Annotated[
        str | None,
        _option("--address", "A kvrelay router's gRPC address, in place of --url.", panel=_SERVER),
    ] = None,
    model: Annotated[
        str | None,
        _option("--model", "The model to ask for. Default: the first that --url lists.", panel=_SERVER),
    ] = None,
    api_key: Annotated[str | None, _option("--api-key", "A bearer token.", panel=_SERVER)] = None,
    extra_body: Annotated[
        str | None,
        _option(
            "--extra-body",
            "More fields for --url's requests. Null leaves one out.",
            metavar="JSON",
            panel=_SERVER,
        ),
    ] = None,
    timeout: Annotated[
        int | None,
        flags.count(
            "--timeout",
            "Seconds in which a request must finish. Default: 3600.",
            1,
            1 << 24,
            envvar=_variable("--timeout"),
            rich_help_panel=_SERVER,
        ),
    ] = None,
    tokenizer: Annotated[
        str | None,
        _option(
            "--tokenizer",
            "A folder, file or hub id, to size prompts. Default: the model's name.",
            panel=_LOAD,
        ),
    ] = None,
    requests: Annotated[
        int | None, _size("--requests", "How many requests, or live streams in stall.")
    ] = None,
    prompt_tokens: Annotated[int | None, _size("--prompt-tokens", "Tokens in a prompt.")] = None,
    output_tokens: Annotated[int | None, _size("--output-tokens", "Tokens in an answer.")] = None,
    rates: Annotated[
        str | None,
        _option("--rates", "Requests a second for poisson. Default: 0.5,1,2,4.", panel=_LOAD),
    ] = None,
    seed: Annotated[
        int | None,
        _option("--seed", "The prompts' seed. Default: a new one, so that no cache has them.", panel=_LOAD),
    ] = None,
    first_token_target_ms: Annotated[
        float,
        _option(
            "--first-token-target-ms",
            "The latest first token that counts toward goodput.",
            metavar="MS",
            panel=_OUTPUT,
        ),
    ] = 2000,
    gap_target_ms: Annotated[
        float,
        _option(
            "--gap-target-ms", "The longest p99 gap that counts toward goodput.", metavar="MS", panel=_OUTPUT
        ),
    ] = 200,
    label: Annotated[
        str | None,
        _option("--label", "This run's name. Default: the server's address.", panel=_OUTPUT),
    ] = None,
    json_file: Annotated[
        Path | None,
        _option("--json", "Save the figures here.", metavar="FILE", panel=_OUTPUT),
    ] = None,
    compare: Annotated[
        list[Path] | None,
        _option(
            "--compare",
            "A saved run to show too. With no WORKLOAD, nothing is sent.",
            metavar="FILE",
            panel=_OUTPUT,
        ),
    ] = None,
    plot: Annotated[
        Path | None,
        _option("--plot", "Draw the runs in an .svg, .png or .pdf.", metavar="FILE", panel=_OUTPUT),
    ] = None,
) -> None:
    """Put a server under load, and report its latency and throughput. Exits with 1 if a request fails."""
    from kvrelay.bench import report, runner, targets
    from kvrelay.bench.results import Targets, load_run
    from kvrelay.bench.workloads import WORKLOADS, resize

    names = list(dict.fromkeys(workloads or ([] if compare else _USUAL)))
    if unknown := [name for name in names if name not in WORKLOADS]:
        raise SetupError(f"there is no workload {unknown[0]!r}; there are {', '.join(WORKLOADS)}")
    typed = _typed_flags(context)
    if not names and (stray := [flag for flag in typed if flag not in ("--compare", "--plot")]):
        raise SetupError(f"{stray[0]} is for a new run, so name a workload")
    if "--rates" in typed and "poisson" not in names:
        raise SetupError("--rates is for the poisson workload; name that too")
    address = _grpc_address(address, url, typed) if names else None
    _check_outputs(json_file if names else None, plot)
    sizes = {"requests": requests, "prompt_tokens": prompt_tokens, "output_tokens": output_tokens}
    plan = runner.Plan(
        workloads=runner.sweep([resize(WORKLOADS[name], **sizes) for name in names], _rates(rates)),
        targets=Targets(
            _positive("--first-token-target-ms", first_token_target_ms),
            _positive("--gap-target-ms", gap_target_ms),
        ),
        label=label or address or split_login(url or _LOCAL_URL)[0],
        tokenizer=tokenizer,
        seed=secrets.randbits(63) if seed is None else seed,
    )
    runs = {str(path): load_run(path) for path in compare or ()}
    draw, new = report.plotter(plot) if plot else None, None
    if names:
        timeout_s = timeout or targets.TIMEOUT_S
        if address:
            server = targets.over_grpc(flags.check_address("--address", address), timeout_s, api_key)
        else:
            server = targets.over_http(url or _LOCAL_URL, model, api_key, _fields(extra_body), timeout_s)
        runs["this run"] = new = runner.measure(server, plan)
    runner.show(shown := report.told_apart(runs))
    if new and json_file:
        new.save(json_file)
    if draw:
        draw(shown)
    if new and len(new.results) < len(plan.workloads):  # Ctrl-C
        raise typer.Exit(130)
    if new and any(result.failed for result in new.results):
        raise typer.Exit(1)


def _typed_flags(context: typer.Context) -> list[str]:
    """A flag that doesn't apply is a mistake, but a variable may be there for other runs."""
    return [
        each.opts[0]
        for each in context.command.params
        if each.opts[0].startswith("--")
        and (source := context.get_parameter_source(str(each.name)))
        and source.name == "COMMANDLINE"
    ]


def _grpc_address(address: str | None, url: str | None, typed: list[str]) -> str | None:
    """None if the run is over HTTP. A flag wins over a variable."""
    if not address or ("--url" in typed and "--address" not in typed):
        return None
    source = "--address" if "--address" in typed else _variable("--address")
    for flag in ("--url", "--model", "--extra-body"):
        if flag in typed:
            raise SetupError(f"{flag} is for HTTP, and can't go with {source}")
    if url and "--address" not in typed:
        raise SetupError(f"{_variable('--url')} and {source} are both set; choose with --url or --address")
    return address


def _check_outputs(json_file: Path | None, plot: Path | None) -> None:
    if json_file and plot and os.path.realpath(json_file) == os.path.realpath(plot):
        raise SetupError(f"--json and --plot both name {plot}")
    for flag, path in (("--json", json_file), ("--plot", plot)):
        if not path:
            continue
        try:
            if path.is_dir() or not path.parent.is_dir():
                raise SetupError(f"{flag} takes a file in a folder that exists, not {path}")
            if not os.path.lexists(path):
                path.touch()
                path.unlink()
            elif path.exists() and not os.access(path, os.W_OK):
                raise SetupError(f"cannot write {path} ({flag}): it is read-only")
        except OSError as error:
            raise SetupError(f"cannot write {path} ({flag}): {error.strerror}") from None


def _rates(text: str | None) -> list[float]:
    try:
        return [_positive("--rates", float(rate)) for rate in (text or "0.5,1,2,4").split(",")]
    except ValueError:
        raise SetupError(f"--rates takes numbers with commas between, not {text!r}") from None


def _positive(flag: str, value: float) -> float:
    if not 0 < value < math.inf:
        raise SetupError(f"{flag} must be above 0, not {value:g}")
    return value


def _fields(text: str | None) -> dict[str, Any]:
    try:
        fields = json.loads(text or "{}")
    except ValueError:
        fields = None
    if not isinstance(fields, dict):
        raise SetupError(f"--extra-body takes a JSON object, not {text!r}")
    if fields.get("n") not in (None, 1):
        raise SetupError("--extra-body can't set n, as a request is timed as one stream; use --requests")
    return fields
