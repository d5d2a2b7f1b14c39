"""Carries out a plan: builds the batch, runs the model, scores and samples."""

import torch
from torch import Tensor

from kvrelay_core.api import TokenLogprobs
from kvrelay_kernels.interface import Backend, KVPool
from kvrelay_kernels.memory import lazy_zeros
from pod_engine import sampler
from pod_engine.batch import BatchBuilder
from pod_engine.cache.request_table import RequestTable
from pod_engine.models.llama import Llama
from pod_engine.scheduler.plan import Plan, Span, SpanResult

# A row of logits is as long as the vocabulary, so a prompt is scored a slice at a time.
_SCORE_ROWS = 64


class Runner:
    def __init__(self, model: Llama, backend: Backend, pool: KVPool, table: RequestTable) -> None:
        self.pool = pool
        self._backend = backend
        self._builder = builder = BatchBuilder(table)
        self._forward = backend.compile(lambda ops: model.forward(ops, builder.batch, pool), builder.max_rows)
        # The head is a recording of its own, because most rows of a chunk need no logits.
        max_picked = max(table.num_rows, _SCORE_ROWS)
        self._picked = picked = lazy_zeros((max_picked, model.hidden_size), torch.float32)
        self._head = backend.compile(lambda ops: model.logits(ops, picked), max_picked)

    def run(self, plan: Plan) -> list[SpanResult]:
        for source, target in plan.copies:
            self.pool.write(target, self.pool.read(source))
        needs_logits = any(span.decodes or span.scored_positions for span in plan.spans)
        hidden = self._forward(self._builder.build(plan.spans), stores_only=not needs_logits)

        results = [SpanResult() for _ in plan.spans]
        decoding, last_rows, row = [], [], 0
        for span, result in zip(plan.spans, results, strict=True):
            if span.num_prefill:
                result.scores = self._score(span, hidden[row:])
            row += span.end - span.start
            if span.decodes:
                decoding.append((span.sequence, result))
                last_rows.append(row - 1)
        if decoding:
            logits = self._logits(hidden if len(last_rows) == len(hidden) else hidden[last_rows])
            tokens = sampler.sample(self._backend, logits, [sequence for sequence, _ in decoding])
            for (_, result), token in zip(decoding, tokens, strict=True):
                result.token_id, result.logprobs = token
        return results

    def run_padding(self, num_rows: int) -> None:
        """A step that belongs to no request."""
        self._logits(self._forward(self._builder.build([], num_rows))[:1])

    def _score(self, span: Span, hidden: Tensor) -> tuple[TokenLogprobs, ...]:
        job, positions = span.sequence.job, span.scored_positions
        scores = []
        for start in positions[::_SCORE_ROWS]:
            end = min(start + _SCORE_ROWS, positions.stop)
            logits = self._logits(hidden[start - span.start : end - span.start])
            num_top = [job.rules.prompt_logprobs or 0] * (end - start)
            scores += sampler.score(self._backend, logits, list(job.prompt[start + 1 : end + 1]), num_top)
        return tuple(scores)

    def _logits(self, hidden: Tensor) -> Tensor:
        self._picked[: len(hidden)] = hidden
        return self._head(len(hidden))
