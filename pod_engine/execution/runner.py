"""Carries out a plan: runs the model, scores, samples and verifies drafts."""

from collections.abc import Callable, Sequence

from torch import Tensor

from kvrelay_kernels.interface import Backend
from pod_engine.drafting.model_drafter import ModelDrafter
from pod_engine.execution.forward import Forward
from pod_engine.models.context import ForwardContext
from pod_engine.models.side_input import SideInputError
from pod_engine.sampling import sampler
from pod_engine.sampling.masks import fetch_masks
from pod_engine.scheduler.plan import Plan, Span, SpanResult

# A row of logits is as long as the vocabulary, so a prompt is scored a slice at a time.
_SCORE_ROWS = 64


class Runner:
    def __init__(
        self, forward: Forward, backend: Backend, context: ForwardContext, drafter: ModelDrafter | None = None
    ) -> None:
        self.forward = forward
        self.context = context
        self.drafter = drafter
        self._backend = backend

    def prepare(self, plan: Plan) -> None:
        self.forward.prepare(plan.spans + self.drafter.replays(plan.spans) if self.drafter else plan.spans)

    def run(self, plan: Plan) -> list[SpanResult]:
        self.prepare(plan)
        try:
            hidden = self.launch(plan)
        except SideInputError as error:
            return [SpanResult(failure=str(error)) for _ in plan.spans]
        return self.choose_tokens(plan, hidden)()

    def run_padding(self, num_rows: int) -> None:
        """A step that belongs to no request."""
        self.forward.prepare([], [1] * num_rows)
        self.forward.logits(self.forward.launch()[:1])
        self._finish()

    def launch(self, plan: Plan, token_ids: Sequence[int] = ()) -> Tensor:
        """The forward must have been prepared for this plan."""
        for copy in plan.copies:
            self.forward.copy_slots(*copy)
        needs_logits = any(span.decodes or span.scored_positions for span in plan.spans)
        return self.forward.launch(token_ids, stores_only=not (needs_logits or self.context.hidden_rows))

    def choose_tokens(self, plan: Plan, hidden: Tensor) -> Callable[[], list[SpanResult]]:
        """Start to score and to sample. The function returned has the step's only wait for the device.

        Every row draws its token as if the drafts before it were right. They are, if they were drawn.
        """
        scores, rows, picked, row = [], list[sampler.Row](), list[int](), 0
        for span in plan.spans:
            scores.append(self._score(span, hidden[row:]) if span.num_prefill else [])
            row += span.end - span.start
            if span.decodes:
                rows += [(span.sequence, span.drafts[:count]) for count in range(len(span.drafts) + 1)]
                picked += range(row - len(span.drafts) - 1, row)
        draws: Callable[[], list[sampler.Draw]] = list
        if rows:
            are_first = picked[-1] == len(picked) - 1
            hidden = hidden[: len(picked)] if are_first else self._backend.pick_rows(hidden, picked)
            logits = self.forward.logits(hidden)
            fetch_masks(plan.spans)
            draws = sampler.sample(self._backend, logits, rows, races=bool(self.drafter))

        def collect() -> list[SpanResult]:
            try:
                faults = self._finish()
            except SideInputError as error:
                return [SpanResult(failure=str(error)) for _ in plan.spans]
            results = _verify(plan.spans, draws(), faults)
            for result, slices in zip(results, scores, strict=True):
                if slices and not result.failure:
                    result.scores = tuple(entry for entries in slices for entry in entries())
            if self.drafter:
                self.drafter.follow(plan.spans, results)
            return results

        return collect

    def _finish(self) -> dict[int, str]:
        """Return the rows for which the side input had nothing sound."""
        self.forward.finish()
        return self.context.side_input.finish()

    def _score(self, span: Span, hidden: Tensor) -> list[sampler.PendingScores]:
        job, positions, slices = span.sequence.job, span.scored_positions, []
        for start in positions[::_SCORE_ROWS]:
            end = min(start + _SCORE_ROWS, positions.stop)
            logits = self.forward.logits(hidden[start - span.start : end - span.start])
            num_top = [job.params.prompt_logprobs or 0] * (end - start)
            slices.append(
                sampler.score(self._backend, logits, list(job.prompt[start + 1 : end + 1]), num_top)
            )
        return slices


def _verify(spans: list[Span], draws: list[sampler.Draw], faults: dict[int, str]) -> list[SpanResult]:
    results, row, draw = [], 0, 0
    for span in spans:
        results.append(result := SpanResult())
        first_draft, end = row + span.drafts_start - span.start, row + span.end - span.start
        # A draft that meets a bad table row is only cut off. If it was right, the next step fails.
        sound_end = min((at for at in faults if row <= at < end), default=end) if faults else end
        if sound_end < first_draft:
            result.failure = faults[sound_end]
        elif span.lacks_mask:
            result.lacks_mask = True
        elif span.decodes:
            for index, (token_id, logprobs) in enumerate(draws[draw : draw + 1 + sound_end - first_draft]):
                if token_id < 0:
                    break
                result.tokens.append((token_id, logprobs))
                if span.drafts[index : index + 1] != [token_id]:
                    break
            if not result.tokens:
                result.failure = "the model's logits are NaN or infinite"
        row, draw = end, draw + span.decodes + len(span.drafts)
    return results
