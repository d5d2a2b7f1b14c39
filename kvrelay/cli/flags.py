"""The flags that several commands share, and the settings that they add up to."""

import contextlib
import logging
import math
import os
import re
from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

import typer

from kvrelay_core import settings
from kvrelay_core.access import Guard
from kvrelay_core.errors import SetupError
from kvrelay_core.tls import POD_NAME, MutualTls, Tls

_MAX_INT32 = 2**31 - 1
_POD, _ROUTER, _ACCESS = "Pod options", "Router options", "Access"

log = logging.getLogger(__name__)


def option(flag: str, description: str, *aliases: str, **details: Any) -> Any:
    """Every flag has a variable: --page-size has KVRELAY_PAGE_SIZE. So has a long alias."""
    names = [flag, *(alias for alias in aliases if alias.startswith("--"))]
    variables = ["KVRELAY_" + name.removeprefix("--").replace("-", "_").upper() for name in names]
    details.setdefault("envvar", variables if len(variables) > 1 else variables[0])
    return typer.Option(flag, *aliases, help=description, **details)


def count(
    flag: str, description: str, low: int, high: int = _MAX_INT32, *aliases: str, **details: Any
) -> Any:
    def check(value: int | None) -> int | None:
        if value is not None and not low <= value <= high:
            raise typer.BadParameter(f"must be from {low} to {high}, not {value}")
        return value

    return option(flag, description, *aliases, callback=check, metavar="N", **details)


def seconds(flag: str, description: str, **details: Any) -> Any:
    def check(value: float) -> float:
        if not 0 <= value <= 86400:
            raise typer.BadParameter(f"must be from 0 to 86400, not {value}")
        return value

    return option(flag, description, callback=check, metavar="S", **details)


def secret(flag: str, description: str, **details: Any) -> Any:
    def check(parameter: typer.CallbackParam, value: str | None) -> str | None:
        # An empty variable is refused below. Taken as unset, it would silently turn authentication off.
        if value is None and os.environ.get(str(parameter.envvar)) != "":
            return None
        if not re.fullmatch(r"[!-+\--~]+(,[!-+\--~]+)*", (value or "").strip()):
            raise typer.BadParameter("must be printable ASCII with no spaces, and not empty")
        return str(value).strip()

    return option(flag, description, callback=check, metavar="KEY", **{"rich_help_panel": _ACCESS} | details)


def _num_tokens(text: str) -> int | None:
    """As in vLLM, k and m are powers of 1000, and K and M of 1024. `auto` and -1 leave it to the pools."""
    if (text := text.strip()) in ("auto", "-1"):
        return None
    units = {"": 1, "k": 1000, "K": 1 << 10, "m": 1000**2, "M": 1 << 20}
    match = re.fullmatch(r"([0-9]{1,10}(?:\.[0-9]{1,10})?)([kKmM]?)", text)
    value = Fraction(match[1]) * units[match[2]] if match else Fraction(0)
    if value.denominator != 1 or not 2 <= value <= _MAX_INT32:
        raise typer.BadParameter(
            f"must be a whole number of tokens from 2, such as 4096, 32k (32000) or 32K (32768), not {text!r}"
        )
    return int(value)


