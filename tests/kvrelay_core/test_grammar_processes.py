"""Real child processes, with calls that stand in for quick and slow grammars."""

import asyncio
import contextlib
import math
import os
import socket
import sys
from functools import partial
from pathlib import Path
from types import NoneType, SimpleNamespace

import psutil
import pytest

from kvrelay_core.errors import InvalidRequestError, UnavailableError
from kvrelay_core.grammar_processes import pool as pool_module
from kvrelay_core.grammar_processes import process as process_module
from kvrelay_core.grammar_processes.fork_server import MAX_GRAMMAR_LENGTH, pack
from kvrelay_core.grammar_processes.pool import GrammarPool
from kvrelay_core.grammar_processes.process import GrammarProcess
from router_service.chat.body import Body, Structure
from router_service.chat.grammar_check import Changes, Checker
from support import grammar_calls as calls
from support.cluster import until
from support.processes import has_ended


@pytest.fixture(scope="module")
def pool():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(calls.__file__).parents[1]), prepend=os.pathsep)
        patch.setattr(pool_module.machine, "num_usable_cores", lambda: 1)  # so there are two turns
        yield GrammarPool(Checker)


@pytest.fixture
def short_turns(monkeypatch):
    monkeypatch.setattr(pool_module, "_COMPILE_STAGES_S", (0.01, 0.02, math.inf))
    monkeypatch.setattr(pool_module, "_TURN_S", 0.01)
    monkeypatch.setattr(process_module, "_MAX_OVERRUN_S", 0.02)


async def ask(pool, call):
    async with pool.start("regex", 10, call) as process:
        return process.replies[0]


def children(pool):
    return psutil.Process(pool._server.pid).children()


async def test_a_process_is_used_again_and_carries_more_than_a_socket_holds(pool):
    first, value = await ask(pool, calls.tell_pid), os.urandom(1 << 20)
    assert await ask(pool, partial(calls.echo, value=value)) == value
    assert await ask(pool, calls.tell_pid) == first != os.getpid()


@pytest.mark.parametrize(
    ("call", "limit", "kind", "words"),
    [
        (
            calls.spin,
            (process_module, "MAX_CPU_S", 0.03),
            InvalidRequestError,
            "regex can't be .* over 0.03 s of CPU time",
        ),
        (
            partial(calls.hoard, mib=20),
            (pool_module, "MAX_MEMORY_BYTES", 16 << 20),
            InvalidRequestError,
            "half of the 16 MiB",
        ),
        (calls.die, (process_module, "MAX_CPU_S", 5), UnavailableError, "worked on regex has died"),
    ],
)
async def test_work_past_a_limit_is_ended_and_the_next_is_served(pool, monkeypatch, call, limit, kind, words):
    child = psutil.Process(await ask(pool, calls.tell_pid))
    monkeypatch.setattr(*limit)
    with pytest.raises(kind, match=words):
        await ask(pool, call)
    await until(lambda: has_ended(child))
    assert await ask(pool, partial(calls.echo, value=1)) == 1


async def test_slow_compiles_queue_without_a_process_let_a_quick_one_pass_and_stop_when_cancelled(
    pool, short_turns
):
    slow = [asyncio.create_task(ask(pool, calls.spin)) for _ in range(6)]
    try:
        await until(lambda: len(pool._compile_turns[2, 0]._waiters or ()) == 4)
        await until(lambda: len(children(pool)) == 2)
        busy = children(pool)
        await until(lambda: all(child.nice() > psutil.Process().nice() for child in busy))
        assert await ask(pool, partial(calls.echo, value=1)) == 1
    finally:
        for task in slow:
            task.cancel()
    await until(lambda: all(map(has_ended, busy)))


async def test_a_compile_that_had_to_queue_starts_over_and_is_served(pool, short_turns):
    assert await asyncio.gather(*(ask(pool, partial(calls.work, cpu_s=0.1)) for _ in range(5))) == [0.1] * 5


