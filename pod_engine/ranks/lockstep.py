"""Rank 0 runs the scheduler, and the other ranks repeat each of its forwards on their own shards."""

from collections.abc import Sequence

from torch import Tensor

from kvrelay_core.errors import SetupError
from kvrelay_core.ranks import Link
from pod_engine.cache.allocator import Slots
from pod_engine.execution.forward import LocalForward
from pod_engine.models.hidden_rows import HiddenMove
from pod_engine.models.side_input import SideInputError
from pod_engine.ranks.collectives import Collectives
from pod_engine.scheduler.plan import Span


class LeadForward:
    """The others answer only `finish`, so they work beside this rank and not after it."""

    def __init__(
        self, own: LocalForward, links: Sequence[Link], collectives: Collectives, number: int = 0
    ) -> None:
        """`number` says which of a rank's forwards it is: the target's, or then a drafter's."""
        self.runs_beside_host = own.runs_beside_host
        self._number = number
        self._own = own
        self._links = links
        self._collectives = collectives

    def prepare(self, spans: list[Span], padding: Sequence[int] = ()) -> None:
        num_rows, num_decoding = self._own.build(spans, padding)
        self._tell("stage", num_rows, num_decoding, self._own.builder.written(num_rows))
        self._own.stage(num_rows, num_decoding)

    def copy_slots(self, group: int, source: Slots, target: Slots) -> None:
        self._tell("copy_slots", group, source, target)
        self._own.copy_slots(group, source, target)

    def move_hidden(self, move: HiddenMove) -> None:
        self._tell("move_hidden", vars(move))
        self._own.move_hidden(move)

    def launch(self, token_ids: Sequence[int] = (), *, stores_only: bool = False) -> Tensor:
        self._tell("launch", token_ids, stores_only)
        try:
            return self._own.launch(token_ids, stores_only=stores_only)
        except SideInputError as error:  # the others are in the middle of this forward
            raise SetupError(f"{error}. The ranks can't go on from there") from None

    def logits(self, hidden: Tensor) -> Tensor:
        self._tell("logits", len(hidden))
        self._collectives.broadcast(hidden)
        return self._own.logits(hidden)

    def finish(self) -> None:
        self._tell("finish")
        try:
            self._own.finish()
        finally:
            failures = [link.receive() for link in self._links]
        for link in self._links:
            self._own.context.side_input.finish_rank(link.rank)
        if failure := next(filter(None, failures), None):
            raise SideInputError(failure)

    def _tell(self, *message: object) -> None:
        for link in self._links:
            link.send([self._number, *message])


def follow(forwards: Sequence[LocalForward], link: Link, collectives: Collectives) -> None:
    """Until the link ends."""
    while True:
        number, *message = link.receive()
        own = forwards[number]
        match message:
            case ["stage", num_rows, num_decoding, written]:
                own.builder.overwrite(written)
                own.stage(num_rows, num_decoding)
            case ["copy_slots", group, source, target]:
                own.copy_slots(group, source, target)
            case ["move_hidden", move]:
                own.move_hidden(HiddenMove(**move))
            case ["launch", token_ids, stores_only]:
                hidden = own.launch(token_ids, stores_only=stores_only)
            case ["logits", num_rows]:
                collectives.broadcast(picked := hidden.new_empty(num_rows, hidden.shape[1]))
                own.logits(picked)
            case ["finish"]:
                link.send(_finish(own))
            case other:
                raise ValueError(f"rank 0 sent {other!r}")


def _finish(own: LocalForward) -> str | None:
    try:
        own.finish()
    except SideInputError as error:
        return str(error)
    return None
