"""`kvrelay generate` and `kvrelay chat`: answers, streamed to a terminal."""

import contextlib
import json
import re
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import grpc
from rich.console import Console

from kvrelay.client import Client, Prompt, RequestError
from kvrelay_core.api import Delta, Message, Sampling
from kvrelay_core.errors import SetupError

_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_HELP = "/reset starts again, /trace shows the last trace, /quit or Ctrl-D leaves. Ctrl-C stops an answer."


@dataclass(frozen=True)
class Endpoint:
    address: str
    api_key: str | None
    tls: bool | Path


def print_answer(endpoint: Endpoint, prompt: Prompt, sampling: Sampling, *, as_json: bool) -> None:
    with _connect(endpoint) as client:
        if not as_json:
            _stream(client, prompt, sampling, [])
            return
        answer = client.generate(prompt, sampling)
        fields = {name: getattr(answer, name) for name in ("text", "reasoning", "token_ids", "finish_reason")}
        print(json.dumps(fields | {"usage": asdict(answer.usage), "trace": asdict(answer.trace)}))


def converse(endpoint: Endpoint, system: str | None, sampling: Sampling) -> None:
    """Each line of input is a message. Only answers go to stdout, unless the input is a terminal."""
    opening = [] if system is None else [Message(role="system", content=system)]
    with _connect(endpoint) as client:
        info = client.model_info()
        if not info.has_chat_template:
            raise SetupError(f"{info.name} has no chat template; use `kvrelay generate --raw`")
        _aside(f"{info.name}. {_HELP}\n")
        messages, last = list(opening), Delta()
        for line in _lines():
            if line == "/quit":
                return
            if line == "/reset":
                messages = list(opening)
            elif line == "/trace":
                finished = last.usage and last.trace and asdict(last.usage) | asdict(last.trace)
                _aside(f"{json.dumps(finished) if finished else 'There is no finished answer to trace.'}\n")
            elif re.fullmatch(r"/\w+", line):
                _aside(f"{line} is no command. {_HELP}\n")
            elif line and (
                deltas := _turn(client, [*messages, Message(role="user", content=line)], sampling)
            ):
                text, last = "".join(delta.text for delta in deltas), deltas[-1]
                messages += [Message(role="user", content=line), Message(role="assistant", content=text)]


def _turn(client: Client, messages: list[Message], sampling: Sampling) -> list[Delta]:
    """An interrupted answer stays in `messages` as far as it came. A failed one goes, with its question."""
    deltas: list[Delta] = []
    try:
        _stream(client, messages, sampling, deltas)
    except KeyboardInterrupt:
        print(flush=True)
    except RequestError as error:
        if not sys.stdin.isatty():
            raise
        _aside(f"kvrelay: {error}\n")
        return []
    if deltas and deltas[-1].finish_reason == "length":
        _aside("(cut off by --max-tokens or by the end of the context)\n")
    return deltas


def _lines() -> Iterator[str]:
    if interactive := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (it gives input() editing and history)
    while True:
        try:
            yield input("> " if interactive else "").strip()
        except (EOFError, KeyboardInterrupt):
            print(end="\n" * interactive)
            return
        except UnicodeDecodeError as error:
            raise SetupError(f"the input is not {error.encoding} text") from None


def _stream(client: Client, prompt: Prompt, sampling: Sampling, deltas: list[Delta]) -> None:
    """Print the answer, and the reasoning to stderr. `deltas` collects what arrived, even on an error."""
    is_thinking, is_terminal = False, sys.stdout.isatty()
    with contextlib.closing(client.stream(prompt, sampling)) as stream:
        for delta in stream:
            deltas.append(delta)
            if delta.reasoning:
                is_thinking = True
                _aside(delta.reasoning)
            if is_thinking and (delta.text or delta.finish_reason):
                is_thinking = False
                _aside("\n\n")
            # Control characters in a model's text must not reach the terminal, which would obey them.
            print(_CONTROL_CHARACTERS.sub("", delta.text) if is_terminal else delta.text, end="", flush=True)
    print(flush=True)


def _aside(text: str) -> None:
    Console(stderr=True).out(_CONTROL_CHARACTERS.sub("", text), end="", style="dim", highlight=False)


@contextlib.contextmanager
def _connect(endpoint: Endpoint) -> Iterator[Client]:
    try:
        with Client(endpoint.address, api_key=endpoint.api_key, tls=endpoint.tls) as client:
            yield client
    except RequestError as error:
        if error.code is grpc.StatusCode.UNAVAILABLE:
            hint = "; if it uses TLS, add --tls or --tls-ca" * ("closed" in str(error) and not endpoint.tls)
            raise SetupError(
                f"no answer from a router at {endpoint.address} (--address): {error}{hint}"
            ) from None
        if error.code is grpc.StatusCode.UNAUTHENTICATED:
            raise SetupError("the router's API key is missing or wrong (--api-key)") from None
        raise
