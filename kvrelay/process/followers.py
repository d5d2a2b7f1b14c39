"""Starts a pod's other ranks as child processes, and ends the pod when one of them ends."""

import contextlib
import logging
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass

import psutil

from kvrelay_core import output
from kvrelay_core.checkpoint import Checkpoint
from kvrelay_core.ranks import Link, Ranks
from kvrelay_core.settings import LogSettings, PodSettings, Role

_LOOK_S = 0.25
# Checks are counted instead of seconds, so that a pod whose ranks were all suspended together can resume.
_MAX_LOOKS_STOPPED = 20

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Followers:
    ranks: Ranks
    processes: Sequence[psutil.Popen]
    dismissed: threading.Event

    def exit_if_one_ends(self) -> None:
        """Exit if another rank ends or stays suspended, since a collective would wait for it for ever."""

        def watch(rank: int, process: psutil.Popen) -> None:
            looks = 0
            while process.poll() is None and looks < _MAX_LOOKS_STOPPED:
                time.sleep(_LOOK_S)
                with contextlib.suppress(psutil.NoSuchProcess):
                    looks = looks + 1 if process.status() == psutil.STATUS_STOPPED else 0
            if not self.dismissed.is_set():
                code = process.poll()
                log.error(
                    "This pod stops, because rank %d %s",
                    rank,
                    "is frozen" if code is None else f"ended, {ending(code)}",
                )
                output.exit_now(1)

        for rank, process in enumerate(self.processes, 1):
            threading.Thread(target=watch, args=[rank, process], name="rank watch", daemon=True).start()


def ending(code: int) -> str:
    return f"killed by signal {-code}" if code < 0 else f"with exit code {code}"


@contextlib.contextmanager
def start_followers(
    role: Role, checkpoint: Checkpoint, settings: PodSettings, logs: LogSettings
) -> Iterator[Followers]:
    """Call this on the main thread: the system kills the other ranks when their starting thread ends."""
    links, transfer_links, processes = list[Link](), list[Link](), list[psutil.Popen]()
    followers = Followers(
        Ranks(0, settings.tensor_parallel, links, transfer_links), processes, threading.Event()
    )
    given = asdict(settings) | {"ngram_table": settings.ngram_table and str(settings.ngram_table)}
    del given["disk_cache"]  # only rank 0 opens it
    try:
        for rank in range(1, settings.tensor_parallel):
            ours, theirs = zip(socket.socketpair(), socket.socketpair(), strict=True)
            descriptors = [each.fileno() for each in theirs]
            command = [
                sys.executable,
                "-P",
                "-m",
                "kvrelay.process.run_rank",
                *map(str, [rank, *descriptors]),
            ]
            with theirs[0], theirs[1]:
                processes.append(
                    psutil.Popen(
                        command,
                        stdin=subprocess.DEVNULL,
                        stdout=2,
                        pass_fds=[*descriptors, *settings.shared_files],
                    )
                )
            links.append(Link(ours[0].detach(), rank))
            transfer_links.append(Link(ours[1].detach(), rank))
            links[-1].send([role, str(checkpoint.path), given, asdict(logs)])
        yield followers
    finally:
        followers.dismissed.set()
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
            process.wait()
