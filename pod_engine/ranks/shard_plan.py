"""Which heads, and which share of a width, one of a pod's ranks holds."""

from dataclasses import dataclass

from pod_engine.models.weights.shard import Part, TensorShard


class MisfitError(Exception):
    """The model can't be divided among so many ranks. The message says what doesn't divide."""


def own_heads(count: int, rank: int, num_ranks: int) -> range:
    """Where there are fewer heads than ranks, neighbours hold the same one."""
    first = rank * count // num_ranks
    return range(first, first + max(min(1, count), count // num_ranks))


@dataclass(frozen=True)
class ShardPlan:
    """Each method takes the name of the config's field, for its error."""

    rank: int = 0
    num_ranks: int = 1
    unit: int = 1  # a packed matrix's inputs can be divided only at multiples of this

    def heads(self, field: str, count: int) -> TensorShard:
        if count % self.num_ranks:
            raise MisfitError(f"{field} of {count}")
        return self.shared_heads(field, count)

    def shared_heads(self, field: str, count: int) -> TensorShard:
        """Heads that several ranks may each hold a copy of."""
        if count % self.num_ranks and self.num_ranks % count:
            raise MisfitError(f"{field} of {count}, and is no multiple of it")
        own, is_copy = own_heads(count, self.rank, self.num_ranks), self.rank * count % self.num_ranks > 0
        return TensorShard(count, (Part(own.start, own.stop, is_copy),), field)

    def width(self, field: str, size: int) -> TensorShard:
        """Of an MLP: as evenly as its scales allow."""
        return self._spread(field, size, self.unit)

    def vocabulary(self, size: int) -> TensorShard:
        return self._spread("vocab_size", size, 1)

    def check_inputs(self, inputs: TensorShard) -> None:
        if self.num_ranks > 1 and any(
            stop % self.unit and stop < inputs.total for _, stop, _ in inputs.parts
        ):
            raise MisfitError(f"{inputs.field} at multiples of the {self.unit} inputs that share a scale")

    def _spread(self, field: str, size: int, unit: int) -> TensorShard:
        if size <= (self.num_ranks - 1) * unit:
            raise MisfitError(f"{field} of {size}" + f" into parts of {unit}" * (unit > 1))
        start, stop = (
            rank * -(-size // unit) // self.num_ranks * unit for rank in (self.rank, self.rank + 1)
        )
        return TensorShard(size, (Part(start, min(stop, size)),), field)
