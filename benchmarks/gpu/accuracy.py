"""Records whether what the pods answered is what transformers computes."""

from collections.abc import Mapping, Sequence
from typing import Any

from benchmarks.gpu.logprobs import Scored, error_of_a_lost_state, error_of_wrong_pages, judge
from benchmarks.gpu.results import Recorder, Verdict


def record_accuracy(
    record: Recorder, model: Any, groups: Mapping[str, Sequence[Scored]], *, has_state: bool = False
) -> None:
    """A group's error is that of its worst sequence. The model is left in float32."""
    if not groups:
        record.add("Log-probabilities", "no pod has answered", verdict="not run")
        return
    sequences = [each for group in groups.values() for each in group]
    judgement = judge(model, sequences)
    limit, errors = judgement.limit, iter(judgement.errors)
    record.add("Error of transformers itself, from rounding", f"{judgement.rounding:.4f}")
    for name, group in groups.items():
        error = max(next(errors) for _ in group)
        verdict: Verdict = "met" if error <= limit else "FAILED"
        record.add(f"Error in {name}", f"{error:.4f}", f"at most {limit:.4f}", verdict)
    # Random weights might pay so little attention to the prompt that any pages, or any state, would pass.
    longest = max(sequences, key=lambda each: len(each.context))
    controls = {"wrong pages": error_of_wrong_pages} | (
        {"a lost state": error_of_a_lost_state} if has_state else {}
    )
    for fault, measure in controls.items():
        control = measure(model, longest)
        verdict = "met" if control > limit else "FAILED"
        record.add(f"Error that {fault} would give", f"{control:.4f}", f"above {limit:.4f}", verdict)
