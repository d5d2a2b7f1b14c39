"""Real child processes, with calls that stand in for cheap and dear grammars."""

import asyncio
import contextlib
import json
import math
import os
from functools import partial
from pathlib import Path

import psutil
import pytest

from kvrelay_core.errors import InvalidRequestError, OverloadedError, UnavailableError
from kvrelay_core.grammar_processes import pool as pool_module
from kvrelay_core.grammar_processes import process as process_module
from kvrelay_core.grammar_processes.fork_server import MAX_GRAMMAR_LENGTH
from kvrelay_core.grammar_processes.pool import GrammarPool
from router_service.chat import lark
from support import grammar_calls as calls
from support.cluster import until


@pytest.fixture(scope="module")
def pool():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(calls.__file__).parents[1]), prepend=os.pathsep)
        patch.setattr(pool_module.machine, "num_usable_cores", lambda: 1)  # so there are two turns
        yield GrammarPool(lark.Checker)


@pytest.fixture
def short_marks(monkeypatch):
    for name in ("_BRIEF_S", "_DEAR_S", "_VERY_DEAR_S"):
        monkeypatch.setattr(pool_module, name, getattr(pool_module, name) / 50)
    monkeypatch.setattr(process_module, "MAX_CPU_S", math.inf)


async def ask(pool, call):
    async with pool.start("regex", 10, call) as process:
        return process.replies[0]


def children(pool):
    return psutil.Process(pool._server._process.pid).children()


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


async def test_a_process_is_used_again_and_carries_more_than_a_socket_holds(pool):
    first, value = await ask(pool, calls.tell_pid), os.urandom(3 << 20)
    assert await ask(pool, partial(calls.echo, value=value)) == value
    assert await ask(pool, calls.tell_pid) == first != os.getpid()


@pytest.mark.parametrize(
    ("call", "limit", "kind", "words"),
    [
        (calls.spin, ("MAX_CPU_S", 0.03), InvalidRequestError, "regex can't be .* over 0.03 s of CPU time"),
        (calls.hoard, ("MAX_MEMORY_BYTES", 32 << 20), InvalidRequestError, "over 32 MiB of memory"),
        (calls.die, ("MAX_CPU_S", 5), UnavailableError, "worked on regex has died"),
    ],
)
async def test_work_past_a_limit_is_ended_and_the_next_is_served(pool, monkeypatch, call, limit, kind, words):
    child = psutil.Process(await ask(pool, calls.tell_pid))
    monkeypatch.setattr(process_module, *limit)
    with pytest.raises(kind, match=words):
        await ask(pool, call)
    await until(lambda: has_ended(child))
    assert await ask(pool, partial(calls.echo, value=1)) == 1


async def test_dear_work_takes_turns_lets_cheap_work_pass_and_stops_when_cancelled(
    pool, monkeypatch, short_marks
):
    monkeypatch.setattr(pool_module, "MAX_DEAR", 5)
    dear = [asyncio.create_task(ask(pool, calls.spin)) for _ in range(6)]
    try:
        (refused,), _ = await asyncio.wait(dear, return_when=asyncio.FIRST_COMPLETED)
        assert isinstance(refused.exception(), OverloadedError)
        await until(lambda: len(children(pool)) == 5)
        busy = children(pool)
        await until(lambda: sum(child.status() == psutil.STATUS_STOPPED for child in busy) == 3)
        assert all(child.nice() > psutil.Process().nice() for child in busy)
        assert await ask(pool, partial(calls.echo, value=1)) == 1
    finally:
        for task in dear:
            task.cancel()
    await until(lambda: all(map(has_ended, busy)))


async def test_the_longest_chain_of_references_does_not_overflow_the_stack(pool):
    count = MAX_GRAMMAR_LENGTH // 31
    chain = {f"{i}": {"$ref": f"#/$defs/{i + 1}"} for i in range(count)} | {f"{count}": {"const": 7}}
    grammar = "start: %json " + json.dumps({"$ref": "#/$defs/0", "$defs": chain})
    assert await ask(pool, partial(lark.Checker.check, parts={"json_schema": grammar})) is None


async def test_a_busy_child_ends_with_its_parent_and_a_lost_server_is_replaced(pool):
    async with pool.start("regex", 10, calls.tell_pid) as process:
        child = psutil.Process(process.replies[0])
        process.send(calls.spin)
        pool._server._control.close()  # as the parent's death would
        await until(lambda: has_ended(child) and not pool._server.is_running)
    assert await ask(pool, partial(calls.echo, value=1)) == 1
