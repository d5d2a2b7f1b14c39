"""One rank's connection to the ranks of another pod."""

import json
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from kvtransfer.nixl.agent import Agent, Ranges
from kvtransfer.nixl.planes import Kind, blocks, stretches

Card = dict[str, Any]  # of a rank: its agent, its GPU's number, and an outline of each kind of plane


class Way(NamedTuple):
    """A decode rank reads, or receives while a prefill rank writes."""

    action: Literal["read", "receive", "write"]
    sources: bytes  # the cards of the prefill pod's ranks, in JSON
    targets: bytes = b""  # for a write: those of the decode pod's


@dataclass(frozen=True)
class _Route:
    """The blocks between this rank and one other, as rows of what `blocks` gives."""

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
                self._routes = {kind: self._find_routes(kind, rank, sources) for kind in get_args(Kind)}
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
        self, notice_number: int, kind: Kind, source: Sequence[int], target: Sequence[int]
    ) -> Callable[[], bool]:
        """Between these places. The function returned tells whether all has arrived."""
        agent, routes, (starts, counts) = self._agent.result(), self._routes[kind], stretches(source, target)
        notice = str(notice_number).encode()
        if self._action == "receive":
            return lambda: agent.take_notices(notice, len(routes))
        pending, writes = [], self._action == "write"
        for route in routes:
            ends = [(route.sources, np.take(source, starts)), (route.targets, np.take(target, starts))]
            ours, theirs = ends if writes else ends[::-1]
            gpu = self._others[route.other]["gpu"]
            ranges = _ranges(*ours, counts, self._own["gpu"]), _ranges(*theirs, counts, gpu)
            pending.append(
                agent.post(self._names[route.other], *ranges, gpu is not None, notice if writes else None)
            )

        def is_done() -> bool:
            pending[:] = [handle for handle in pending if not agent.is_done(handle)]
            return not pending

        return is_done

    def close(self) -> None:
        self._agent.add_done_callback(lambda made: None if made.exception() else made.result().close())

    def _find_routes(self, kind: Kind, rank: int, sources: list[Card]) -> list[_Route]:
        """This is where pages and states are sliced anew. Copies of a head take turns, to spread the load."""
        held, pairs, writes = (
            [blocks(card[kind]) for card in sources],
            defaultdict(list),
            self._action == "write",
        )
        for target, card in enumerate(self._others) if writes else [(rank, self._own)]:
            for name, block in blocks(card[kind]).items():
                holders = [index for index, each in enumerate(held) if name in each]
                source = holders[target % len(holders)]
                if source == rank or not writes:
                    pairs[target if writes else source].append((held[source][name], block))
        return [_Route(other, *np.array(rows).swapaxes(0, 1)) for other, rows in pairs.items()]


def _ranges(
    rows: NDArray[np.int64], places: NDArray[np.int64], counts: NDArray[np.int64], gpu: int | None
) -> Ranges:
    """A head's pages lie end to end, and a state is one place."""
    address, stride, length = rows.T[:, :, None]
    columns = np.broadcast_arrays(address + stride * places, length * counts, gpu or 0)
    return np.stack(columns, axis=-1).reshape(-1, 3).astype(np.uint64)