Model = Annotated[
    str | None,
    typer.Argument(
        help="A Hugging Face id, a checkpoint's folder, FILE.gguf, or owner/repo:Q4_K_M.", metavar="MODEL"
    ),
]
ModelFlag = Annotated[str | None, option("--model", "vLLM's way to give MODEL.", metavar="MODEL")]
Revision = Annotated[
    str | None, option("--revision", "A branch, tag or commit of MODEL on Hugging Face.", metavar="NAME")
]
MaxModelLen = Annotated[
    int | None,
    option(
        "--max-model-len",
        "The most tokens in a prompt and its answer, such as 4096 or 32K. Default: the model's context.",
        parser=_num_tokens,
        metavar="N",
    ),
]
Tokenizer = Annotated[
    str | None,
    option(
        "--tokenizer",
        "A folder, Hugging Face id or tokenizer.json to use in place of MODEL's own tokenizer.",
        metavar="NAME",
    ),
]
ReturnRoutedExperts = Annotated[
    bool,
    option(
        "--return-routed-experts",
        "Replies carry the experts that each token was routed to. A router and its pods must agree on it.",
        "--enable-return-routed-experts",
    ),
]
Host = Annotated[str, option("--host", "The address to listen on. :: is all, in IPv4 and IPv6.")]
Port = Annotated[int, count("--port", "The gRPC port. 0 takes a free one.", 0, 65535)]
HttpPort = Annotated[int, count("--http-port", "The HTTP port. 0 takes a free one.", 0, 65535)]
PodHttpPort = Annotated[
    int | None,
    count(
        "--http-port",
        "The port for /health, /ready and /metrics. 0 takes a free one. Default: none.",
        0,
        65535,
    ),
]
LogFormat = Annotated[
    settings.LogFormat, option("--log-format", "The logs' format. json is one object a line.")
]
LogLevel = Annotated[
    settings.LogLevel, option("--log-level", "info has a line for each request.", case_sensitive=False)
]
DrainSeconds = Annotated[float, seconds("--drain-seconds", "After SIGTERM, how long to finish requests for.")]
PodSecret = Annotated[str | None, secret("--pod-secret", "A password that every call to a pod needs.")]
ApiKeys = Annotated[str | None, secret("--api-key", "A key that clients must send. Commas separate several.")]
TlsCert = Annotated[
    Path | None,
    option(
        "--tls-cert",
        "A PEM certificate chain, for TLS on HTTP and gRPC.",
        metavar="FILE",
        rich_help_panel=_ACCESS,
    ),
]
TlsKey = Annotated[
    Path | None,
    option("--tls-key", "The private key of --tls-cert.", metavar="FILE", rich_help_panel=_ACCESS),
]
PodTlsCert = Annotated[
    Path | None,
    option(
        "--pod-tls-cert",
        "A PEM certificate chain, for mutual TLS on every call to a pod.",
        metavar="FILE",
        rich_help_panel=_ACCESS,
    ),
]
PodTlsKey = Annotated[
    Path | None,
    option("--pod-tls-key", "The private key of --pod-tls-cert.", metavar="FILE", rich_help_panel=_ACCESS),
]
PodTlsCa = Annotated[
    Path | None,
    option(
        "--pod-tls-ca",
        "The PEM authorities of the routers' and pods' certificates.",
        metavar="FILE",
        rich_help_panel=_ACCESS,
    ),
]
PodTlsName = Annotated[
    str,
    option("--pod-tls-name", "The DNS name in those certificates.", metavar="NAME", rich_help_panel=_ACCESS),
]
ApiKey = Annotated[str | None, secret("--api-key", "The router's API key. Of several, the first is sent.")]
UseTls = Annotated[bool, option("--tls", "Connect with TLS.", rich_help_panel=_ACCESS)]
TlsCa = Annotated[
    Path | None,
    option(
        "--tls-ca",
        "Connect with TLS, and trust this PEM file.",
        metavar="FILE",
        exists=True,
        dir_okay=False,
        rich_help_panel=_ACCESS,
    ),
]
Address = Annotated[str, option("--address", "The router's gRPC address.")]
MaxTokens = Annotated[
    int | None, option("--max-tokens", "The longest answer. Default: the rest of the context.")
]
Temperature = Annotated[float | None, option("--temperature", "0 is greedy. Default: the model's.")]
Priority = Annotated[int | None, option("--priority", "Lower goes first on a busy server. Default: 0.")]
PrefillPods = Annotated[
    int,
    count(
        "--prefill-pods", "How many prefill pods to start. With 0, decode pods compute every prompt.", 0, 256
    ),
]
DecodePods = Annotated[int, count("--decode-pods", "How many decode pods to start.", 1, 256)]

