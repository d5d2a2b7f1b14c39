"""Calls for a grammar's process, which imports this by name. As a program, it is a parent to be killed."""

import asyncio
import os
import sys
import time

from kvrelay_core.errors import SetupError


def tell_pid(state):
    return os.getpid()


def echo(state, value):
    return value


def spin(state):
    while True:
        pass


def idle(state):
    time.sleep(600)


def work(state, cpu_s):
    end = time.process_time() + cpu_s
    while time.process_time() < end:
        pass
    return cpu_s


def keep(state, mib):
    state.kept = b"x" * (mib << 20)


def hoard(state, mib):
    keep(state, mib)
    idle(state)


def die(state):
    os._exit(1)


def fail_to_start():
    raise SetupError("no vocabulary")


async def _keep_a_child(state):
    from kvrelay_core.grammar_processes.pool import GrammarPool
    from support import grammar_calls  # a child can't find what is in `__main__`

    async with GrammarPool(dict).start("regex", 10, grammar_calls.tell_pid) as process:
        process.send(grammar_calls.idle)
        if state == "paused":
            process.pause()
        print("neighbour", (await asyncio.create_subprocess_exec("sleep", "600")).pid, flush=True)
        await asyncio.Future()


if __name__ == "__main__":
    asyncio.run(_keep_a_child(sys.argv[1]))
