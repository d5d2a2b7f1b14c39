"""The life of any rank but 0: load its shard, then take part in rank 0's forwards and transfers."""

import contextlib
import ctypes
import logging
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from kvrelay_core import logs, output
from kvrelay_core.checkpoint import open_checkpoint
from kvrelay_core.errors import SetupError
from kvrelay_core.ranks import Link, RankGoneError, Ranks
from kvrelay_core.settings import LogSettings, PodSettings, Role

_PR_SET_PDEATHSIG = 1
_REPORT_WAIT_S = 5.0

log = logging.getLogger("kvrelay.process.run_rank")


def main(rank: int, descriptor: int, transfer_descriptor: int) -> None:
    # Rank 0 drains and stops the pod, and a signal to the whole group must not cut that short.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    link = Link(descriptor, 0)
    role, model, given, log_settings = link.receive()
    logs.set_up(f"{role}.{rank}", LogSettings(**log_settings))
    settings = PodSettings(**given | {"ngram_table": given["ngram_table"] and Path(given["ngram_table"])})
    ranks = Ranks(rank, settings.tensor_parallel, [link], [Link(transfer_descriptor, 0)])
    _exit_after(lambda: _run(role, model, settings, ranks), link)


def _run(role: Role, model: str, settings: PodSettings, ranks: Ranks) -> None:
    from kvtransfer.opening import open_shard
    from kvtransfer.shard import serve_shard
    from pod_engine.loading.rank_loader import load_rank
    from pod_engine.ranks.lockstep import follow

    checkpoint = open_checkpoint(
        model, weights=True, own_table=not settings.ngram_table, max_model_len=settings.max_model_len
    )
    own = load_rank(checkpoint, settings, ranks, exports=role == "prefill")
    shard = open_shard(role, settings, own.stores, own.forward.context.device, ranks)
    (link,), (transfer_link,) = ranks.links, ranks.transfer_links
    serving = [lambda: serve_shard(shard, transfer_link), transfer_link]
    threading.Thread(target=_exit_after, args=serving, name="transfers", daemon=True).start()
    assert own.collectives
    follow(own.forwards, link, own.collectives)


def _exit_after(work: Callable[[], None], link: Link) -> None:
    try:
        work()
    except RankGoneError:
        pass
    except SetupError as error:
        with contextlib.suppress(RankGoneError):
            link.fail(error)
        time.sleep(_REPORT_WAIT_S)  # rank 0 reports it and ends this process, unless it is busy
        log.error("%s", error)
    except BaseException:
        log.exception("This rank has failed")
    output.exit_now(1)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
