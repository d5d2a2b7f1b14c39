"""How often a drafter's guesses turn out right, by how sure it was of them."""

import bisect
from dataclasses import dataclass

# The drafter's own probability of its token puts a guess on one of these levels.
_LEVEL_STARTS = (0.0, 0.1, 0.2, 0.3, 0.45, 0.6, 0.8, 0.95)
_USUAL_CHANCE = 0.7
# What is expected without evidence counts as this many guesses.
_PRIOR_WEIGHT = 8
# Each guess leaves so much of the earlier ones' weight, in a request and in a pod.
_REQUEST_MEMORY, _POD_MEMORY = 0.97, 0.997


@dataclass(slots=True)
class _Tally:
    right: float = 0.0
    count: float = 0.0

    def chance(self, prior: float) -> float:
        return (self.right + _PRIOR_WEIGHT * prior) / (self.count + _PRIOR_WEIGHT)

    def add(self, memory: float, right: int, count: int) -> None:
        self.right, self.count = memory * self.right + right, memory * self.count + count


class Acceptance:
    """A request's record starts from its pod's, which has no parent. A chance assumes the guesses before."""

    def __init__(self, parent: "Acceptance | None" = None) -> None:
        self._parent = parent
        self._memory = _REQUEST_MEMORY if parent else _POD_MEMORY
        self._all = _Tally()
        self._levels = [_Tally() for _ in _LEVEL_STARTS]

    @property
    def usual_chance(self) -> float:
        """Of a guess that is yet to be made."""
        return self._all.chance(self._parent.usual_chance if self._parent else _USUAL_CHANCE)

    def chance(self, probability: float) -> float:
        prior = self._parent.chance(probability) if self._parent else 0.3 + 0.7 * probability
        return self._level(probability).chance(prior)

    def record(self, probability: float, *, is_right: bool) -> None:
        for tally in (self._all, self._level(probability)):
            tally.add(self._memory, is_right, 1)
        if self._parent:
            self._parent.record(probability, is_right=is_right)

    def fade(self) -> None:
        """For a step without guesses, so that a drafter that was given up is tried again now and then."""
        self._all.add(self._memory, 0, 0)
        if self._parent:
            self._parent.fade()

    def _level(self, probability: float) -> _Tally:
        return self._levels[bisect.bisect_right(_LEVEL_STARTS, probability) - 1]
