"""Gives a router's version, and its tokenizer's and template's digests, to its log, metrics and registry."""

import logging
from collections.abc import Iterator

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from kvrelay_core import metrics
from kvrelay_core.build_info import build_info
from kvrelay_core.tokenizer_digest import short_hash
from kvrelay_core.version import FIRST_POD_PROTOCOL, POD_PROTOCOL, version
from router_service.fleet.registry import Registry
from router_service.router import Router

log = logging.getLogger(__name__)


def introduce(router: Router) -> None:
    """Call it before the router meets any pod."""
    router.registry.tokenizer, template = router.model.tokenizer.digest(), router.model.template
    digests = {
        "tokenizer": short_hash(router.registry.tokenizer),
        "chat_template": short_hash([template.source, template.special_tokens])
        if template.exists
        else "none",
    }
    log.info("This is kvrelay %s, with pod protocol %d", version(), POD_PROTOCOL, extra={"fields": digests})
    router.monitor.registry.register(_InfoMetrics(router.registry, digests))


class _InfoMetrics(Collector):
    def __init__(self, registry: Registry, digests: dict[str, str]) -> None:
        self._registry, self._digests = registry, digests

    def collect(self) -> Iterator[Metric]:
        yield build_info()
        yield metrics.family(
            "kvrelay_router_model_info",
            "1, with the tokenizer's and template's digests.",
            [(self._digests, 1)],
        )
        pods = [
            {
                "address": pod.address,
                "role": pod.role,
                "version": pod.info.version,
                "pod_protocol": str(pod.info.protocol or FIRST_POD_PROTOCOL),
            }
            for pod in self._registry.pods
            if pod.info
        ]
        yield metrics.family(
            "kvrelay_router_pod_info", "1, with a connected pod's version.", [(labels, 1) for labels in pods]
        )
