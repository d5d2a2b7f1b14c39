"""The Prometheus metrics of a pod's load. A pod exports its own, and a router those of all its pods."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass

import prometheus_client
from aiohttp import web
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from kvrelay_core.report import Load

# From a GPU's step to a CPU's long prompt, each about 1.6 times the last.
SECONDS_BUCKETS = (*(round(m * 10.0**e, 4) for e in range(-3, 2) for m in (1, 1.6, 2.5, 4, 6.3)), 100, 300)

_GAUGES = {
    "running": "Sequences that hold pages.",
    "waiting": "Sequences that wait for pages.",
    "backlog_tokens": "Prefill tokens yet to compute.",
}
_TIER_METRICS = (
    ("bytes", "used_bytes", 1, "What a cache tier holds."),
    ("budget_bytes", "budget_bytes", 1, "The most that it may hold."),
    ("hit_tokens_total", "hit_tokens", 1, "Tokens that came back from it."),
    ("errors_total", "errors", 1, "Its reads and writes that failed, and its entries that were damaged."),
    ("token_seconds", "token_ms", 1e-3, "The time to read one token's pages from it."),
)
TOTALS = {
    "prompt_tokens": "Tokens of the prompts that the pod has finished.",
    "prefix_hit_tokens": "Those of them that it found in its own prefix cache.",
    "prefill_tokens": "Prefill tokens computed.",
    "generated_tokens": "Tokens generated.",
    "transfer_sent_bytes": "Bytes of pages and state sent.",
    "transfer_send_seconds": "Time spent sending them.",
    "transfer_received_bytes": "Bytes of pages and state received.",
    "transfer_receive_seconds": "Time from the start of each transfer to its end, prefill included.",
    "transfers": "Transfers that arrived whole.",
    "transfer_failures": "Transfers that failed.",
    "dropped_log_lines": "Log lines that could not be written in time.",
}
_DRAFT_TOTALS = {
    "draft_tokens": "Drafts that a forward verified, by their source and their position in the step, from 1.",
    "draft_accepted": "Those of them that were right.",
}


@dataclass(frozen=True)
class Occupancy:
    """What a gateway balances on."""

    running: int
    waiting: int
    held_tokens: int
    total_tokens: int

    @property
    def usage(self) -> float:
        return self.held_tokens / self.total_tokens if self.total_tokens else 0.0


def gateway_metrics(model: str, occupancy: Occupancy) -> Iterator[Metric]:
    """Under vLLM's names, which Kubernetes inference gateways scrape."""
    for name, description, value in (
        ("num_requests_running", "Sequences that hold pages.", occupancy.running),
        ("num_requests_waiting", "Sequences that wait for pages.", occupancy.waiting),
        ("kv_cache_usage_perc", "The share of pages that sequences hold, from 0 to 1.", occupancy.usage),
    ):
        yield family(f"vllm:{name}", description, [({"model_name": model}, value)])


def draft_total(name: str, source: str, position: int) -> str:
    """Its key in a pod's totals."""
    return f"{name}:{source}:{position}"


def load_metrics(pods: Sequence[tuple[dict[str, str], Load]]) -> Iterator[Metric]:
    """Each pod comes with its labels."""
    for name, description in _GAUGES.items():
        yield family(f"kvrelay_pod_{name}", description, [(own, getattr(load, name)) for own, load in pods])
    pages = [
        (own | {"state": state}, count)
        for own, load in pods
        for state, count in asdict(load.pages).items()
        if state != "total"
    ]
    yield family("kvrelay_pod_pages", "KV pages that are free, cached or held.", pages)
    uses = [(own, load.pages.held / max(1, load.pages.total)) for own, load in pods]
    yield family("kvrelay_pod_page_use", "The share of pages that sequences hold, from 0 to 1.", uses)
    pauses = [(own, load.pauses) for own, load in pods]
    yield family("kvrelay_pod_pauses_total", "Sequences paused for lack of pages.", pauses)
    for name, description in TOTALS.items():
        values = [(own, load.totals[name]) for own, load in pods if name in load.totals]
        yield family(f"kvrelay_pod_{name}_total", description, values)
    for name, field, scale, description in _TIER_METRICS:
        values = [
            (own | {"tier": tier.name}, scale * getattr(tier, field))
            for own, load in pods
            for tier in load.tiers
        ]
        if values:
            yield family(f"kvrelay_pod_tier_{name}", description, values)
    for name, description in _DRAFT_TOTALS.items():
        values = [
            (own | dict(zip(("source", "position"), key.split(":")[1:], strict=True)), value)
            for own, load in pods
            for key, value in sorted(load.totals.items())
            if key.startswith(f"{name}:")
        ]
        yield family(f"kvrelay_pod_{name}_total", description, values)
    for counter in sorted({counter for _, load in pods for counter in load.lane}):
        name, scale = _lane_metric(counter)
        values = [(own, load.lane[counter] / scale) for own, load in pods if counter in load.lane]
        yield family(name, f"The lane counter {counter}.", values)


def family(name: str, description: str, values: Iterable[tuple[Mapping[str, str], float]]) -> Metric:
    metric = (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(name, description)
    for labels, value in values:
        metric.add_sample(name, dict(labels), value)
    return metric


def new_registry() -> prometheus_client.CollectorRegistry:
    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
    registry = prometheus_client.CollectorRegistry()
    prometheus_client.ProcessCollector(registry=registry)
    return registry


def respond(metrics: Iterable[Metric]) -> web.Response:
    class Collected:
        def collect(self) -> Iterable[Metric]:
            return metrics

    body = prometheus_client.generate_latest(Collected())
    return web.Response(body=body, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})


def _lane_metric(counter: str) -> tuple[str, float]:
    if counter == "worst_ns":
        return "kvrelay_pod_lane_worst_seconds", 1e9
    if counter.endswith("_ns"):
        return f"kvrelay_pod_lane_{counter.removesuffix('_ns')}_seconds_total", 1e9
    is_draft = counter.startswith(("draft", "accepted"))
    return f"kvrelay_pod_{'' if is_draft else 'lane_'}{counter}_total", 1