async def test_late_masks_take_turns_so_that_a_short_one_ends_beside_endless_ones(pool, short_turns):
    async with contextlib.AsyncExitStack() as stack:
        *endless, short = [
            await stack.enter_async_context(pool.start("regex", 10, calls.tell_pid)) for _ in range(5)
        ]
        busy = [psutil.Process(process.replies[0]) for process in endless]
        for process in endless:
            process.send(calls.spin)
            stack.callback(asyncio.create_task(pool.finish(process)).cancel)
        await until(lambda: sum(child.status() == psutil.STATUS_STOPPED for child in busy) >= 2)
        short.send(partial(calls.work, cpu_s=0.06))
        await pool.finish(short)
        assert (short.replies, [process.is_busy for process in endless]) == ([0.06], [True] * 4)


async def test_grammars_beyond_the_limit_wait_for_a_process(pool, monkeypatch):
    monkeypatch.setattr(pool, "_places", asyncio.Semaphore(3))

    async def hold():
        async with pool.start("regex", 10, calls.tell_pid) as process:
            await until(lambda: pool._places._waiters is not None)
            return process.replies[0]

    assert len(set(await asyncio.gather(*(hold() for _ in range(100))))) == 3


async def test_all_share_one_memory_limit_and_a_grown_process_is_not_kept(pool, monkeypatch):
    monkeypatch.setattr(pool_module, "MAX_MEMORY_BYTES", 48 << 20)
    async with contextlib.AsyncExitStack() as stack:
        starts = [pool.start("regex", 10, partial(calls.keep, mib=mib)) for mib in (14, 20, 16)]
        processes = [await stack.enter_async_context(start) for start in starts]
        await until(lambda: any(process.error for process in processes))
        assert [type(process.error) for process in processes] == [NoneType, UnavailableError, NoneType]
        grown = [process._child for process in processes]
    await until(lambda: all(map(has_ended, grown)))


async def test_nothing_starts_until_a_grammar_comes_which_hears_why_that_failed(pool):
    before, broken = set(psutil.Process().children()), GrammarPool(calls.fail_to_start)
    assert set(psutil.Process().children()) <= before
    with pytest.raises(UnavailableError, match="no vocabulary"):
        await ask(broken, calls.tell_pid)


async def test_an_id_that_is_not_a_fork_of_the_server_gets_no_signal(pool):
    stranger = await asyncio.create_subprocess_exec("cat", stdin=asyncio.subprocess.PIPE)
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.sendall(pack((stranger.pid, 0.0)))
        process = GrammarProcess(SimpleNamespace(pid=-1, fork=lambda: ours))
        await process.begin("regex")
        process.close()
    await stranger.communicate(b"\n")
    assert (stranger.returncode, str(process.error)) == (0, "the process that worked on regex has died")


async def test_the_longest_chain_of_references_does_not_overflow_the_stack(pool):
    count = MAX_GRAMMAR_LENGTH // 31
    chain = {f"{i}": {"$ref": f"#/$defs/{i + 1}"} for i in range(count)} | {f"{count}": {"const": 7}}
    body = Body(Structure.of_schema("json_schema", {"$ref": "#/$defs/0", "$defs": chain}))
    assert await ask(pool, partial(Checker.check, body=body)) == Changes()


async def test_a_lost_server_is_replaced(pool):
    await ask(pool, calls.tell_pid)
    for process in (*children(pool), psutil.Process(pool._server.pid)):
        process.kill()
    await until(lambda: not pool._server.is_running and not any(each.is_reusable for each in pool._idle))
    assert await ask(pool, partial(calls.echo, value=1)) == 1


@pytest.mark.parametrize("state", ["busy", "paused"])
@pytest.mark.quick
async def test_nothing_outlives_a_killed_parent_and_its_neighbours_are_spared(pool, processes, state):
    """The neighbour is in the parent's process group."""
    parent = processes.start_other(sys.executable, "-m", calls.__name__, state)
    neighbour = psutil.Process(int(parent.logged(r"neighbour (\d+)\n")[1]))
    (server,) = (child for child in parent.children() if child != neighbour)
    members = [server, *server.children()]
    assert [os.getpgid(member.pid) for member in members] == [server.pid] * 2
    parent.kill()
    await until(lambda: all(map(has_ended, members)))
    assert not has_ended(neighbour)
