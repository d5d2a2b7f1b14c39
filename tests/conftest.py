import gc
import os
import signal

# By default an idle OpenMP thread spins, on a core that another worker or a pod needs.
# The library reads this as torch loads it, and child processes inherit it.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("GOGC", "400")  # helm otherwise spends a third of its time collecting garbage

import hypothesis
import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton
os.environ["UCX_NET_DEVICES"] = "lo"
pytest.register_assert_rewrite("support")

from kvrelay_core.checkpoint import open_checkpoint  # noqa: E402
from support import chats, checkpoints, families, gguf_models  # noqa: E402
from support.cluster import Cluster  # noqa: E402
from support.processes import Processes  # noqa: E402

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

pytest_plugins = ["support.selection"]
collect_ignore = ["real_models"]  # `make test-models` names this folder, which overrides this


def pytest_configure():
    # A script's background jobs start with SIGINT ignored. Children inherit that, but not a handler.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make many objects that live to the end, so the garbage collector is spared them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report their objects as leaked


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny bfloat16 Llama with random weights."""
    return checkpoints.make_tiny(tmp_path_factory.mktemp("tiny"), dtype="bfloat16")


@pytest.fixture(scope="session")
def hybrid(tmp_path_factory):
    """The folder of a tiny float32 qwen4_exp, which has every kind of layer."""
    return checkpoints.make_tiny(tmp_path_factory.mktemp("hybrid"), "qwen4_exp_text")


@pytest.fixture(scope="session")
def v4(tmp_path_factory):
    """The folder of a tiny float32 deepseek_v4, with a layer of each ratio but 0."""
    return families.make_shape(tmp_path_factory.mktemp("v4"), "deepseek_v4", 0)[0]


@pytest.fixture(scope="session")
def packed_gguf(tmp_path_factory):
    """A GGUF file of a tiny Granite with experts, whose matrices are of many types."""
    folder = tmp_path_factory.mktemp("gguf")
    return gguf_models.quantized(gguf_models.make_converted(folder, "granitemoe")[1], folder / "mixed.gguf")


@pytest.fixture(scope="session")
def templated(tiny, tmp_path_factory):
    """Copies of `tiny`, by the name of their chat template."""
    return {name: chats.with_template(tiny, tmp_path_factory.mktemp(name), name) for name in chats.TEMPLATES}


@pytest.fixture(scope="session")
def smollm2():
    return open_checkpoint(checkpoints.SMOLLM2, weights=True).folder


@pytest.fixture
async def cluster(tiny, caplog):
    async with Cluster(tiny) as cluster:
        yield cluster
    crashes = [record for record in caplog.get_records("call") if record.exc_info or record.name == "asyncio"]
    assert not crashes


@pytest.fixture(params=["grpc", "auto", "nixl", "nixl over TCP"])
def transport(request, cluster, monkeypatch):
    """Runs a test with each way of moving pages. `auto` is shared memory here."""
    if "TCP" in request.param:
        monkeypatch.setenv("UCX_TLS", "tcp,self")
    cluster.settings = {"transfer": request.param[:4]}
    return request.param[:4]


@pytest.fixture
def processes(tmp_path):
    with Processes(tmp_path) as processes:
        yield processes
