"""The time and memory that a router spends on refusing a prompt of 8 MB."""

import argparse
import json
import shutil
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil

from benchmarks import servers, tiny
from benchmarks.footprint import peak_bytes
from benchmarks.race import print_table
from kvrelay import Client, RequestError
from kvrelay_core.checkpoint import open_checkpoint

_SIZE = 8_000_000
_CONTEXT = 131_072
_TEXTS = {"words": "The ferry left at six. ", "one word": "a", "digits": "7", "Chinese": "渡轮六点离港"}
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def run(args: argparse.Namespace) -> None:
    source, rows = open_checkpoint(args.model, weights=False).folder, list[list[object]]()
    with tempfile.TemporaryDirectory() as name:
        folder = tiny.make_tiny(Path(name))
        for file in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(source / file, folder / file)
        config = json.loads((folder / "config.json").read_text()) | {"max_position_embeddings": _CONTEXT}
        (folder / "config.json").write_text(json.dumps(config))
        with servers.kvrelay("serve", name, "--prefill-pods=0", f"--kv-cache-tokens={_CONTEXT}") as server:
            idle = server.process.memory_info().rss
            for kind, unit in _TEXTS.items():
                text = unit * (_SIZE // len(unit.encode()))
                for api, send in ways_to_send(server.url, server.address, text).items():
                    _, seconds, peak = cost_of(send, server.process)
                    rows.append([kind, api, seconds, (peak - idle) >> 20])
    print(f"The idle router has {idle >> 20} MiB")
    print_table(["Text", "API", "Seconds", "Peak over idle, MiB"], rows)


def ways_to_send(url: str, address: str, text: str) -> dict[str, Callable[[], str]]:
    """Each returns the message of its refusal."""
    step = len(text) // 1000 + 1
    chat = [{"role": "user", "content": text}]
    turns = [{"role": "user", "content": text[at : at + step]} for at in range(0, len(text), step)]

    def post(path: str, **body: object) -> str:
        try:
            _DIRECT.open(f"{url}/v1/{path}", json.dumps(body, ensure_ascii=False).encode()).close()
        except urllib.error.HTTPError as error:
            return str(json.load(error)["error"]["message"])
        raise RuntimeError(f"{path} took the prompt")

    def call(method: Callable[[Client], object]) -> str:
        try:
            with Client(address) as client:
                method(client)
        except RequestError as error:
            return str(error)
        raise RuntimeError("gRPC took the prompt")

    return {
        "completions": partial(post, "completions", prompt=text),
        "list": partial(post, "completions", prompt=[text, "a"]),
        "chat": partial(post, "chat/completions", messages=chat),
        "1000 messages": partial(post, "chat/completions", messages=turns),
        "Generate": partial(call, lambda client: client.generate(text)),
        "Generate a chat": partial(call, lambda client: client.generate(chat)),
    }


def cost_of(send: Callable[[], str], router: psutil.Process) -> tuple[str, float, int]:
    """The refusal, its seconds, and the router's peak resident bytes meanwhile."""
    Path(f"/proc/{router.pid}/clear_refs").write_text("5")  # resets the peak
    started = time.perf_counter()
    return send(), time.perf_counter() - started, peak_bytes(router.pid)