Device = Annotated[
    settings.Device, option("--device", "auto is cuda if there is a GPU, else cpu.", rich_help_panel=_POD)
]
Dtype = Annotated[
    settings.Dtype,
    option(
        "--dtype",
        "The type of weights and KV pages. auto is bfloat16, or float32 if that would lose precision.",
        rich_help_panel=_POD,
    ),
]
Kernels = Annotated[
    settings.Kernels,
    option(
        "--kernels",
        "auto is triton on a GPU, else native. reference is plain torch, and slow.",
        rich_help_panel=_POD,
    ),
]
Isa = Annotated[
    settings.Isa,
    option("--isa", "The native kernels' instruction set. auto is the CPU's best.", rich_help_panel=_POD),
]
Quantize = Annotated[
    settings.Quantize,
    option("--quantize", "Round the weights to 8 or 4 bits as they load.", rich_help_panel=_POD),
]
Threads = Annotated[
    int | None,
    count("--threads", "Kernel threads in each pod. Default: its cores.", 1, 1024, rich_help_panel=_POD),
]
PageSize = Annotated[int, count("--page-size", "Tokens in a KV page.", 1, 65536, rich_help_panel=_POD)]
KvCacheTokens = Annotated[
    int | None,
    count(
        "--kv-cache-tokens",
        "Tokens in each pod's KV pool. Default: what a GPU has room for; on a CPU, up to 65536.",
        1,
        2**30,
        rich_help_panel=_POD,
    ),
]
KvCacheDtype = Annotated[
    settings.KvCacheDtype,
    option(
        "--kv-cache-dtype",
        "auto follows --dtype. int8 rounds the KV pages, which about halves their memory and transfers.",
        rich_help_panel=_POD,
    ),
]
TokenIndexMode = Annotated[
    settings.TokenIndexMode,
    option(
        "--token-index-mode",
        "Keep a host copy of where a request's KV is: per token, per page, or (device) not at all.",
        rich_help_panel=_POD,
    ),
]
DraftTokens = Annotated[
    int,
    count(
        "--draft-tokens",
        "The most tokens that a decode pod guesses ahead. 0 is off.",
        0,
        32,
        rich_help_panel=_POD,
    ),
]
Mtp = Annotated[
    bool,
    option("--mtp", "Guess tokens with MODEL's own multi-token prediction layer.", rich_help_panel=_POD),
]
DraftModel = Annotated[
    str | None,
    option(
        "--draft-model",
        "Guess tokens with this smaller model, which must have MODEL's token ids.",
        "--model-draft",
        metavar="MODEL",
        rich_help_panel=_POD,
    ),
]
DraftQuantize = Annotated[
    settings.Quantize | None,
    option("--draft-quantize", "As --quantize, for --draft-model.", rich_help_panel=_POD),
]
NgramTable = Annotated[
    Path | None,
    option(
        "--ngram-table",
        "An IQ4_NL n-gram table to use in place of the checkpoint's.",
        metavar="FILE.gguf",
        rich_help_panel=_POD,
    ),
]
NgramCacheMib = Annotated[
    int | None,
    count("--ngram-cache-mib", "Memory for rows of the n-gram table. Default: 256.", 0, rich_help_panel=_POD),
]
StateCacheMib = Annotated[
    int | None,
    count(
        "--state-cache-mib",
        "Memory for a hybrid model's states. Default: half of a GPU's room; on a CPU, up to 4096.",
        1,
        rich_help_panel=_POD,
    ),
]
HostCacheMib = Annotated[
    int,
    count(
        "--host-cache-mib",
        "Each pod's host memory for prefixes that leave its pool.",
        0,
        rich_help_panel=_POD,
    ),
]
DiskCache = Annotated[
    Path | None,
    option(
        "--disk-cache",
        "Keep prefixes in this folder, across restarts. Pods on one machine may share it.",
        metavar="DIR",
        rich_help_panel=_POD,
    ),
]
DiskCacheMib = Annotated[
    int | None,
    count(
        "--disk-cache-mib",
        "The most that --disk-cache takes. Default: 10240, or a quarter of a smaller disk.",
        1,
        rich_help_panel=_POD,
    ),
]
PeerCache = Annotated[
    settings.Switch,
    option("--peer-cache", "on has pods fetch prefixes from each other.", rich_help_panel=_POD),
]
GpuMemoryShare = Annotated[
    float | None,
    option(
        "--gpu-memory-share",
        "How much of a GPU's memory to use. The pods of one serve divide it. Default: 0.9.",
        "--gpu-memory-utilization",
        metavar="0..1",
        rich_help_panel=_POD,
    ),
]
CudaGraphs = Annotated[
    settings.Switch,
    option(
        "--cuda-graphs",
        "off launches a GPU's decode steps kernel by kernel, which is slower. For finding faults.",
        rich_help_panel=_POD,
    ),
]
TensorParallel = Annotated[
    int,
    count(
        "--tensor-parallel",
        "Run each pod as N ranks: processes with a GPU, or a share of the threads, and a slice of the model.",
        1,
        settings.MAX_RANKS,
        "--tensor-parallel-size",
        "-tp",
        rich_help_panel=_POD,
    ),
]
Transfer = Annotated[
    settings.Transport,
    option(
        "--transfer",
        "How pages travel. auto is shared memory if it can be, else grpc. nixl needs kvrelay's nixl extra.",
        rich_help_panel=_POD,
    ),
]

