"""Judges the log-probabilities that kvrelay gave by transformers' for the same tokens.

The reference is transformers in float32. An error is a sequence's mean distance from it, as a share of the
spread of a position's log-probabilities, so unrelated numbers give more than 1. What rounding alone does to
a model is found by running transformers in the served dtype too.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from kvrelay_core.api import TokenLogprobs

_MIN_LIMIT, _MAX_LIMIT = 0.002, 0.25
_TIMES_ROUNDING = 3


@dataclass(frozen=True)
class Scored:
    context: Sequence[int]  # the tokens before the first entry's
    entries: Sequence[TokenLogprobs]  # one for each later token, with its likeliest alternatives


@dataclass(frozen=True)
class Judgement:
    errors: list[float]  # of each sequence
    limit: float
    rounding: float  # the worst error of transformers itself in the served dtype


def judge(model: Any, sequences: Sequence[Scored]) -> Judgement:
    """`model` is transformers', in the served dtype. It is left in float32."""
    rounded = [_score(model, each)[0] for each in sequences]
    model.float()
    errors, roundings = [], []
    for each, own_rounded in zip(sequences, rounded, strict=True):
        exact, spread = _score(model, each)
        ours = torch.tensor([(entry.logprob, *entry.top_logprobs) for entry in each.entries])
        errors.append(_error(ours, exact, spread))
        roundings.append(_error(own_rounded, exact, spread))
    rounding = max(roundings)
    return Judgement(errors, min(max(_TIMES_ROUNDING * rounding, _MIN_LIMIT), _MAX_LIMIT), rounding)


def error_of_wrong_pages(model: Any, scored: Scored) -> float:
    """What transformers itself shows if the first half of the context is other tokens."""
    half = len(scored.context) // 2
    others = [(token + 1) % model.config.vocab_size for token in scored.context[:half]]
    wrong, _ = _score(model, replace(scored, context=[*others, *scored.context[half:]]))
    return _error(wrong, *_score(model, scored))


def error_of_a_lost_state(model: Any, scored: Scored) -> float:
    """What transformers itself shows if the first layer's recurrent state is zeros where a transfer ends."""
    *sent, last = scored.context
    with torch.no_grad():
        cache = model(torch.tensor([sent], device=model.device), use_cache=True).past_key_values
        for state in filter(torch.is_tensor, tree_leaves(cache.layers[0].recurrent_states)):
            state.zero_()
        rows = [
            model(torch.tensor([[token]], device=model.device), past_key_values=cache, use_cache=True).logits[
                0
            ]
            for token in (last, *(entry.token_id for entry in scored.entries[:-1]))
        ]
    return _error(_named_logprobs(torch.cat(rows), scored)[0], *_score(model, scored))


def _score(model: Any, scored: Scored) -> tuple[Tensor, float]:
    tokens = [*scored.context, *(entry.token_id for entry in scored.entries[:-1])]
    with torch.no_grad():
        logits = model(torch.tensor([tokens], device=model.device)).logits[0, len(scored.context) - 1 :]
    return _named_logprobs(logits, scored)


def _named_logprobs(logits: Tensor, scored: Scored) -> tuple[Tensor, float]:
    """Of the tokens that the entries name, and the spread over the vocabulary."""
    named = torch.tensor([(entry.token_id, *entry.top_token_ids) for entry in scored.entries])
    logprobs = logits.float().log_softmax(1)
    return logprobs.gather(1, named.to(logits.device)).cpu(), float(logprobs.std(1).mean())


def _error(given: Tensor, exact: Tensor, spread: float) -> float:
    """A NaN counts as infinite, because it would slip through a comparison or a `max`."""
    return float(((given - exact).abs().mean() / spread).nan_to_num(nan=torch.inf, posinf=torch.inf))
