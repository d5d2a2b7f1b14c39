"""One rank's connection to the ranks of another pod."""

import itertools
import json
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvtransfer.nixl.agent import Agent, Ranges
from kvtransfer.planes import strands, stretches

Card = dict[
    str, Any
]  # of a rank: its agent, its GPU's number, and for each cache group the outlines of its areas

MAX_COPIES = 512  # that are posted at once. Each costs the event loop a system call or a CUDA call


class Way(NamedTuple):
    """A decode rank reads, or receives while a prefill rank writes."""

    action: Literal["read", "receive", "write"]
    sources: bytes  # the cards of the prefill pod's ranks, in JSON
    targets: bytes = b""  # for a write: those of the decode pod's


@dataclass(frozen=True)
class _Route:
    """The strands between this rank and one other, as rows of what `strands` gives."""

    other: int
    sources: NDArray[np.int64]
    targets: NDArray[np.int64]


class Peer:
    """It has an agent of its own, because closing that is the only way to end a move that is stuck."""

    def __init__(self, way: Way, rank: int, own: Card, new_agent: Callable[[], Agent]) -> None:
        self.used_at = 0.0
        self._action = way.action
        self._own = own
        self._agent = Future[Agent]()

        def connect() -> None:
            try:
                agent, sources = new_agent(), json.loads(way.sources)
                self._others = json.loads(way.targets) if way.action == "write" else sources
                self._routes = {
                    (group, *pair): self._find_routes(group, pair, rank, sources)
                    for group, areas in enumerate(own["groups"])
                    for pair in itertools.product(areas, repeat=2)
                }
                needed = {route.other for routes in self._routes.values() for route in routes}
                self._names = {
                    other: agent.connect(bytes.fromhex(self._others[other]["agent"]))
                    for other in (() if way.action == "receive" else needed)
                }
                self._agent.set_result(agent)
            except Exception as error:
                self._agent.set_exception(error)

        threading.Thread(target=connect, name="nixl connect", daemon=True).start()  # it may take a second

    @property
    def agent(self) -> Agent | None:
        """None until it has connected. Raises what connecting raised."""
        return self._agent.result() if self._agent.done() else None

    def start(
        self, notice_number: int, group: int, source: Sequence[int], target: Sequence[int]
    ) -> Callable[[], bool]:
        """Between these blocks. The function returned posts more copies, and tells whether all have come."""
        agent, notice = self._agent.result(), str(notice_number).encode()
        routes = self._routes[group, _area(source), _area(target)]
        if self._action == "receive":
            return lambda: agent.take_notices(notice, len(routes))
        moves = [self._move(route, source, target, notice) for route in routes]

        def is_done() -> bool:
            moves[:] = [move for move in moves if next(move, False)]
            return not moves

        return is_done

    def close(self) -> None:
        self._agent.add_done_callback(lambda made: None if made.exception() else made.result().close())

    def _move(
        self, route: _Route, source: Sequence[int], target: Sequence[int], notice: bytes
    ) -> Iterator[bool]:
        """Yields True while copies are on their way, and between two batches of them."""
        agent, writes, (starts, counts) = (
            self._agent.result(),
            self._action == "write",
            stretches(source, target),
        )
        ends = [(route.sources, np.take(source, starts)), (route.targets, np.take(target, starts))]
        (own_end, other_end), gpu = ends if writes else ends[::-1], self._others[route.other]["gpu"]
        ours, theirs = _ranges(*own_end, counts, self._own["gpu"]), _ranges(*other_end, counts, gpu)
        for first in range(0, len(ours), MAX_COPIES):
            batch, is_last = slice(first, first + MAX_COPIES), first + MAX_COPIES >= len(ours)
            handle = agent.post(
                *(self._names[route.other], ours[batch], theirs[batch], gpu is not None),
                writes=writes,
                notice=notice if writes and is_last else b"",
            )
            while not agent.is_done(handle):
                yield True
            if not is_last:
                yield True

    def _find_routes(self, group: int, areas: Sequence[str], rank: int, sources: list[Card]) -> list[_Route]:
        """Here pages and states are divided anew. Copies of a part take turns, to spread the load."""
        held, pairs, writes = (
            [strands(card["groups"][group][areas[0]]) for card in sources],
            defaultdict(list),
            self._action == "write",
        )
        for target, card in enumerate(self._others) if writes else [(rank, self._own)]:
            for name, strand in strands(card["groups"][group][areas[1]]).items():
                holders = [index for index, each in enumerate(held) if name in each]
                source = holders[target % len(holders)]
                if source == rank or not writes:
                    pairs[target if writes else source].append((held[source][name], strand))
        return [_Route(other, *np.array(rows).swapaxes(0, 1)) for other, rows in pairs.items()]


def _area(blocks: Sequence[int]) -> str:
    return "bays" if blocks[0] < 0 else "pool"


def _ranges(
    rows: NDArray[np.int64], blocks: NDArray[np.int64], counts: NDArray[np.int64], gpu: int | None
) -> Ranges:
    """Neighbouring blocks of a strand are taken to lie end to end, so a state must come by itself."""
    address, stride, length = rows.T[:, :, None]
    columns = np.broadcast_arrays(address + stride * blocks, length * counts, gpu or 0)
    return np.stack(columns, axis=-1).reshape(-1, 3).astype(np.uint64)