ServedModelNames = Annotated[
    list[str] | None,
    option(
        "--served-model-name",
        "What requests call the model, in place of MODEL. Repeatable; the first is its own name.",
        metavar="NAME",
        rich_help_panel=_ROUTER,
    ),
]
ChatTemplate = Annotated[
    str | None,
    option(
        "--chat-template",
        "A Jinja file, or its text, to use in place of MODEL's own chat template.",
        metavar="FILE",
        rich_help_panel=_ROUTER,
    ),
]
CorsOrigins = Annotated[
    list[str] | None,
    option(
        "--cors-origin",
        "Let web pages from here call the API, such as https://example.com, or * for all. Repeatable.",
        metavar="ORIGIN",
        rich_help_panel=_ACCESS,
    ),
]
PrefillChunkSize = Annotated[
    int | None,
    count(
        "--prefill-chunk-size",
        "The most prompt tokens in a step; 0 is no limit. Default: 2048, or 512 beside live streams.",
        0,
        rich_help_panel=_ROUTER,
    ),
]
BatchSize = Annotated[
    int | None,
    count(
        "--batch-size",
        "llama.cpp's name for --prefill-chunk-size, which wins over it.",
        0,
        envvar=["KVRELAY_BATCH_SIZE", "LLAMA_ARG_BATCH"],
        rich_help_panel=_ROUTER,
    ),
]
ItlTargetMs = Annotated[
    float | None,
    option(
        "--itl-target-ms",
        "The gap between tokens that chunk sizes, placement and kvrelay_router_desired_pods aim for.",
        metavar="MS",
        rich_help_panel=_ROUTER,
    ),
]
TtftTargetMs = Annotated[
    float | None,
    option(
        "--ttft-target-ms",
        "The time to a first token that placement and kvrelay_router_desired_pods aim for.",
        metavar="MS",
        rich_help_panel=_ROUTER,
    ),
]
LocalPrefillTokens = Annotated[
    int | None,
    count(
        "--local-prefill-tokens",
        "The longest uncached prompt that a decode pod computes itself. Default: decided by cost.",
        0,
        rich_help_panel=_ROUTER,
    ),
]
FailoverSeconds = Annotated[
    float,
    seconds(
        "--failover-seconds", "How long requests wait for a decode pod to come back.", rich_help_panel=_ROUTER
    ),
]
MaxRequests = Annotated[
    int | None,
    count(
        "--max-requests",
        "The most requests, running and queued. Default: 1024 for each ready decode pod.",
        1,
        rich_help_panel=_ROUTER,
    ),
]


def model_of(context: typer.Context) -> str:
    """MODEL wins over KVRELAY_MODEL, as any flag does over its variable."""
    argument, flag = context.params["model"], context.params["model_flag"]
    if argument and flag not in (None, argument, os.environ.get("KVRELAY_MODEL")):
        context.fail(f"MODEL is {argument}, but --model is {flag}; give one of them.")
    if not (argument or flag):
        context.fail("Missing argument 'MODEL'.")
    return str(argument or flag)


def guard(api_keys: str | None, tls_cert: Path | None, tls_key: Path | None) -> Guard:
    if (tls_cert is None) != (tls_key is None):
        raise SetupError("--tls-cert and --tls-key need each other")
    return Guard(
        api_keys.split(",") if api_keys else [], Tls(tls_cert, tls_key) if tls_cert and tls_key else None
    )


def pod_tls(cert: Path | None, key: Path | None, ca: Path | None, name: str) -> MutualTls | None:
    if cert and key and ca:
        if not re.fullmatch(r"[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*", name):
            raise SetupError(f"--pod-tls-name takes a DNS name, not {name!r}")
        return MutualTls(cert, key, ca, name)
    if cert or key or ca or name != POD_NAME:
        given = {"--pod-tls-cert": cert, "--pod-tls-key": key, "--pod-tls-ca": ca}
        raise SetupError(f"mutual TLS also needs {' and '.join(flag for flag in given if not given[flag])}")
    if os.environ.get("KVRELAY_POD_TLS_CERT") == "":  # taken as unset, it would silently turn TLS off
        raise SetupError("KVRELAY_POD_TLS_CERT is empty; name a file, or unset it")
    return None


