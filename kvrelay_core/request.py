"""A request as pods see it, with every default filled in, and the limits that it must keep."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from kvrelay_core.api import TokenLogprobs
from kvrelay_core.errors import ContextLengthError, InvalidRequestError
from kvrelay_core.tiers import Peer

MAX_CHOICES = 128
MAX_TOP_LOGPROBS = 20
_MAX_SALT_LENGTH = 1024


@dataclass(frozen=True)
class SamplingParams:
    """The part of `Sampling` that a pod applies. End-of-sequence ids are among the stop ids."""

    max_tokens: int  # with 0, the request ends at its PromptReport
    min_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int = 0
    stop_token_ids: tuple[int, ...] = ()
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    n: int = 1
    grammar: str = ""  # in llguidance's Lark. A stop id may come only where it is complete
    cache_salt: str = ""
    priority: int = 0  # lower goes first
    routed_experts_prompt_start: int | None = None  # with None, the pod sends no routes
    has_fresh_seed: bool = False  # the client brought none, so it expects no particular tokens


@dataclass(frozen=True)
class ChunkPolicy:
    """The most prefill tokens in a forward that a router's requests are part of. 0 is no limit."""

    size: int
    # A decode pod sees a stream go live one step before the router can revise `size`. So that this step
    # is no stall, the pod itself keeps to the contended size beside decode rows.
    contended_size: int
    # Set while `size` has shrunk for a gap target. A prefill pod has no streams, and small chunks slow it.
    remote_size: int = 0

    def for_prefill_pods(self) -> "ChunkPolicy":
        return ChunkPolicy(self.remote_size, self.remote_size) if self.remote_size else self


@dataclass(frozen=True)
class ResumedChoice:
    """An open choice of a request that has run before, with the tokens that it has so far."""

    choice: int
    token_ids: tuple[int, ...]


@dataclass(frozen=True)
class Start:
    token_ids: tuple[int, ...]
    params: SamplingParams
    chunk_policy: ChunkPolicy
    prefill_pods: tuple[str, ...] = ()  # to try in turn. The decode pod computes whatever they don't bring
    resumed: tuple[ResumedChoice, ...] = ()  # if there are any, only these choices run
    timeout_s: float | None = None
    batch_id: str = ""  # the same for all prompts of one client request, which share one turn in a queue
    peer: Peer | None = None  # for whichever pod computes the prompt
    trace_id: str = ""  # for the pods' logs
    is_timed: bool = False  # the pods report its phases

    @property
    def known_tokens(self) -> tuple[int, ...]:
        """What there is to prefill: the prompt, and the first choice's answer so far."""
        return self.token_ids + (self.resumed[0].token_ids if self.resumed else ())


@dataclass(frozen=True)
class Command:
    """From a router to a decode pod. One action is set."""

    request_id: str
    start: Start | None = None
    chunk_policy: ChunkPolicy | None = None  # for all of this router's requests, as is a start's
    stop_choice: int | None = None
    release: bool | None = None  # every request's last command; it cancels whatever is left


@dataclass  # like Output, it is made for every token, and a frozen one takes five times as long
class Token:
    choice: int
    token_id: int
    logprobs: TokenLogprobs | None = None
    finish_reason: str | None = None
    drafted: int = field(default=0, compare=False)  # on a step's first token: the drafts that it verified
    accepted: bool = field(default=False, compare=False)  # it was one of them
    routes: bytes = b""  # those of the token before it, in the forward that chose this one


@dataclass(frozen=True)
class PromptRoutes:
    """The next bytes of the prompt's routed experts, [tokens, num_layers, top_k], without its last token's.

    At least one comes before the PromptReport, even if it is empty.
    """

    num_layers: int
    top_k: int
    expert_bytes: int  # each is an unsigned little-endian number
    data: bytes


@dataclass(frozen=True)
class Scores:
    """The log-probabilities of the next few prompt tokens."""

    logprobs: tuple[TokenLogprobs, ...]


@dataclass(frozen=True)
class PromptReport:
    """How the prompt was computed. It comes before the first token."""

    cached_tokens: int
    chunks: tuple[int, ...]
    transferred_tokens: int = 0
    remote: bool = False
    prefill_pod: str = ""  # the last one that brought anything
    cache_tier: str = ""  # the slowest that any cached token came from


