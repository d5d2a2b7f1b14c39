"""What a request has spent its time on. The live page, OpenTelemetry's spans and the debug log all show this.

| Phase    | Timed by    | Lasts                                                                       |
| prepare  | router      | From the arrival until the prompt is tokenized and checked                  |
| route    | router      | Until it is placed. The pod is the one that computes it, the note says why  |
| attempt  | router      | The whole stay on one decode pod. It ends after the four below, its parts   |
| queue    | either pod  | Until the pod has room for it, and turns to it                              |
| prefill  | either pod  | One forward with a chunk of the prompt                                      |
| transfer | decode pod  | From a prefill pod's last chunk until all pages have arrived                |
| decode   | router      | From the end of the prompt to the last token                                |
| failover | router      | As route, after an attempt has lost its pod                                 |
"""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kvrelay_core.request import Phase

PARTS_OF_AN_ATTEMPT = frozenset({"queue", "prefill", "transfer", "decode"})


class Timeline:
    """Times are by time.monotonic. Unless something will read it, it stays empty and pods time nothing."""

    def __init__(self) -> None:
        self.is_kept = False
        self.ended: list[Phase] = []
        self.on_end: Callable[[Phase], None] = lambda phase: None
        self._open: dict[str, Phase] = {}

    def begin(self, name: str, pod: str = "") -> None:
        if self.is_kept:
            self._open[name] = Phase(name, now := time.monotonic(), now, pod)

    def end(self, name: str, **details: Any) -> None:
        """Does nothing unless that phase is open. `details` are fields of Phase."""
        if phase := self._open.pop(name, None):
            self.add(replace(phase, end_s=time.monotonic(), **details))

    def add(self, phase: Phase) -> None:
        if self.is_kept:
            self.ended.append(phase)
            self.on_end(phase)

    def open(self) -> list[Phase]:
        """As if they ended now, so the innermost comes first."""
        now = time.monotonic()
        return [replace(phase, end_s=now) for phase in reversed(self._open.values())]
