"""A request's run on one decode pod. After a failover, the request gets a new attempt."""

import asyncio
import time
from collections.abc import Callable

from kvrelay_core.request import Command, Failure, Output, Start
from router_service.fleet.links import DecodeStream, Loss
from router_service.fleet.placement import Placement
from router_service.request.timeline import Timeline

# A request whose client is this far behind leaves its pod, and is resumed once the client has caught up.
MAX_UNREAD_OUTPUTS = 4096
_CHOICES_PER_ALLOWANCE = 8  # the limit above is for this many choices, and grows with more
_MAX_BATCH = 64  # outputs that are read at once, which bounds one request's turn on the event loop


class Attempt:
    """All that a request holds in the registry and on its pods is taken here, and given back by `close`.

    `on_progress` is called once the prompt is computed, once the first token has come, and on closing.
    """

    def __init__(
        self,
        attempt_id: str,
        placement: Placement,
        stream: DecodeStream,
        start: Start,
        timeline: Timeline,
        on_progress: Callable[["Attempt"], None],
    ) -> None:
        self.id = attempt_id
        self.placement = placement
        self.closed = False
        self.in_prompt = True
        self.loss: Loss | None = None
        self.failure: Failure | None = None
        self._max_unread = MAX_UNREAD_OUTPUTS * -(-start.params.n // _CHOICES_PER_ALLOWANCE)
        self._num_tokens = 0
        self._timeline = timeline
        self._stream = stream
        self._on_progress = on_progress
        self._unread: list[Output] = []
        self._loop = asyncio.get_running_loop()
        self._wakeup: asyncio.Future[None] | None = None  # while the reader waits for an output
        placement.decode.assign(attempt_id, 0 if placement.prefill else placement.num_prefill)
        if placement.prefill:
            placement.prefill.assign(attempt_id, placement.num_prefill)
        timeline.begin("attempt", placement.decode.address)
        self._sent_at = time.monotonic()
        stream.start(attempt_id, start, self._hear)

    @property
    def has_token(self) -> bool:
        return self._num_tokens > 0

    async def next_outputs(self) -> list[Output]:
        """The outputs that have arrived. Empty once the attempt is closed and all of them are read."""
        self._wakeup = wakeup = self._loop.create_future()
        if self._unread or self.closed:
            self._wake_reader()  # it still waits for its turn
        await wakeup
        outputs = self._unread[:_MAX_BATCH]
        del self._unread[:_MAX_BATCH]
        return outputs

    def stop_choice(self, choice: int) -> None:
        if not self.closed:
            self._stream.send(Command(self.id, stop_choice=choice))

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._stream.release(self.id)
            self.placement.decode.unassign(self.id)
            self._wake_reader()
            self._end_prompt()
            self._timeline.end("decode", tokens=self._num_tokens)
            self._timeline.end(
                "attempt", note=self.loss.reason if self.loss else "", failed=bool(self.loss or self.failure)
            )

    def _hear(self, news: Output | Loss) -> None:
        if isinstance(news, Loss):
            self.loss = news
            self.close()
            return
        if news.failure:
            self.failure = news.failure
            self.close()
            return
        if news.phase:
            self._timeline.add(news.phase.shifted(self._sent_at, self.placement.decode.address))
            return
        self._unread.append(news)
        self._wake_reader()
        if news.prompt:
            self.placement.decode.streaming.add(self.id)
            self._end_prompt()
            self._timeline.begin("decode", self.placement.decode.address)
        elif news.token:
            self._num_tokens += 1
            if self._num_tokens == 1:
                self._on_progress(self)
        # A slow client loses its pod only after the first token. Any earlier, the prompt would start over.
        if self._num_tokens and len(self._unread) >= self._max_unread:
            self.close()

    def _wake_reader(self) -> None:
        if self._wakeup:
            self._stream.wakeups.add(self._wakeup)
            self._wakeup = None

    def _end_prompt(self) -> None:
        if self.in_prompt and self.placement.prefill:
            self.placement.prefill.unassign(self.id)
        self.in_prompt = False
        self._on_progress(self)
