"""The `kvrelay` command. Each subcommand imports what it runs, so that only pods pay for torch."""

import contextlib
import logging
import os
import re
import signal
import sys
from collections.abc import Iterator
from dataclasses import fields
from typing import Annotated, Any

import typer

from kvrelay.batch.command import batch
from kvrelay.bench.command import bench
from kvrelay.cli import flags
from kvrelay.cli.flags import option
from kvrelay.client import DEFAULT_ADDRESS, RequestError
from kvrelay.process.ports import Ports
from kvrelay_core import descriptors, logs
from kvrelay_core.api import Sampling
from kvrelay_core.errors import SetupError
from kvrelay_core.settings import DRAIN_SECONDS, LogSettings, PodSettings, Role, RouterSettings
from kvrelay_core.tls import POD_NAME
from kvrelay_core.version import POD_PROTOCOL, version

_LOOPBACK = "127.0.0.1"
_SERVICE_LINK = re.compile(r"KVRELAY_\w*PORT=tcp://.*")

app = typer.Typer(
    help="A language-model server that splits prefill from decode.",
    no_args_is_help=True,
    add_completion=False,
    # As in vLLM, --max_model_len is --max-model-len.
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": lambda word: word.replace("_", "-"),
    },
    pretty_exceptions_enable=False,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"kvrelay {version()} (pod protocol {POD_PROTOCOL})")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version, and exit.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    pass


@app.command()
def serve(
    context: typer.Context,
    model: flags.Model = None,
    prefill_pods: flags.PrefillPods = 1,
    decode_pods: flags.DecodePods = 1,
    model_flag: flags.ModelFlag = None,
    revision: flags.Revision = None,
    tokenizer: flags.Tokenizer = None,
    max_model_len: flags.MaxModelLen = None,
    return_routed_experts: flags.ReturnRoutedExperts = False,
    host: flags.Host = _LOOPBACK,
    port: flags.Port = 50051,
    http_port: flags.HttpPort = 8000,
    device: flags.Device = PodSettings.device,
    dtype: flags.Dtype = PodSettings.dtype,
    kernels: flags.Kernels = PodSettings.kernels,
    isa: flags.Isa = PodSettings.isa,
    quantize: flags.Quantize = PodSettings.quantize,
    threads: flags.Threads = None,
    page_size: flags.PageSize = PodSettings.page_size,
    kv_cache_tokens: flags.KvCacheTokens = None,
    kv_cache_dtype: flags.KvCacheDtype = PodSettings.kv_cache_dtype,
    token_index_mode: flags.TokenIndexMode = PodSettings.token_index_mode,
    draft_tokens: flags.DraftTokens = PodSettings.draft_tokens,
    mtp: flags.Mtp = False,
    draft_model: flags.DraftModel = None,
    draft_quantize: flags.DraftQuantize = None,
    ngram_table: flags.NgramTable = None,
    ngram_cache_mib: flags.NgramCacheMib = None,
    state_cache_mib: flags.StateCacheMib = None,
    host_cache_mib: flags.HostCacheMib = PodSettings.host_cache_mib,
    disk_cache: flags.DiskCache = None,
    disk_cache_mib: flags.DiskCacheMib = None,
    peer_cache: flags.PeerCache = PodSettings.peer_cache,
    gpu_memory_share: flags.GpuMemoryShare = None,
    cuda_graphs: flags.CudaGraphs = PodSettings.cuda_graphs,
    tensor_parallel: flags.TensorParallel = PodSettings.tensor_parallel,
    transfer: flags.Transfer = PodSettings.transfer,
    served_model_names: flags.ServedModelNames = None,
    chat_template: flags.ChatTemplate = None,
    prefill_chunk_size: flags.PrefillChunkSize = None,
    batch_size: flags.BatchSize = None,
    itl_target_ms: flags.ItlTargetMs = None,
    ttft_target_ms: flags.TtftTargetMs = None,
    local_prefill_tokens: flags.LocalPrefillTokens = None,
    failover_seconds: flags.FailoverSeconds = RouterSettings.failover_seconds,
    max_requests: flags.MaxRequests = None,
    api_key: flags.ApiKeys = None,
    cors_origins: flags.CorsOrigins = None,
    tls_cert: flags.TlsCert = None,
    tls_key: flags.TlsKey = None,
    pod_secret: flags.PodSecret = None,
    pod_tls_cert: flags.PodTlsCert = None,
    pod_tls_key: flags.PodTlsKey = None,
    pod_tls_ca: flags.PodTlsCa = None,
    pod_tls_name: flags.PodTlsName = POD_NAME,
    drain_seconds: flags.DrainSeconds = DRAIN_SECONDS,
    log_format: flags.LogFormat = LogSettings.log_format,
    log_level: flags.LogLevel = LogSettings.log_level,
) -> None:
    """Run a router and its pods as local processes."""
    from kvrelay.process.run_router import run_local

    pod_settings = _pod_settings(locals())
    with _logging("router", log_settings := LogSettings(log_format, log_level)):
        run_local(
            flags.model_of(context),
            _ports(locals()),
            flags.router_settings(locals(), os.environ),
            pod_settings,
            log_settings,
            {"prefill": prefill_pods, "decode": decode_pods},
        )


