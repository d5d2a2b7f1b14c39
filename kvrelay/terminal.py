"""What `kvrelay generate` and `kvrelay status` fetch and print."""

import http.client
import json
import urllib.request
from dataclasses import asdict

import grpc
from rich import box
from rich.console import Console
from rich.table import Table

from kvrelay.client import Client, Prompt, RequestError
from kvrelay_core.api import Sampling
from kvrelay_core.errors import SetupError

_STATUS_TIMEOUT_S = 10


def print_answer(address: str, prompt: Prompt, sampling: Sampling, *, as_json: bool) -> None:
    with Client(address) as client:
        try:
            if as_json:
                answer = client.generate(prompt, sampling)
                fields = {name: getattr(answer, name) for name in ("text", "token_ids", "finish_reason")}
                print(json.dumps(fields | {"usage": asdict(answer.usage), "trace": asdict(answer.trace)}))
                return
            for delta in client.stream(prompt, sampling):
                print(delta.text, end="", flush=True)
            print()
        except RequestError as error:
            if error.code is grpc.StatusCode.UNAVAILABLE:
                raise SetupError(f"no answer from a router at {address} (--address): {error}") from None
            raise


def print_status(url: str) -> bool:
    """Return whether the router is ready."""
    url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/status")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(f"{url}/status", timeout=_STATUS_TIMEOUT_S) as response:
            status = json.load(response)
        pods, title = status["pods"], f"{status['model']}: {'ready' if status['ready'] else 'not ready'}"
    except (OSError, ValueError, LookupError, TypeError, http.client.HTTPException) as error:
        reason = getattr(error, "reason", repr(error))
        if isinstance(error, http.client.BadStatusLine):
            reason = "the answer is not HTTP; this may be the gRPC port"
        raise SetupError(f"no status from a router's HTTP port at {url} (--url): {reason}") from None

    table = Table("role", "address", "ready", "running", "waiting", "pages held/cached/free", box=box.SIMPLE)
    for pod in pods:
        pages = "{held}/{cached}/{free}".format(**pod["pages"])
        ready = "yes" if pod["ready"] else "no"
        table.add_row(pod["role"], pod["address"], ready, str(pod["running"]), str(pod["waiting"]), pages)
    print(title)
    Console(markup=False, width=120).print(table)
    for pod in pods:
        if pod["error"]:
            print(f"{pod['address']}: {pod['error']}")
    return bool(status["ready"])
