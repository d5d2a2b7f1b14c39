"""The settings of a pod and of a router. The command line explains each one."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Role = Literal["prefill", "decode"]
Device = Literal["auto", "cpu", "cuda"]
Dtype = Literal["auto", "bfloat16", "float32"]
Kernels = Literal["auto", "native", "triton", "reference"]
Isa = Literal["auto", "amx", "avx512_bf16", "avx512_vnni", "avx512", "avx2_vnni", "avx2", "portable"]
Quantize = Literal["none", "int8", "int4"]
Transport = Literal["auto", "grpc", "nixl"]
TokenIndexMode = Literal["token", "page", "device"]
KvCacheDtype = Literal["auto", "int8"]
Switch = Literal["on", "off"]
LogFormat = Literal["text", "json"]
LogLevel = Literal["debug", "info", "warning", "error", "critical"]

DRAIN_SECONDS = 30.0
MAX_RANKS = 64
DNS_PREFIX = "dns:///"  # before a name that stands for any number of pods


@dataclass(frozen=True)
class PodSettings:
    device: Device = "auto"
    dtype: Dtype = "auto"
    kernels: Kernels = "auto"
    isa: Isa = "auto"
    quantize: Quantize = "none"
    threads: int | None = None
    page_size: int = 16
    kv_cache_tokens: int | None = None
    kv_cache_dtype: KvCacheDtype = "auto"
    token_index_mode: TokenIndexMode = "page"
    draft_tokens: int = 4
    mtp: bool = False
    draft_model: str | None = None
    draft_quantize: Quantize | None = None
    ngram_table: Path | None = None
    ngram_cache_mib: int | None = None
    state_cache_mib: int | None = None
    host_cache_mib: int = 0
    disk_cache: Path | None = None
    disk_cache_mib: int | None = None
    peer_cache: Switch = "off"
    gpu_memory_share: float | None = None
    cuda_graphs: Switch = "on"
    tensor_parallel: int = 1
    transfer: Transport = "auto"
    tokenizer: str | None = None
    revision: str | None = None
    max_model_len: int | None = None
    return_routed_experts: bool = False
    # `serve` starts so many pods, which take the machine's GPUs in turn.
    pod_index: int = 0
    pod_count: int = 1
    # They inherit these files in memory: the descriptors of the ledger of cores, and of each rank's weights.
    shared_files: Sequence[int] = ()


@dataclass(frozen=True)
class RouterSettings:
    chunk_size: int | None = None  # pins the idle and the contended size
    itl_target_ms: float | None = None
    local_prefill_tokens: int | None = None  # pins who computes a prompt, in place of the predictions
    failover_seconds: float = 60.0
    max_requests: int | None = None
    ttft_target_ms: float | None = None
    cors_origins: Sequence[str] = ()  # as browsers send them in Origin, or "*"
    served_model_names: Sequence[str] = ()  # in place of MODEL
    chat_template: str | None = None
    return_routed_experts: bool = False


@dataclass(frozen=True)
class LogSettings:
    log_format: LogFormat = "text"
    log_level: LogLevel = "info"
