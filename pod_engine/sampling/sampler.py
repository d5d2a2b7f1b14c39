"""Applies each sequence's sampling parameters to its row of logits, and draws its next token."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from hashlib import blake2b

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from kvrelay_core.api import TokenLogprobs
from kvrelay_kernels.interface import Backend
from kvrelay_kernels.race import race_draw
from pod_engine.scheduler.sequence import Sequence

Row = tuple[Sequence, list[int]]  # the logits after a sequence and some drafts
Draw = tuple[int, TokenLogprobs | None]  # the token is -1 where the logits give no distribution
PendingScores = Callable[[], list[TokenLogprobs]]


def sample(
    backend: Backend, logits: Tensor, rows: list[Row], *, races: bool = False
) -> Callable[[], list[Draw]]:
    """Overwrites `logits`. Call the result once the back end has waited.

    With `races`, requests that brought no seed draw as in race.py, which a drafter can follow far better.
    """
    params = [sequence.job.params for sequence, _ in rows]
    scored = [row for row, own in enumerate(params) if own.logprobs is not None]
    raw_logits = backend.pick_rows(logits, scored) if scored else None
    _adjust(backend, logits, rows, uses_grammars=True)
    token_ids = _draw(backend, logits, rows, races=races)
    if raw_logits is None:
        return lambda: [(token_id, None) for token_id in token_ids.tolist()]
    chosen = backend.pick_rows(token_ids[:, None], scored)[:, 0]
    scores = score(backend, raw_logits, chosen, [params[row].logprobs or 0 for row in scored])

    def collect() -> list[Draw]:
        by_row = dict(zip(scored, scores(), strict=True))
        return [(token_id, by_row.get(row)) for row, token_id in enumerate(token_ids.tolist())]

    return collect


def guess(backend: Backend, logits: Tensor, rows: list[Row]) -> Callable[[], list[tuple[int, float]]]:
    """For a drafter: the tokens that the same edits and randomness give, each with its probability."""
    _adjust(backend, logits, rows, uses_grammars=False)
    token_ids = _draw(backend, logits, rows, races=True)
    _, logprobs = backend.score(logits, token_ids, 0)
    return lambda: list(zip(token_ids.tolist(), np.exp(logprobs.numpy()[:, 0]).tolist(), strict=True))


def score(
    backend: Backend, logits: Tensor, token_ids: Tensor | list[int], num_top: list[int]
) -> PendingScores:
    """Each row's log-probability of the given token, with so many alternatives."""
    all_ids, all_values = backend.score(logits, token_ids, max(num_top))
    return lambda: [
        TokenLogprobs(
            token_id=ids[0],
            logprob=values[0],
            top_token_ids=tuple(ids[1 : 1 + count]),
            top_logprobs=tuple(values[1 : 1 + count]),
        )
        for ids, values, count in zip(all_ids.tolist(), all_values.tolist(), num_top, strict=True)
    ]


def uniform(seed: int, choice: int, position: int) -> float:
    """A draw from [0, 1) that has no state, so it is the same on any pod and after preemption."""
    digest = blake2b(struct.pack("<qqq", seed, choice, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


def _draw(backend: Backend, logits: Tensor, rows: list[Row], *, races: bool) -> Tensor:
    settings = []
    for sequence, drafts in rows:
        own, position = sequence.job.params, len(sequence.token_ids) + len(drafts)
        temperature = own.temperature if own.top_p else 0  # a top_p of 0 keeps only the likeliest token
        draw = uniform(own.seed, sequence.choice, position) if temperature else 0
        if races and own.has_fresh_seed:
            draw = race_draw(int(draw * 2**32))
        settings.append((temperature, own.top_k, own.top_p, own.min_p, draw))
    return backend.sample(logits, np.array(settings, np.float64))


def _adjust(backend: Backend, logits: Tensor, rows: list[Row], *, uses_grammars: bool) -> None:
    """Each kind of edit is one call for all rows, and the kinds apply in this order."""
    biases, repeats, counted, stops = kinds = [list[_Edit]() for _ in range(4)]
    allowed = {}
    for row, (sequence, drafts) in enumerate(rows):
        params, num_generated = sequence.job.params, sequence.num_generated + len(drafts)
        if params.logit_bias:
            biases.append(_Edit(row, list(params.logit_bias), addends=list(params.logit_bias.values())))
        if params.repetition_penalty != 1:
            repeats.append(_Edit(row, sequence.token_ids + drafts, penalty=params.repetition_penalty))
        if (params.presence_penalty or params.frequency_penalty) and num_generated:
            seen, counts = np.unique(
                sequence.token_ids[len(sequence.job.prompt) :] + drafts, return_counts=True
            )
            counted.append(
                _Edit(row, seen, addends=-params.presence_penalty - params.frequency_penalty * counts)
            )
        if sequence.matcher and uses_grammars:
            allowed[row] = sequence.matcher.allowed(len(drafts), logits.shape[1])
        elif num_generated < params.min_tokens and params.stop_token_ids:
            stops.append(_Edit(row, params.stop_token_ids, addends=-np.inf))
    for edits in filter(None, kinds):
        cells = [edit.row * logits.shape[1] + np.asarray(edit.token_ids, np.int64) for edit in edits]
        changes = [np.empty((2, len(own)), np.float32) for own in cells]
        for own, edit in zip(changes, edits, strict=True):
            own[0], own[1] = edit.penalty, edit.addends
        backend.edit(logits, np.concatenate(cells), np.concatenate(changes, axis=1))
    if allowed:
        backend.forbid(logits, allowed)


@dataclass(frozen=True)
class _Edit:
    row: int
    token_ids: ArrayLike
    penalty: float = 1.0
    addends: ArrayLike = 0.0
