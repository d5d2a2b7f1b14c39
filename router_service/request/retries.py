"""Decides whether a request that has lost its pod runs again, and whether it may be what kills them."""

from kvrelay_core.errors import GenerationError
from router_service.fleet.links import Loss

MAX_LOSSES_IN_A_ROW = 4  # with no new token in between
MAX_LOSSES = 16
_SUSPECT_AFTER = 2


class Retries:
    """Counts the pods that one request has lost.

    A request that crashes a pod also fails the others on it, so suspects are retried one at a time.
    A request that produces a token is no longer suspected of crashing pods.
    """

    def __init__(self) -> None:
        self._in_a_row = self._in_all = 0

    @property
    def is_suspect(self) -> bool:
        return self._in_a_row >= _SUSPECT_AFTER

    def record(self, loss: Loss | None, *, had_token: bool) -> None:
        """Count an attempt that ended early. Raises GenerationError if the request may not run again."""
        if had_token:
            self._in_a_row = 0
        if loss is None or loss.orderly:
            return
        self._in_a_row += 1
        self._in_all += 1
        if self._in_a_row >= MAX_LOSSES_IN_A_ROW or self._in_all >= MAX_LOSSES:
            raise GenerationError(
                f"gave up on a request that was on {self._in_all} pods as they failed; last, it {loss.reason}"
            )
