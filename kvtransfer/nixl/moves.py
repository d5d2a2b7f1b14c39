"""Has all of a pod's ranks move one frame's pages, and gives up on a peer that is stuck."""

import asyncio
import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from kvtransfer.nixl.peer import Way
from kvtransfer.nixl.shard import ABANDONED
from kvtransfer.shard import Shards
from kvtransfer.transport import TransferError

_POLL_S = 0.001
# Polls are counted, not seconds, so that a pod that was frozen blames no peer. On a slow link a move queues
# behind others, so it has longer while those end.
_MAX_IDLE_POLLS, _MAX_POLLS = 5000, 30000


class RefusedError(TransferError):
    """NIXL gave an error, where it could have given no answer."""


@dataclass
class _Waiting:
    way: Way
    num_idle_polls: int = 0


class Moves:
    def __init__(self, shards: Shards) -> None:
        self._shards = shards
        self._tickets = itertools.count()
        self._waiting: dict[int, _Waiting] = {}

    @contextlib.contextmanager
    def begin(
        self, way: Way, group: int, source: Sequence[int], target: Sequence[int], notice: int | None = None
    ) -> Iterator[int]:
        """Yield its ticket. A write's `notice` is the ticket of the pod that receives it."""
        ticket = next(self._tickets)
        self._waiting[ticket] = _Waiting(way)
        self._shards.call("begin", ticket, way, ticket if notice is None else notice, group, source, target)
        try:
            yield ticket
        finally:
            del self._waiting[ticket]
            self._shards.call("end", ticket)

    async def wait(self, question: str, ticket: int) -> list[Any]:
        """Ask the ranks until each has an answer."""
        own = self._waiting[ticket]
        for num_polls in itertools.count():
            answers = self._shards.call(question, ticket)
            if refusals := [each for each in answers if isinstance(each, str) and each != ABANDONED]:
                raise RefusedError(refusals[0])
            if ABANDONED in answers:
                raise TransferError(ABANDONED)
            if all(answers):
                break
            own.num_idle_polls += 1
            if own.num_idle_polls > _MAX_IDLE_POLLS or num_polls > _MAX_POLLS:
                raise TransferError(f"NIXL has not moved a frame in {num_polls * _POLL_S:g} s")
            await asyncio.sleep(_POLL_S)
        for other in self._waiting.values():
            if question == "poll" and other.way == own.way:
                other.num_idle_polls = 0
        return answers
