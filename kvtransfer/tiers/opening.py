"""Opens the tiers that a pod's settings name."""

import hashlib
import logging
import shutil
from pathlib import Path

from kvrelay_core import machine, rpc
from kvrelay_core.errors import SetupError
from kvrelay_core.settings import PodSettings
from kvtransfer.inline import InlineTransport
from kvtransfer.receiver import Channels
from kvtransfer.tiers.blocks import Blocks
from kvtransfer.tiers.database import Database
from kvtransfer.tiers.disk import DiskStore
from kvtransfer.tiers.hierarchy import Hierarchy
from kvtransfer.tiers.host import HostStore
from kvtransfer.tiers.local import LocalTier
from kvtransfer.tiers.peers import PeerTier
from kvtransfer.tiers.store import Store
from kvtransfer.transport import Transport
from pod_engine.loading.budgets import MIB
from pod_engine.loading.loader import LoadedModel
from pod_engine.serving.pod import Pod

_USUAL_DISK_BYTES = 10240 * MIB

log = logging.getLogger(__name__)


def check_tiers(settings: PodSettings) -> None:
    """Before the model loads."""
    if settings.disk_cache:
        Database(_expanded(settings.disk_cache)).check_folder()
    elif settings.disk_cache_mib is not None:
        raise SetupError("--disk-cache-mib needs --disk-cache, which names the folder")
    if settings.host_cache_mib * settings.pod_count > (available := machine.available_memory_bytes() // MIB):
        each = f" for each of {settings.pod_count} pods" * (settings.pod_count > 1)
        raise SetupError(
            f"--host-cache-mib {settings.host_cache_mib}{each} is more than "
            f"the {available} MiB of available memory"
        )


def open_tiers(
    pod: Pod, model: LoadedModel, settings: PodSettings, transport: Transport, dialer: rpc.Dialer
) -> None:
    blocks = Blocks(model.scheduler.cache, InlineTransport(transport.shards), namespace_of(model))
    stores: dict[str, Store] = {}
    if settings.host_cache_mib:
        stores["host"] = HostStore(settings.host_cache_mib * MIB, pod.context.device)
    if folder := settings.disk_cache and _expanded(settings.disk_cache):
        budget = settings.disk_cache_mib * MIB if settings.disk_cache_mib else _usual_disk_bytes(folder)
        stores["disk"] = DiskStore(Database(folder), budget, blocks.namespace)
    local = [LocalTier(name, pod, blocks, store) for name, store in stores.items()]
    peer = PeerTier(pod, blocks, Channels(dialer)) if settings.peer_cache == "on" else None
    if local or peer:
        pod.use_tiers(Hierarchy(pod, blocks, local, peer), blocks.namespace if peer else "")
        notes = [f"{name} {store.budget_bytes // MIB} MiB" for name, store in stores.items()]
        log.info("Cache tiers: %s", ", ".join(notes + ["peers"] * bool(peer)))


def namespace_of(model: LoadedModel) -> str:
    own = model.identity
    parts = [own.config, own.weights, own.ngram_table, own.dtype, own.quantization, own.slot_layout]
    # A file beside config.json may say how packed weights are to be read.
    rest = [own.page_size, model.arithmetic, model.checkpoint.quantization()]
    return hashlib.blake2b(repr([*parts, *rest]).encode(), digest_size=16).hexdigest()


def _expanded(folder: Path) -> Path:
    try:
        return folder.expanduser()
    except RuntimeError:
        raise SetupError(f"cannot use {folder} (--disk-cache): {folder.parts[0]} names no home") from None


def _usual_disk_bytes(folder: Path) -> int:
    existing = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    return max(MIB, min(_USUAL_DISK_BYTES, shutil.disk_usage(existing).total // 4))
