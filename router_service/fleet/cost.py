"""Predicts what each way to run a prompt would cost, from the times that pods have measured."""

import math
from dataclasses import dataclass

from kvrelay_core.report import Load
from kvrelay_core.settings import RouterSettings
from router_service.fleet.chunk_policy import IDLE_CHUNK, choose_chunk_policy

# So few tokens are not worth a transfer, unless their decode pod is busy.
SHORT_PROMPT_TOKENS = 64
# A delay to one live stream counts so much beside the same delay to a first token.
_STREAM_DELAY_WEIGHT = 0.5
# Without --itl-target-ms, a gap may be as long as so many steps of one row.
_DEFAULT_GAP_STEPS = 5


@dataclass(frozen=True)
class Candidate:
    """A pod, as one prompt would find it."""

    load: Load
    num_uncached: int  # the prompt's tokens that it neither has nor is computing
    backlog_tokens: int = 0
    num_sequences: int = 0
    num_streams: int = 0  # those of them that decode
    shares_cores: bool = False
    # The tokens that a cache tier would bring if it computed the prompt. They are not among the uncached.
    num_restored: int = 0
    restore_ms: float = 0.0


@dataclass(frozen=True)
class Prediction:
    first_token_ms: float
    work_ms: float  # the pod's time that it takes, weighted by the streams that wait for it
    keeps_gap: bool = True  # of the decode pod's other streams


def gap_target_ms(settings: RouterSettings, decode: Load) -> float:
    return settings.itl_target_ms or _DEFAULT_GAP_STEPS * decode.decode_step_ms


def harmless_tokens(settings: RouterSettings, decode: Load) -> float:
    """The most prefill tokens that a decode pod can have to compute, and keep its streams' gap target."""
    spare_ms = gap_target_ms(settings, decode) - decode.step_ms(decode.running)
    affordable = spare_ms / decode.prefill_token_ms if decode.prefill_token_ms else 0
    if settings.itl_target_ms is None or not decode.prefill_token_ms:
        affordable = max(affordable, SHORT_PROMPT_TOKENS)
    return math.inf if chunk_size(settings, decode, contended=True) <= affordable else affordable


def chunk_size(settings: RouterSettings, decode: Load, *, contended: bool) -> float:
    return choose_chunk_policy(settings, decode, contended=contended).size or math.inf


def remote_chunk_size(settings: RouterSettings, decode: Load, *, contended: bool) -> float:
    return choose_chunk_policy(settings, decode, contended=contended).for_prefill_pods().size or math.inf


def prefill_ms(load: Load, num_tokens: float, chunk: float, num_rows: float = 0) -> float:
    """Each chunk is a step, which carries `num_rows` decode rows too."""
    num_steps = max(1, math.ceil(num_tokens / chunk)) if num_tokens else 0
    return num_tokens * load.prefill_token_ms + num_steps * load.step_ms(num_rows)


def predict_local(settings: RouterSettings, decode: Candidate) -> Prediction:
    load, num_rows = decode.load, decode.num_streams
    chunk = chunk_size(settings, load, contended=bool(num_rows))
    num_tokens = decode.backlog_tokens + decode.num_uncached
    # Prompts that don't fit in one forward stall each other's answers.
    has_streams = num_rows or (decode.num_sequences and num_tokens > IDLE_CHUNK)
    return Prediction(
        first_token_ms=_half_step_ms(decode)
        + decode.restore_ms
        + prefill_ms(load, _tokens_ahead(decode, chunk) + decode.num_uncached, chunk, num_rows),
        work_ms=decode.num_uncached * load.prefill_token_ms * (1 + _STREAM_DELAY_WEIGHT * num_rows),
        keeps_gap=not has_streams or num_tokens <= harmless_tokens(settings, load),
    )


def predict_remote(settings: RouterSettings, decode: Candidate, prefill: Candidate) -> Prediction:
    """The decode pod has two turns: it reserves the pages, and it computes the last token."""
    load, chunk = prefill.load, remote_chunk_size(settings, decode.load, contended=bool(decode.num_streams))
    # Pages travel while the next chunk computes, so a quick link delays only the last chunk's.
    compute_ms = prefill.restore_ms + prefill_ms(
        load, _tokens_ahead(prefill, chunk) + prefill.num_uncached, chunk
    )
    num_sent = decode.num_uncached + decode.num_restored
    arrival_ms = max(
        compute_ms + min(num_sent, chunk) * load.transfer_token_ms, num_sent * load.transfer_token_ms
    )
    own_chunk = chunk_size(settings, decode.load, contended=bool(decode.num_streams))
    own_chunk_ms = min(decode.backlog_tokens, own_chunk) * decode.load.prefill_token_ms
    return Prediction(
        first_token_ms=2 * _half_step_ms(decode)
        + max(own_chunk_ms / 2 + arrival_ms, own_chunk_ms)
        + decode.load.step_ms(decode.num_streams + 1),
        work_ms=prefill.num_uncached * load.prefill_token_ms,
    )


def _half_step_ms(decode: Candidate) -> float:
    """The mean wait for a running decode step to end."""
    return decode.load.step_ms(decode.num_streams) / 2 if decode.num_streams else 0


def _tokens_ahead(pod: Candidate, chunk: float) -> float:
    """Short prompts go first, so past the running chunk none delays this one by more than its length."""
    num_prompts = max(1, pod.num_sequences - pod.num_streams)
    return min(pod.backlog_tokens, chunk + num_prompts * pod.num_uncached)
