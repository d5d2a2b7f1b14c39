"""The flags of `kvrelay batch`. What it runs is imported late, to keep the other commands quick to start."""

from pathlib import Path
from typing import Annotated

import typer

from kvrelay.cli import flags


def batch(
    source: Annotated[
        Path, typer.Argument(help="Requests in OpenAI's batch format, one to a line.", metavar="IN")
    ],
    target: Annotated[
        Path, typer.Argument(help="Where the results go. If it has some, the run resumes.", metavar="OUT")
    ],
    url: Annotated[str, flags.option("--url", "The router's HTTP address.")] = "http://127.0.0.1:8000",
    concurrency: Annotated[int, flags.count("--concurrency", "How many requests run at once.", 1, 4096)] = 64,
    timeout: Annotated[int, flags.count("--timeout", "Seconds in which a request must finish.", 1)] = 3600,
    retry_seconds: Annotated[
        float, flags.seconds("--retry-seconds", "How long to keep trying a server that has gone.")
    ] = 30,
    api_key: flags.ApiKey = None,
    tls_ca: flags.TlsCa = None,
) -> None:
    """Run a file of requests on a router. Exits with 1 if a request fails."""
    from kvrelay.batch.runner import run_batch
    from kvrelay.batch.sender import Server

    server = Server(url, api_key and api_key.partition(",")[0], tls_ca, timeout, retry_seconds)
    if run_batch(source, target, server, concurrency):
        raise typer.Exit(1)