def _add_pod_command(role: Role, default_port: int) -> None:
    @app.command(role, help=f"Run one {role} pod.")
    def pod(
        context: typer.Context,
        model: flags.Model = None,
        model_flag: flags.ModelFlag = None,
        revision: flags.Revision = None,
        tokenizer: flags.Tokenizer = None,
        max_model_len: flags.MaxModelLen = None,
        return_routed_experts: flags.ReturnRoutedExperts = False,
        host: flags.Host = _LOOPBACK,
        port: flags.Port = default_port,
        http_port: flags.PodHttpPort = None,
        device: flags.Device = PodSettings.device,
        dtype: flags.Dtype = PodSettings.dtype,
        kernels: flags.Kernels = PodSettings.kernels,
        isa: flags.Isa = PodSettings.isa,
        quantize: flags.Quantize = PodSettings.quantize,
        threads: flags.Threads = None,
        page_size: flags.PageSize = PodSettings.page_size,
        kv_cache_tokens: flags.KvCacheTokens = None,
        kv_cache_dtype: flags.KvCacheDtype = PodSettings.kv_cache_dtype,
        token_index_mode: flags.TokenIndexMode = PodSettings.token_index_mode,
        draft_tokens: flags.DraftTokens = PodSettings.draft_tokens,
        mtp: flags.Mtp = False,
        draft_model: flags.DraftModel = None,
        draft_quantize: flags.DraftQuantize = None,
        ngram_table: flags.NgramTable = None,
        ngram_cache_mib: flags.NgramCacheMib = None,
        state_cache_mib: flags.StateCacheMib = None,
        host_cache_mib: flags.HostCacheMib = PodSettings.host_cache_mib,
        disk_cache: flags.DiskCache = None,
        disk_cache_mib: flags.DiskCacheMib = None,
        peer_cache: flags.PeerCache = PodSettings.peer_cache,
        gpu_memory_share: flags.GpuMemoryShare = None,
        cuda_graphs: flags.CudaGraphs = PodSettings.cuda_graphs,
        tensor_parallel: flags.TensorParallel = PodSettings.tensor_parallel,
        transfer: flags.Transfer = PodSettings.transfer,
        pod_secret: flags.PodSecret = None,
        pod_tls_cert: flags.PodTlsCert = None,
        pod_tls_key: flags.PodTlsKey = None,
        pod_tls_ca: flags.PodTlsCa = None,
        pod_tls_name: flags.PodTlsName = POD_NAME,
        drain_seconds: flags.DrainSeconds = DRAIN_SECONDS,
        log_format: flags.LogFormat = LogSettings.log_format,
        log_level: flags.LogLevel = LogSettings.log_level,
        supervised: Annotated[bool, typer.Option("--supervised", hidden=True)] = False,
        pod_index: Annotated[int, typer.Option("--pod-index", hidden=True)] = PodSettings.pod_index,
        pod_count: Annotated[int, typer.Option("--pod-count", hidden=True)] = PodSettings.pod_count,
        shared_files: Annotated[list[int], typer.Option("--shared-file", hidden=True)] = [],  # noqa: B006
    ) -> None:
        from kvrelay.process.run_pod import run_pod, run_supervised_pod

        settings = _pod_settings(locals())
        with _logging(role, log_settings := LogSettings(log_format, log_level)):
            (run_supervised_pod if supervised else run_pod)(
                role,
                flags.model_of(context),
                settings,
                _ports(locals()),
                log_settings,
            )


_add_pod_command("prefill", 50061)
_add_pod_command("decode", 50071)


@app.command()
def router(
    context: typer.Context,
    model: flags.Model = None,
    *,
    decode: Annotated[
        list[str],
        option(
            "--decode",
            "A decode pod, or dns:///NAME:PORT for all of a name's. Repeatable.",
            metavar="HOST:PORT",
        ),
    ],
    prefill: Annotated[
        list[str] | None, option("--prefill", "The same for prefill pods.", metavar="HOST:PORT")
    ] = None,
    model_flag: flags.ModelFlag = None,
    revision: flags.Revision = None,
    tokenizer: flags.Tokenizer = None,
    max_model_len: flags.MaxModelLen = None,
    return_routed_experts: flags.ReturnRoutedExperts = False,
    host: flags.Host = _LOOPBACK,
    port: flags.Port = 50051,
    http_port: flags.HttpPort = 8000,
    served_model_names: flags.ServedModelNames = None,
    chat_template: flags.ChatTemplate = None,
    prefill_chunk_size: flags.PrefillChunkSize = None,
    batch_size: flags.BatchSize = None,
    itl_target_ms: flags.ItlTargetMs = None,
    ttft_target_ms: flags.TtftTargetMs = None,
    local_prefill_tokens: flags.LocalPrefillTokens = None,
    failover_seconds: flags.FailoverSeconds = RouterSettings.failover_seconds,
    max_requests: flags.MaxRequests = None,
    api_key: flags.ApiKeys = None,
    cors_origins: flags.CorsOrigins = None,
    tls_cert: flags.TlsCert = None,
    tls_key: flags.TlsKey = None,
    pod_secret: flags.PodSecret = None,
    pod_tls_cert: flags.PodTlsCert = None,
    pod_tls_key: flags.PodTlsKey = None,
    pod_tls_ca: flags.PodTlsCa = None,
    pod_tls_name: flags.PodTlsName = POD_NAME,
    drain_seconds: flags.DrainSeconds = DRAIN_SECONDS,
    log_format: flags.LogFormat = LogSettings.log_format,
    log_level: flags.LogLevel = LogSettings.log_level,
) -> None:
    """Run a router in front of pods, which may start before or after it."""
    from kvrelay.process.run_router import run_router

    with _logging("router", LogSettings(log_format, log_level)):
        run_router(
            flags.model_of(context),
            _ports(locals()),
            flags.router_settings(locals(), os.environ),
            flags.pod_addresses(prefill or [], decode),
            tokenizer,
            revision,
            max_model_len,
        )


