"""A pytest plugin that says which tests `make test-quick` leaves out, and which files start first."""

from pathlib import Path

import pytest

from kvrelay_kernels.native import _core

TESTS = Path(__file__).parents[1]

# Files and folders whose tests are slow unless marked `quick`. They start in this order, the longest first,
# so that no worker is left alone with a long file at the end.
SLOW_PATHS = [
    "kernels/test_triton_compiles.py",
    "test_families.py",
    "kvrelay/process/test_operations.py",
    "kvrelay/process/test_ranks.py",
    "pod_engine/test_same_tokens.py",
    "test_gguf_families.py",
    "test_image.py",
    "test_simulation.py",
    "test_gpu_check.py",
    "router_service/request/test_failover.py",
    "kvtransfer/test_transfer.py",
    "kvtransfer/test_state_transfer.py",
    "helm",
    "clients",
    "csrc",
    "kvtransfer/test_on_device.py",
    "kvtransfer/test_reslicing.py",
    "kvtransfer/test_nixl.py",
    "router_service/chat/test_reply_format.py",
    "router_service/request/test_overload.py",
    "kernels/triton/test_attention.py",
    "pod_engine/execution/test_device_forward.py",
    "pod_engine/scheduler/test_random_runs.py",
    "test_fuzz.py",
    "kernels/triton/test_rowwise.py",
    "kernels/triton/test_packed.py",
    "pod_engine/ranks/test_lockstep.py",
    "router_service/chat/test_real_templates.py",
    "kvrelay_core/gguf/test_tokenizer.py",
    "kvrelay/process/test_access.py",
    "kernels/triton/test_recurrent.py",
    "pod_engine/drafting/test_draft_model.py",
    "pod_engine/models/test_packed_weights.py",
    "pod_engine/models/test_deepseek.py",
    "pod_engine/sampling/test_grammar.py",
    "pod_engine/scheduler/test_fairness.py",
    "kvrelay/process/test_mutual_tls.py",
    "kvrelay_core/test_grammar_processes.py",
    "pod_engine/models/test_integer_weights.py",
    "pod_engine/models/test_ngram_tables.py",
    "kernels/triton/test_latents.py",
    "kernels/triton/test_sampling.py",
]
SLOW_FIXTURES = {"smollm2", "processes"}
# Of a test that is repeated for each transport or instruction set, only this repetition is quick.
QUICK_VARIANTS = {"transport": "grpc", "isa": _core.supported_isas()[0]}


def place_in_slow_paths(item):
    places = (place for place, path in enumerate(SLOW_PATHS) if item.path.is_relative_to(TESTS / path))
    return next(places, len(SLOW_PATHS))


def is_slow(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if any(parameters.get(name, quick) != quick for name, quick in QUICK_VARIANTS.items()):
        return True
    if item.get_closest_marker("quick"):
        return False
    return place_in_slow_paths(item) < len(SLOW_PATHS) or not SLOW_FIXTURES.isdisjoint(item.fixturenames)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    for item in filter(is_slow, items):
        item.add_marker("slow")
    yield  # to the hooks that apply -m and group tests by their fixtures' parameters
    slow_files = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: (place_in_slow_paths(item), item.path not in slow_files))
