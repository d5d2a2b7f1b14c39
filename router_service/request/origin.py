"""A client's call to the router: how it came in, and what has become of it."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from kvrelay_core.logs import about
from router_service.request.answer import Answer

_MAX_CLIENT_ID_LENGTH = 200


@dataclass(frozen=True)
class Refusal:
    """What may be recorded of one. Its message may not, because it can quote the prompt."""

    status: int | str  # HTTP's number, or gRPC's name
    field: str | None = None


@dataclass
class Origin:
    api: str  # "grpc", "openai", "anthropic" or "vllm"
    client_id: str = ""  # the client's own name for it
    deadline: float | None = None  # by time.monotonic
    arrival: float = field(default_factory=time.monotonic)
    request_id: str = ""  # what its reply calls it, if it is refused
    route: str = ""  # a path, or a gRPC method
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    # Its API's answer to an error, or None if the error is no refusal.
    as_refusal: Callable[[Exception], Refusal | None] = lambda error: None
    trace_id: str = ""
    wants_timeline: bool = False

    answers: list[Answer] = field(default_factory=list)  # those that have started, one for each prompt
    refusal: Refusal | None = None
    failure: str = ""  # the first outcome other than "finished"
    first_token_s: float | None = None  # since the arrival

    def about(self, request_id: str, **fields: object) -> dict[str, Any]:
        """The `extra` of a log call."""
        client_id = self.client_id[:_MAX_CLIENT_ID_LENGTH]
        return about(request_id, trace_id=self.trace_id, client_id=client_id, api=self.api, **fields)