@dataclass(frozen=True)
class Phase:
    """A stretch of a request's life. router_service/request/timeline.py lists the names.

    A pod counts the seconds from the request's arrival there, and whoever sent the request adds the time at
    which it did. So no two machines' clocks need to agree.
    """

    name: str
    start_s: float
    end_s: float
    pod: str = ""  # a pod leaves it empty, since only its caller knows its address
    tokens: int = 0
    note: str = ""
    failed: bool = False

    def shifted(self, seconds: float, pod: str = "") -> "Phase":
        """On another clock. `pod` is the one that reported it."""
        return replace(self, start_s=self.start_s + seconds, end_s=self.end_s + seconds, pod=self.pod or pod)


@dataclass(frozen=True)
class Failure:
    message: str
    invalid: bool = False  # the request's fault, not the pod's
    expired: bool = False


@dataclass
class Output:
    """From a decode pod to a router. One kind is set."""

    request_id: str
    token: Token | None = None
    scores: Scores | None = None
    prompt: PromptReport | None = None
    failure: Failure | None = None
    routes: PromptRoutes | None = None
    phase: Phase | None = None


def check_request(
    token_ids: Collection[int], params: SamplingParams, vocab_size: int, context_length: int
) -> None:
    """Raise InvalidRequestError unless a pod with these limits can run the request to its end."""
    if not token_ids:
        raise InvalidRequestError("prompt is empty; it needs at least 1 token")
    room = context_length - len(token_ids)
    if room < (least := 1 if params.max_tokens else 0):
        raise ContextLengthError(
            f"prompt has {len(token_ids)} tokens; the limit is {context_length - least}"
            + f", which leaves 1 for the answer in a context of {context_length}" * least
        )
    check_ids("prompt", token_ids, vocab_size)
    left = f" (a context of {context_length}, less {len(token_ids)} prompt tokens)"
    if not 0 <= params.max_tokens <= room:
        kind = ContextLengthError if params.max_tokens > room else InvalidRequestError
        raise kind(f"max_tokens must be from 0 to {room}{left}, not {params.max_tokens}")
    _check_range("min_tokens", params.min_tokens, 0, params.max_tokens, " (max_tokens)")
    routes_start = params.routed_experts_prompt_start or 0
    _check_range("routed_experts_prompt_start", routes_start, 0, len(token_ids), " (the prompt's tokens)")
    check_params(params, vocab_size)


def check_params(params: SamplingParams, vocab_size: int) -> None:
    """The checks that don't depend on the prompt."""
    _check_range("temperature", params.temperature, 0, 100)
    if not 0 <= params.top_k < 2**31:
        raise InvalidRequestError(f"top_k must be at least 0 (0 is off) and below 2**31, not {params.top_k}")
    _check_range("top_p", params.top_p, 0, 1)
    _check_range("min_p", params.min_p, 0, 1)
    _check_range("repetition_penalty", params.repetition_penalty, 0.01, 100)
    _check_range("presence_penalty", params.presence_penalty, -2, 2)
    _check_range("frequency_penalty", params.frequency_penalty, -2, 2)
    _check_range("logprobs", params.logprobs or 0, 0, min(MAX_TOP_LOGPROBS, vocab_size))
    _check_range("prompt_logprobs", params.prompt_logprobs or 0, 0, min(MAX_TOP_LOGPROBS, vocab_size))
    _check_range("n", params.n, 1, MAX_CHOICES)
    _check_range("seed", params.seed, -(2**63), 2**63 - 1)
    _check_range("priority", params.priority, -(2**31), 2**31 - 1)
    _check_range("cache_salt", len(params.cache_salt), 0, _MAX_SALT_LENGTH, " characters long")
    check_ids("stop_token_ids", params.stop_token_ids, vocab_size)
    check_ids("logit_bias", params.logit_bias, vocab_size)
    for token_id, bias in params.logit_bias.items():
        _check_range(f"logit_bias[{token_id}]", bias, -100, 100)
    if params.min_tokens and len(set(params.stop_token_ids)) == vocab_size:
        raise InvalidRequestError("stop_token_ids must leave at least 1 token for min_tokens to choose")


def _check_range(name: str, value: float, low: float, high: float, reason: str = "") -> None:
    if not low <= value <= high:  # true of NaN too
        raise InvalidRequestError(f"{name} must be from {low} to {high}{reason}, not {value}")


def check_ids(name: str, token_ids: Collection[int], vocab_size: int) -> None:
    for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
        if not 0 <= token_id < vocab_size:
            raise InvalidRequestError(
                f"{name} has token id {token_id}; the vocabulary's ids are from 0 to {vocab_size - 1}"
            )
