"""One decode rank's connection to the ranks of one prefill pod."""

import json
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvtransfer.nixl.agent import Agent, Ranges
from kvtransfer.nixl.planes import Kind, Planes, blocks, stretches


@dataclass(frozen=True)
class _Route:
    """The blocks that come from one of the prefill pod's ranks, as rows of what `blocks` gives."""

    agent_name: str
    gpu: int | None
    theirs: NDArray[np.int64]
    ours: NDArray[np.int64]


class Peer:
    """It has an agent of its own, because closing that is the only way to end a read that is stuck."""

    def __init__(
        self, sources: bytes, planes: dict[Kind, Planes], rank: int, new_agent: Callable[[], Agent]
    ) -> None:
        self._routes: dict[Kind, list[_Route]] = {}
        self._gpu = planes["pages"].tensors[0].device.index
        self._agent = Future[Agent]()

        def connect() -> None:
            try:
                agent, ranks = new_agent(), json.loads(sources)
                names = [agent.connect(bytes.fromhex(source["agent"])) for source in ranks]
                self._routes = {kind: _routes(own, kind, ranks, names, rank) for kind, own in planes.items()}
                self._agent.set_result(agent)
            except Exception as error:
                self._agent.set_exception(error)

        threading.Thread(target=connect, name="nixl connect", daemon=True).start()  # it may take a second

    @property
    def is_ready(self) -> bool:
        """Also if connecting has failed, in which case `read` raises why."""
        return self._agent.done()

    def read(self, kind: Kind, theirs: Sequence[int], ours: Sequence[int]) -> list[int]:
        """From their places into ours."""
        agent, (starts, counts) = self._agent.result(), stretches(theirs, ours)
        return [
            agent.read(
                route.agent_name,
                _ranges(route.theirs, np.take(theirs, starts), counts, route.gpu),
                _ranges(route.ours, np.take(ours, starts), counts, self._gpu),
                from_gpu=route.gpu is not None,
            )
            for route in self._routes[kind]
        ]

    def is_done(self, handle: int) -> bool:
        return self._agent.result().is_done(handle)

    def close(self) -> None:
        self._agent.add_done_callback(lambda made: None if made.exception() else made.result().close())


def _routes(own: Planes, kind: Kind, sources: list[Any], names: list[str], rank: int) -> list[_Route]:
    """This is where pages and states are sliced anew. Copies of a head take turns, which spreads the load."""
    held = [blocks(source[kind]) for source in sources]
    pairs = defaultdict(list)
    for name, ours in blocks(own.outline()).items():
        holders = [index for index, each in enumerate(held) if name in each]
        holder = holders[rank % len(holders)]
        pairs[holder].append((held[holder][name], ours))
    return [
        _Route(names[at], sources[at]["gpu"], *np.array(rows).swapaxes(0, 1)) for at, rows in pairs.items()
    ]


def _ranges(
    rows: NDArray[np.int64], places: NDArray[np.int64], counts: NDArray[np.int64], gpu: int | None
) -> Ranges:
    """A head's pages lie end to end, and a state is one place."""
    address, stride, length = rows.T[:, :, None]
    columns = np.broadcast_arrays(address + stride * places, length * counts, gpu or 0)
    return np.stack(columns, axis=-1).reshape(-1, 3).astype(np.uint64)
