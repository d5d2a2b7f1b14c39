"""The figures of a workload, and the JSON file that holds a run's."""

import itertools
import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

import pydantic

from kvrelay.bench.targets import Record
from kvrelay_core.errors import SetupError


@dataclass(frozen=True)
class Targets:
    """A request counts towards goodput if it meets both."""

    first_token_ms: float = 2000
    gap_ms: float = 200  # for its own p99


@dataclass(frozen=True)
class Spread:
    mean: float
    p50: float
    p99: float
    max: float


@dataclass(frozen=True)
class Result:
    workload: str
    rate: float | None
    requests: int
    failed: int
    first_error: str | None
    seconds: float  # from the first send to the last token
    prompt_tokens: int
    output_tokens: int
    first_token_ms: Spread | None
    gap_ms: Spread | None
    prompt_tokens_per_s: float  # until the last first token
    output_tokens_per_s: float
    stream_tokens_per_s: float | None  # of one stream after its first token
    goodput_per_s: float

    @property
    def title(self) -> str:
        return self.workload if self.rate is None else f"{self.workload} {self.rate:g}/s"


@dataclass(frozen=True)
class Run:
    __pydantic_config__ = pydantic.ConfigDict(extra="forbid")

    label: str
    model: str
    targets: Targets
    results: list[Result]
    format: Literal[1] = 1

    def save(self, path: Path) -> None:
        try:
            path.write_text(json.dumps(asdict(self), indent=1) + "\n")
        except OSError as error:
            raise SetupError(f"cannot write {path} (--json): {error.strerror}") from None


def load_run(path: Path) -> Run:
    try:
        return pydantic.TypeAdapter(Run).validate_python(json.loads(path.read_bytes()))
    except OSError as error:
        raise SetupError(f"cannot read {path} (--compare): {error.strerror}") from None
    except pydantic.ValidationError as errors:
        problem = errors.errors()[0]
        reason = f"{'.'.join(map(str, problem['loc'])) or 'the top level'}: {problem['msg']}"
    except ValueError as error:
        reason = str(error)
    raise SetupError(f"{path} (--compare) is not what `kvrelay bench --json` writes: {reason}")


def summarize(
    workload: str,
    rate: float | None,
    records: Sequence[Record],
    targets: Targets,
    beside: Sequence[Record] = (),
) -> Result:
    """With streams `beside` the requests, the gaps and the output are theirs, while the requests ran."""
    good, live = ([record for record in each if not record.error] for each in (records, beside))
    start = min(record.sent for record in records)
    end = max((record.arrivals[-1] for record in good), default=start)
    prompts_end = max((record.arrivals[0] for record in good), default=start)
    first_token_ms = [1000 * (record.arrivals[0] - record.sent) for record in good]
    gaps_ms = [_gaps_ms(record, start, end) for record in (live if beside else good)]
    if beside:
        num_output = sum(start < arrival <= end for record in live for arrival in record.arrivals)
        stream_rate = _per(num_output / max(1, len(live)), end - start)
        own_gaps = [list(itertools.chain(*gaps_ms))] * len(good)
    else:
        num_output, own_gaps = sum(record.output_tokens for record in good), gaps_ms
        stream_rate = _per(num_output - len(good), sum(map(sum, gaps_ms)) / 1000)
    num_on_target = sum(
        first <= targets.first_token_ms and (not gaps or _percentile(sorted(gaps), 99) <= targets.gap_ms)
        for first, gaps in zip(first_token_ms, own_gaps, strict=True)
    )
    if beside and not live:  # no gap was seen, so none met the target
        num_on_target = 0
    # n arrivals span only n - 1 intervals, and over that time goodput could exceed the rate offered.
    offered_s = len(records) / rate if rate else 0
    errors = [record.error for record in (*records, *beside) if record.error]
    num_prompt = sum(record.prompt_tokens for record in good)
    return Result(
        workload=workload,
        rate=rate,
        requests=len(records) + len(beside),
        failed=len(errors),
        first_error=next(iter(errors), None),
        seconds=end - start,
        prompt_tokens=num_prompt,
        output_tokens=num_output,
        first_token_ms=_spread(first_token_ms),
        gap_ms=_spread(list(itertools.chain(*gaps_ms))),
        prompt_tokens_per_s=_per(num_prompt, prompts_end - start),
        output_tokens_per_s=_per(num_output, end - start),
        stream_tokens_per_s=stream_rate or None,
        goodput_per_s=_per(num_on_target, max(end - start, offered_s)),
    )


def _gaps_ms(record: Record, start: float, end: float) -> list[float]:
    """A gap that overlaps the period counts whole."""
    return [
        1000 * (after - before)
        for before, after in itertools.pairwise(record.arrivals)
        if after > start and before < end
    ]


def _spread(values: list[float]) -> Spread | None:
    if not values:
        return None
    ordered = sorted(values)
    return Spread(statistics.fmean(ordered), _percentile(ordered, 50), _percentile(ordered, 99), ordered[-1])


def _percentile(ordered: list[float], percent: int) -> float:
    """By nearest rank, so that it is a value that was seen."""
    return ordered[math.ceil(len(ordered) * percent / 100) - 1]


def _per(amount: float, seconds: float) -> float:
    return amount / seconds if seconds > 0 else 0.0
