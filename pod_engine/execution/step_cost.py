"""Estimates what a step costs, so that a router can place prompts and size chunks by it."""

# Fewer prefill tokens than this say more about a step's fixed cost than about their own.
_MIN_PREFILL_TOKENS = 8
_STEP_WEIGHT = 0.1
# A chunk of this many tokens counts as much as all chunks before it.
_EVEN_WEIGHT_TOKENS = 256
# No sample counts for more than this times the average, so that a pod that was frozen does not look slow.
_MAX_SURPRISE = 4


class StepCost:
    """A step with one row takes `step` ms. Each further row adds `row`, and each prefill token `token`."""

    def __init__(self) -> None:
        self.step, self.row, self.token = _Average(), _Average(), _Average()

    def record(self, elapsed_ms: float, num_rows: int, num_prefill: int) -> None:
        """Each step revises the one term that it says most about, and takes the others as they stand."""
        rows_ms, floor_ms = self.row.value * max(0, num_rows - 1), elapsed_ms / 4
        if num_prefill >= _MIN_PREFILL_TOKENS:
            token_ms = max(elapsed_ms - self.step.value - rows_ms, floor_ms) / num_prefill
            self.token.add(token_ms, num_prefill / (num_prefill + _EVEN_WEIGHT_TOKENS))
        elif num_prefill:
            return
        elif num_rows > 1 and elapsed_ms > self.step.value:
            self.row.add((elapsed_ms - self.step.value) / (num_rows - 1), _STEP_WEIGHT)
        else:
            self.step.add(max(elapsed_ms - rows_ms, floor_ms), _STEP_WEIGHT)


class _Average:
    """A moving average. Its reported value moves only in steps of 10%, or every step would be news."""

    def __init__(self) -> None:
        self.value = self.reported = 0.0
        self._num_samples = 0

    def add(self, sample: float, weight: float) -> None:
        self._num_samples += 1
        sample = min(sample, _MAX_SURPRISE * self.value or sample)
        self.value += max(weight, 1 / self._num_samples) * (sample - self.value)
        if abs(self.value - self.reported) > 0.1 * self.reported:
            self.reported = self.value
