"""Opens the transport that a pod's settings name."""

from collections.abc import Callable

from kvrelay_core.ranks import Ranks
from kvrelay_core.settings import PodSettings, Role
from kvrelay_kernels.device import Device
from kvrelay_kernels.shared_memory import SharedMemory
from kvtransfer.inline import InlineTransport
from kvtransfer.nixl.agent import library
from kvtransfer.nixl.shard import NixlShard
from kvtransfer.nixl.transport import NixlTransport
from kvtransfer.shard import Shard, Shards
from kvtransfer.shared_memory import SharedMemoryShard, SharedMemoryTransport
from kvtransfer.transport import Transport
from pod_engine.execution.stores import CacheStore

_TRANSPORTS: dict[type[Shard], Callable[[Shards], Transport]] = {
    Shard: InlineTransport,
    SharedMemoryShard: SharedMemoryTransport,
    NixlShard: NixlTransport,
}


def check_transport(settings: PodSettings) -> None:
    """Before the model loads."""
    if settings.transfer == "nixl":
        library()


def open_shard(
    role: Role, settings: PodSettings, stores: list[CacheStore], device: Device, ranks: Ranks
) -> Shard:
    """On every rank."""
    shard: Shard
    if settings.transfer == "nixl":
        shard = NixlShard(stores, device, ranks.rank, offers=role == "prefill")
    elif isinstance(device, SharedMemory):
        shard = SharedMemoryShard(stores, device)
    else:
        shard = Shard(stores, device)
    ranks.gather(None)  # a rank that has failed says so here
    return shard


def open_transport(
    role: Role, settings: PodSettings, stores: list[CacheStore], device: Device, ranks: Ranks
) -> Transport:
    """On rank 0, in place of `open_shard`."""
    shards = Shards(open_shard(role, settings, stores, device, ranks), ranks.transfer_links)
    return _TRANSPORTS[type(shards.own)](shards)
