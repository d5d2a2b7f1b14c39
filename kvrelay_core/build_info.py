"""The metric that says which kvrelay a router or a pod runs."""

from prometheus_client.core import Metric

from kvrelay_core import metrics
from kvrelay_core.version import POD_PROTOCOL, version

_LABELS = {"version": version(), "pod_protocol": str(POD_PROTOCOL)}


def build_info() -> Metric:
    return metrics.family("kvrelay_build_info", "1, with this process's version as labels.", [(_LABELS, 1)])