def router_settings(given: Mapping[str, Any], environment: Mapping[str, str]) -> settings.RouterSettings:
    """`given` has the command's arguments, by parameter name."""
    weakest = environment.get("KVRELAY_PREFILL_CHUNK", "").strip()
    if weakest and not (re.fullmatch("[0-9]{1,10}", weakest) and int(weakest) <= _MAX_INT32):
        raise SetupError(f"KVRELAY_PREFILL_CHUNK must be from 0 to {_MAX_INT32}, not {weakest!r}")
    sizes = (given["prefill_chunk_size"], given["batch_size"], int(weakest) if weakest else None)
    chunk_size = next((size for size in sizes if size is not None), None)
    for flag, target in (("itl", given["itl_target_ms"]), ("ttft", given["ttft_target_ms"])):
        if target is not None and not 0 < target < math.inf:
            raise SetupError(f"--{flag}-target-ms must be a number above 0, not {target}")
    if given["itl_target_ms"] is not None and chunk_size is not None:
        log.warning("--itl-target-ms has no effect on chunks, because their size is pinned to %d", chunk_size)
    others = ("itl_target_ms", "ttft_target_ms", "local_prefill_tokens", "failover_seconds", "max_requests")
    return settings.RouterSettings(
        chunk_size,
        **{name: given[name] for name in others},
        cors_origins=tuple(map(_origin, _entries("--cors-origin", given["cors_origins"]))),
        served_model_names=_entries("--served-model-name", given["served_model_names"]),
        chat_template=given["chat_template"],
        return_routed_experts=given["return_routed_experts"],
    )


def _entries(flag: str, values: list[str] | None) -> tuple[str, ...]:
    """A value may list several, with commas between."""
    entries = [entry.strip() for value in values or [] for entry in value.strip(",").split(",")]
    if not all(entry and entry.isprintable() for entry in entries):
        raise SetupError(f"{flag} must be printable, and not empty")
    return tuple(dict.fromkeys(entries))


def _origin(text: str) -> str:
    """As a browser spells it: in lower case and ASCII, with no slash, and without its scheme's usual port."""
    if text == "*":
        return text
    if re.fullmatch(r"[A-Za-z][A-Za-z0-9+.-]*://(\[[0-9A-Fa-f:.]+\]|[\w.-]+)(:[0-9]+)?/?", text):
        with contextlib.suppress(ValueError):
            url = urlsplit(text)
            host = (url.hostname or "").encode("idna").decode()
            is_usual = url.port in (None, {"http": 80, "https": 443}.get(url.scheme))
            return (
                f"{url.scheme}://{f'[{host}]' if ':' in host else host}{'' if is_usual else f':{url.port}'}"
            )
    raise SetupError(
        f"--cors-origin takes * or SCHEME://HOST[:PORT], such as https://example.com, not {text!r}"
    )


def check_address(flag: str, address: str, *, may_be_name: bool = False) -> str:
    prefix = f"(?:{settings.DNS_PREFIX})?" * may_be_name
    match = re.fullmatch(prefix + r"(\[[0-9A-Fa-f:.]+\]|[\w.-]+):([0-9]{1,5})", address)
    if not match or not 0 < int(match[2]) < 65536:
        raise SetupError(f"{flag} takes HOST:PORT{' or dns:///NAME:PORT' * may_be_name}, not {address!r}")
    return address


def pod_addresses(prefill: list[str], decode: list[str]) -> list[tuple[settings.Role, str]]:
    """A value may list several addresses, with commas between."""
    given: dict[settings.Role, list[str]] = {"prefill": prefill, "decode": decode}
    pods = [
        (role, check_address(f"--{role}", address, may_be_name=True))
        for role, values in given.items()
        for value in values
        for address in value.strip(",").split(",")
    ]
    addresses = [address for _, address in pods]
    if repeated := [address for address in addresses if addresses.count(address) > 1]:
        raise SetupError(f"{repeated[0]} is given more than once (--prefill, --decode)")
    return pods
