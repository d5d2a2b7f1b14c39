"""A pod's other ranks as threads, which start far sooner than processes. Their sockets and gloo are real."""

import contextlib
import socket
import threading

from kvrelay_core.checkpoint import open_checkpoint
from kvrelay_core.errors import SetupError
from kvrelay_core.ranks import Link, RankGoneError, Ranks
from kvtransfer.opening import open_shard
from kvtransfer.shard import serve_shard
from pod_engine.loading.rank_loader import load_rank
from pod_engine.ranks.lockstep import follow


@contextlib.contextmanager
def threaded_ranks(folder, settings, role=None):
    """Yields rank 0's links. With a role, the others take part in transfers too."""
    ours, sockets = [[], []], []
    for rank in range(1, settings.tensor_parallel):
        theirs = []
        for links in ours:
            near, far = socket.socketpair()
            sockets.append(near.dup())
            links.append(Link(near.detach(), rank))
            theirs.append([Link(far.detach(), 0)])
        ranks = Ranks(rank, settings.tensor_parallel, *theirs)
        _start(lambda ranks=ranks: _run(folder, settings, role, ranks), ranks.links[0])
    try:
        yield Ranks(0, settings.tensor_parallel, *ours)
    finally:
        for each in sockets:
            with each:
                each.shutdown(socket.SHUT_RDWR)


def _run(folder, settings, role, ranks):
    own = load_rank(open_checkpoint(str(folder), weights=True), settings, ranks)
    if role:
        shard, (link,) = (
            open_shard(role, settings, own.stores, own.forward.context.device, ranks),
            ranks.transfer_links,
        )
        _start(lambda: serve_shard(shard, link), link)
    follow(own.forwards, ranks.links[0], own.collectives)


def _start(work, link):
    def run():
        with contextlib.closing(link), contextlib.suppress(RankGoneError):
            try:
                work()
            except SetupError as error:
                link.fail(error)

    threading.Thread(target=run, daemon=True).start()
