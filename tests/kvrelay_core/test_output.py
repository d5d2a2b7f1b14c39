"""Every way that a process writes, when its stdout and stderr are not read."""

import contextlib
import os
import pty
import re
import socket
import subprocess
import sys

import pytest

from support.processes import DEADLINE_S

START = """
import contextlib, logging, os, sys, traceback, warnings
from kvrelay_core import logs, output
from kvrelay_core.settings import LogSettings
logs.set_up("test", LogSettings())
"""

EVERY_KIND = """
text = "x" * 50_000
for number in range(30):
    logging.error(text)
    warnings.warn(f"{number} {text}")
    print(text, flush=True)
    traceback.print_exception(ValueError(text))
    with contextlib.suppress(BlockingIOError):  # as a native library does
        os.write(1 + number % 2, text.encode())
sys.exit(7 if output.num_dropped_lines() else 1)
"""


def socket_pair():
    return [end.detach() for end in socket.socketpair()]


@contextlib.contextmanager
def running(script, **streams):
    with subprocess.Popen([sys.executable, "-c", START + script], text=True, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("open_pair", [os.pipe, socket_pair, pty.openpty])
def test_no_write_waits_and_nor_does_the_exit(open_pair):
    reading, writing = open_pair()
    script = "output._EXIT_WAIT_S = 0.01" + EVERY_KIND
    with os.fdopen(reading), os.fdopen(writing), running(script, stdout=writing, stderr=writing) as process:
        assert process.wait(DEADLINE_S) == 7
        assert os.get_blocking(writing) or open_pair is socket_pair  # the parent's own writes are as before


def test_each_line_arrives_whole_and_in_order_or_is_counted_where_it_is_missing():
    script = """
for number in range(3000):
    print(number, "x" * 1000, file=sys.stderr)
print(output.num_dropped_lines())
input()
"""
    with running(script, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        num_dropped, expected, gaps = int(process.stdout.readline()), 0, []
        while expected < 3000:
            line = process.stderr.readline()
            if gap := re.search(r"WARNING Dropped log lines .* lines=(\d+)$", line):
                gaps.append(int(gap[1]))
                expected += gaps[-1]
            else:
                assert line == f"{expected} {'x' * 1000}\n"
                expected += 1
    assert sum(gaps) == num_dropped > 0


@pytest.mark.parametrize("ending", ["raise ValueError('last')", "logging.error('last'); output.exit_now(1)"])
def test_the_last_words_of_a_process_arrive(ending):
    script = f"for _ in range(500): logging.error('x' * 1000)\n{ending}"
    with running(script, stderr=subprocess.PIPE) as process:
        lines = process.communicate(timeout=DEADLINE_S)[1].splitlines()
    assert (process.returncode, lines[-1][-4:]) == (1, "last")


def test_lines_for_a_reader_that_has_gone_are_counted():
    reading, writing = os.pipe()
    os.close(reading)
    script = "logging.error('a'); logging.error('b'); output._finish(); sys.exit(output.num_dropped_lines())"
    with os.fdopen(writing), running(script, stderr=writing) as process:
        assert process.wait(DEADLINE_S) == 2
