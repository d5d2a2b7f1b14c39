"""`kvrelay status`: a router's pods as a table, once or every second."""

import contextlib
import http.client
import json
import ssl
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from kvrelay_core.access import bearer
from kvrelay_core.errors import SetupError

_TIMEOUT_S = 10
_WATCH_PERIOD_S = 1


@dataclass(frozen=True)
class Source:
    url: str
    api_key: str | None
    tls_ca: Path | None


def print_status(source: Source) -> bool:
    """Return whether the router is ready."""
    ready, view = _look(source)
    _console().print(view)
    return ready


def watch_status(source: Source) -> None:
    """Keeps polling while the router is unreachable. Redraws on a terminal, and appends elsewhere."""
    console = _console()
    with Live(console=console, auto_refresh=False) as live, contextlib.suppress(KeyboardInterrupt):
        while True:
            try:
                _, view = _look(source)
            except SetupError as error:
                view = Text(str(error))
            view = Group(Text(time.strftime("%H:%M:%S"), style="dim"), view)
            if console.is_terminal:
                live.update(view, refresh=True)
            else:
                console.print(view)
            time.sleep(_WATCH_PERIOD_S)


def _console() -> Console:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 160
    return console


def _look(source: Source) -> tuple[bool, RenderableType]:
    scheme = "" if "://" in source.url else "https://" if source.tls_ca else "http://"
    url = (scheme + source.url).rstrip("/").removesuffix("/status")
    try:
        tls = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=source.tls_ca))
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}), tls)
        request = urllib.request.Request(f"{url}/status", headers=dict(bearer(source.api_key)))
        with direct.open(request, timeout=_TIMEOUT_S) as response:
            status = json.load(response)
        return bool(status["ready"]), _view(status)
    except (OSError, ValueError, LookupError, TypeError, http.client.HTTPException) as error:
        reason = getattr(error, "reason", repr(error))
        if getattr(error, "code", None) == http.HTTPStatus.UNAUTHORIZED:
            reason = "the API key is missing or wrong (--api-key)"
        if isinstance(error, http.client.BadStatusLine):
            reason = "the answer is not HTTP; this may be the gRPC port, or need https://"
        raise SetupError(f"no status from a router's HTTP port at {url} (--url): {reason}") from None


def _view(status: dict[str, Any]) -> RenderableType:
    columns = ("role", "address", "ready", "running", "waiting", "backlog", "chunk", "pages held/cached/free")
    table = Table(*columns, box=box.SIMPLE, collapse_padding=True)
    table.columns[1].no_wrap = True
    for pod in status["pods"]:
        counts = (pod[name] for name in ("running", "waiting", "backlog_tokens"))
        chunk = {None: "", 0: "whole"}.get(pod["chunk_size"], str(pod["chunk_size"]))
        pages = "{held}/{cached}/{free}".format(**pod["pages"])
        table.add_row(
            pod["role"], pod["address"], "yes" if pod["ready"] else "no", *map(str, counts), chunk, pages
        )
    errors = [Text(f"{pod['address']}: {pod['error']}") for pod in status["pods"] if pod["error"]]
    return Group(Text(f"{status['model']}: {'ready' if status['ready'] else 'not ready'}"), table, *errors)