@app.command()
def generate(
    prompt: Annotated[str, typer.Argument(help="A user's message to the model.", metavar="PROMPT")],
    address: flags.Address = DEFAULT_ADDRESS,
    max_tokens: flags.MaxTokens = None,
    temperature: flags.Temperature = None,
    priority: flags.Priority = None,
    raw: Annotated[bool, option("--raw", "Continue PROMPT as it stands, with no chat template.")] = False,
    as_json: Annotated[bool, option("--json", "Print one JSON object, with usage and trace.")] = False,
    api_key: flags.ApiKey = None,
    tls: flags.UseTls = False,
    tls_ca: flags.TlsCa = None,
) -> None:
    """Stream an answer from a router."""
    from kvrelay.cli.terminal import Endpoint, print_answer

    print_answer(
        Endpoint(flags.check_address("--address", address), _first(api_key), tls_ca or tls),
        prompt if raw or not prompt else [{"role": "user", "content": prompt}],
        Sampling(max_tokens=max_tokens, temperature=temperature, priority=priority),
        as_json=as_json,
    )


@app.command()
def chat(
    address: flags.Address = DEFAULT_ADDRESS,
    system: Annotated[str | None, option("--system", "A system message to start with.")] = None,
    max_tokens: flags.MaxTokens = None,
    temperature: flags.Temperature = None,
    priority: flags.Priority = None,
    api_key: flags.ApiKey = None,
    tls: flags.UseTls = False,
    tls_ca: flags.TlsCa = None,
) -> None:
    """Have a conversation with a router's model."""
    from kvrelay.cli.terminal import Endpoint, converse

    converse(
        Endpoint(flags.check_address("--address", address), _first(api_key), tls_ca or tls),
        system,
        Sampling(max_tokens=max_tokens, temperature=temperature, priority=priority),
    )


@app.command()
def status(
    url: Annotated[str, option("--url", "The router's HTTP address.")] = f"http://{_LOOPBACK}:8000",
    watch: Annotated[bool, option("--watch", "Show them again every second, until Ctrl-C.")] = False,
    api_key: flags.ApiKey = None,
    tls_ca: flags.TlsCa = None,
) -> None:
    """Show a router's pods. Without --watch, exits with 1 unless the router is ready."""
    from kvrelay.cli.status import Source, print_status, watch_status

    source = Source(url, _first(api_key), tls_ca)
    if watch:
        watch_status(source)
    elif not print_status(source):
        raise typer.Exit(1)


app.command()(batch)
app.command()(bench)


def _first(keys: str | None) -> str | None:
    return keys and keys.partition(",")[0]


def _ports(arguments: dict[str, Any]) -> Ports:
    return Ports(
        arguments["host"],
        arguments["port"],
        arguments["http_port"],
        arguments["drain_seconds"],
        arguments["pod_secret"],
        flags.pod_tls(*(arguments[f"pod_tls_{part}"] for part in ("cert", "key", "ca", "name"))),
        flags.guard(*map(arguments.get, ("api_key", "tls_cert", "tls_key"))),  # a pod has none of these
    )


def _pod_settings(arguments: dict[str, Any]) -> PodSettings:
    return PodSettings(
        **{field.name: arguments.get(field.name, field.default) for field in fields(PodSettings)}
    )


@contextlib.contextmanager
def _logging(service: str, settings: LogSettings) -> Iterator[None]:
    logs.set_up(service, settings)
    try:
        yield
    except SetupError as error:
        if settings.log_format == "text":
            raise
        logging.getLogger(__name__).error("%s", error)
        raise typer.Exit(1) from None


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # or gRPC logs every peer that shuts down
    # Kubernetes sets KVRELAY_PORT=tcp://... beside a Service named kvrelay. Such a value is no setting.
    for name in [name for name, value in os.environ.items() if _SERVICE_LINK.fullmatch(f"{name}={value}")]:
        del os.environ[name]
    # A container's first process ignores SIGTERM unless it has a handler, and the server's comes later.
    signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    descriptors.raise_limit()
    try:
        app(prog_name="kvrelay")
    except (SetupError, RequestError) as error:
        sys.exit(f"kvrelay: {error}")
