"""The cache tiers: what they save after a restart and for returning chats, and what they cost with no hit."""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from benchmarks import engine, servers
from benchmarks.race import print_table, race
from benchmarks.serving import PEER, llama_server
from kvrelay import Client, Sampling
from kvrelay.bench.workloads import WORKLOADS, Workload
from kvrelay_core.checkpoint import open_checkpoint
from kvrelay_core.page_hash import PageHashes
from kvrelay_core.tiers import MARK, MARK_PERIOD, Key
from kvtransfer.tiers.blocks import BATCH_BLOCKS, Block
from kvtransfer.tiers.database import Database
from kvtransfer.tiers.disk import DiskStore

_BUDGET_MIB = 512
_USUAL_BLOCKS = 29_000  # of SmolLM2-135M, in the default 10 GiB


def run_restart(args: argparse.Namespace) -> None:
    """Each server's first request is the prompt that the one before it computed."""
    vocab_size = open_checkpoint(args.model, weights=False).vocab_size
    prompts = [engine.random_prompt(3000, vocab_size) for _ in range(args.rounds)]
    cold, warm = [], []
    with _folder(args) as folder:
        for number in range(args.rounds + 1):
            _forget_file_pages(folder)
            with servers.kvrelay("serve", args.model, f"--disk-cache={folder}") as server:
                warm += [
                    _first_token_ms(server, each, "disk") for each in prompts[max(0, number - 1) : number]
                ]
                cold += [_first_token_ms(server, each, "") for each in prompts[number : number + 1]]
    ratios = [before / after for before, after in zip(cold, warm, strict=True)]
    print_table(
        ["First token of 3,000, cold, ms", "From disk after a restart, ms", "Ratio", "Least"],
        [[*map(statistics.median, (cold, warm, ratios)), min(ratios)]],
    )


def run_chats(args: argparse.Namespace) -> None:
    """Every server's pool holds a quarter of the chats, and every cache has the same budget."""
    workload, figure = WORKLOADS["chats"], "first_token_ms.mean"
    pool = workload.requests * (workload.prompt_tokens + 128) // 4
    ours = ["serve", args.model, "--prefill-pods=0", f"--kv-cache-tokens={pool}"]
    checkpoint = open_checkpoint(args.model, weights=True)
    with _folder(args) as folder:
        starts = {
            "no tiers": servers.kvrelay(*ours),
            PEER: llama_server(args, checkpoint, "--cache-ram", _BUDGET_MIB, slots=1, context=pool),
            "host": servers.kvrelay(*ours, f"--host-cache-mib={_BUDGET_MIB}"),
            "disk": servers.kvrelay(*ours, f"--disk-cache={folder}", f"--disk-cache-mib={_BUDGET_MIB}"),
        }
        outcome = race(args, args.model, starts, [(workload, list(starts))])
    rows = [
        [name, outcome.median(workload, name, figure)]
        + [outcome.advantage(workload, figure, name, [other]) for other in ("no tiers", PEER)]
        for name in starts
    ]
    print_table(["Returning chats", "Mean first token, ms", "Against no tiers", f"Against {PEER}"], rows)


def run_cost(args: argparse.Namespace) -> None:
    """The cost is less than the machine's drift, so the two servers take many short turns."""
    figures = {
        Workload("batch", 8, 128, 32): ["output_tokens_per_s", "gap_ms.p99"],
        Workload("stall", 4, 384, 2048): ["prompt_tokens_per_s", "gap_ms.p99"],
    }
    args = argparse.Namespace(**vars(args) | {"rounds": 3 * args.rounds})
    with _folder(args) as folder:
        flags = [f"--host-cache-mib={_BUDGET_MIB}", f"--disk-cache={folder}", "--peer-cache=on"]
        starts = {
            "off": servers.kvrelay("serve", args.model),
            "on": servers.kvrelay("serve", args.model, *flags),
        }
        outcome = race(args, args.model, starts, [(workload, list(starts)) for workload in figures])
    rows = [
        [
            f"{workload.name}: {figure}",
            *(outcome.median(workload, name, figure) for name in starts),
            outcome.advantage(workload, figure, "on", ["off"]),
        ]
        for workload, own in figures.items()
        for figure in own
    ]
    print_table(["With no hits", "Tiers off", "All tiers on", "On against off"], rows)


def run_entries(args: argparse.Namespace) -> None:
    """The blocks are a few bytes each. A start reads only their index, which is as large as ever."""
    rows = []
    with _folder(args) as folder:
        flags = ["--prefill-pods=0", f"--disk-cache={folder}"]
        with servers.kvrelay("serve", args.model, *flags) as server:
            _first_token_ms(server, [1] * 20, "")
        for num_blocks in (0, 10 * _USUAL_BLOCKS):
            _fill(Database(folder), num_blocks)
            starts = []
            for _ in range(args.rounds):
                _forget_file_pages(folder)
                with servers.kvrelay("serve", args.model, *flags) as server:
                    starts.append((server.start_seconds, server.memory_bytes() / 1e6))
            rows.append([num_blocks, *map(statistics.median, zip(*starts, strict=True))])
    print_table(["Blocks on disk", "Start, s", "Memory of pod and router, MB"], rows)


@contextmanager
def _folder(args: argparse.Namespace) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
        yield Path(folder).absolute()


def _forget_file_pages(folder: Path) -> None:
    """Or the system would serve the file from memory."""
    for path in folder.rglob("*.sqlite"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _first_token_ms(server: servers.Server, prompt: list[int] | tuple[int, ...], tier: str) -> float:
    with Client(server.address) as client:
        client.model_info()
        started = time.perf_counter()
        answer = client.generate(prompt, Sampling(max_tokens=1))
        elapsed = time.perf_counter() - started
    if answer.trace.cache_tier != tier:
        raise RuntimeError(f"a prompt came from the wrong tier: {answer.trace}")
    return 1000 * elapsed


def _fill(database: Database, num_blocks: int) -> None:
    """With prefixes of 1,024 tokens, for the model that has written to it."""
    with database.reading() as connection:
        (name,) = connection.execute("SELECT name FROM entries").fetchone()
    store = DiskStore(database, 10 << 30, name[:16].hex())
    for number in range(num_blocks // BATCH_BLOCKS):
        pages = PageHashes([number] * BATCH_BLOCKS, 1).first(BATCH_BLOCKS)
        keys = [Key(page, 0, own) for page, own in enumerate(pages)]
        keys += [replace(key, group=MARK) for key in (*keys[::MARK_PERIOD], *keys[-2:])]
        store.begin_save(keys)
        store.put(dict.fromkeys(keys, Block(bytes(64), bytes(16))))
