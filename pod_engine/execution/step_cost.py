"""Estimates what a step costs, so that a router can size chunks to a latency target."""

# Fewer prefill tokens than this say more about a step's fixed cost than about their own.
_MIN_PREFILL_TOKENS = 8


class StepCost:
    """A step takes about `decode_step_ms`, plus `prefill_token_ms` for each prefill token."""

    def __init__(self) -> None:
        self._decode = _Average(weight=0.1)
        self._prefill = _Average(weight=0.5)  # a token costs more the further into a prompt it is

    @property
    def decode_step_ms(self) -> float:
        return self._decode.reported

    @property
    def prefill_token_ms(self) -> float:
        return self._prefill.reported

    def record(self, elapsed_ms: float, num_prefill: int) -> None:
        if num_prefill == 0:
            self._decode.add(elapsed_ms)
        elif num_prefill >= _MIN_PREFILL_TOKENS:
            self._prefill.add(max(elapsed_ms - self.decode_step_ms, elapsed_ms / 4) / num_prefill)


class _Average:
    """A moving average. Its reported value moves only in steps of 10%, or every step would be news."""

    def __init__(self, weight: float) -> None:
        self.reported = 0.0
        self._weight = weight
        self._value: float | None = None

    def add(self, sample: float) -> None:
        self._value = sample if self._value is None else self._value + self._weight * (sample - self._value)
        if abs(self._value - self.reported) > 0.1 * self.reported:
            self.reported = self._value
