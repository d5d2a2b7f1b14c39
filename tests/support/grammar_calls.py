"""Calls for a grammar's process, which imports this by name."""

import os


def tell_pid(state):
    return os.getpid()


def echo(state, value):
    return value


def spin(state):
    while True:
        pass


def hoard(state):
    kept = b"x" * (64 << 20)
    spin(kept)


def die(state):
    os._exit(1)
