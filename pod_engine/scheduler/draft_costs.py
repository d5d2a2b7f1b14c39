"""What drafts cost a pod, as it has measured, and so which chance of acceptance makes one worth it."""

import itertools

MAX_DRAFT_ROWS = 128  # in one forward

_LEARNING_RATE = 0.1
# With each step an estimate moves this far back to its first value, so one that ended drafts is tried again.
_FORGETTING = 0.002
_LEAST_ROW_COST = 0.01
_USUAL_FORWARD_COST = 0.08
# No step counts as more than this much slower or quicker than expected, since a pod may be held up.
_MAX_SURPRISE = 1.3


class DraftCosts:
    """Costs are shares of a step with one row, which mostly waits for memory.

    `row_cost` is what a row should add to that step. Once the rows of a batch add up to a whole step, it
    waits for arithmetic, and no draft can gain.
    """

    def __init__(self, row_cost: float, *, drafts_are_on: bool = True) -> None:
        self._drafts_are_on = drafts_are_on
        self._row_cost = row_cost
        self._row_costs = [row_cost] * MAX_DRAFT_ROWS  # what the second row adds, then the third, and so on
        self._steps = [0.0, *itertools.accumulate(self._row_costs, initial=1.0)]  # by rows
        self._forward_cost = _USUAL_FORWARD_COST  # of a drafter
        self._unit_s = 0.0  # until a step has been timed
        self._drafter_s = 0.0  # within the running step

    def allow(self, num_rows: int) -> bool:
        """Whether a step of so many rows may have drafts."""
        return self._drafts_are_on and self._row_cost * num_rows < 1

    def step(self, num_rows: int, num_forwards: int = 0) -> float:
        """With so many forwards of the drafter."""
        known = min(num_rows, len(self._steps) - 1)
        return self._steps[known] + (num_rows - known) * self._row_cost + num_forwards * self._forward_cost

    def in_tokens(self, num_rows: int, cost: float) -> float:
        """What a batch without drafts makes in that time. Drafts must be expected to give more."""
        return num_rows * cost / self.step(num_rows)

    def record_drafter(self, seconds: float, *, is_guess: bool) -> None:
        """One of its forwards. Those that only fill its cache say nothing about the next guess."""
        self._drafter_s += seconds
        if is_guess and self._unit_s:
            sample = min(seconds / self._unit_s, 2 * self._forward_cost)
            self._forward_cost += _LEARNING_RATE * (sample - self._forward_cost)

    def record_step(self, seconds: float, num_rows: int, num_prefill: int) -> None:
        """The whole step. Its surprise goes partly to the unit, and partly to the rows that it had."""
        seconds, self._drafter_s = seconds - self._drafter_s, 0.0
        if num_prefill or num_rows >= len(self._steps) or seconds <= 0:
            return
        expected = self.step(num_rows)
        self._unit_s = self._unit_s or seconds / expected
        surprise = min(max(seconds / (self._unit_s * expected), 1 / _MAX_SURPRISE), _MAX_SURPRISE) - 1
        self._unit_s *= 1 + _LEARNING_RATE * surprise
        self._forward_cost += _FORGETTING * (_USUAL_FORWARD_COST - self._forward_cost)
        change = _LEARNING_RATE * surprise * expected / max(2, num_rows - 1)
        self._row_costs = [
            max(_LEAST_ROW_COST, cost + change * (row < num_rows) + _FORGETTING * (self._row_cost - cost))
            for row, cost in enumerate(self._row_costs, 1)
        ]
        self._steps = [0.0, *itertools.accumulate(self._row_costs, initial=1.0)]
