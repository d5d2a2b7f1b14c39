"""A certificate, its key and the authorities to trust, which are read again whenever their files change."""

import contextlib
import logging
import ssl
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from kvrelay_core.errors import SetupError

POD_NAME = "kvrelay-pod"

# The object identifiers of RSA, P-256 and P-384 keys, in DER. gRPC can shake hands with no others.
_KEY_KINDS = [
    bytes.fromhex(oid) for oid in ("06092a864886f70d010101", "06082a8648ce3d030107", "06052b81040022")
]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Pems:
    chain: bytes
    key: bytes = field(repr=False)
    authorities: bytes | None = None


class Tls:
    """New connections use the latest files that passed the checks. Open ones are never touched."""

    def __init__(self, cert: Path, key: Path) -> None:
        self.cert, self.key = cert, key
        self.generation = 0  # how often the files have changed
        self._complaint = ""
        while not (loaded := self._load()):
            pass
        self._pems, self.ssl_context = loaded

    def files(self) -> dict[str, Path]:
        """By flag, in the order of `_Pems`."""
        return {"--tls-cert": self.cert, "--tls-key": self.key}

    def server_credentials(self) -> grpc.ServerCredentials:
        """If there are authorities, every client needs a certificate from one of them."""
        served = self._pems

        def configuration() -> grpc.ServerCertificateConfiguration:
            return grpc.ssl_server_certificate_configuration([(served.key, served.chain)], served.authorities)

        def fetch() -> grpc.ServerCertificateConfiguration | None:
            """gRPC calls this before each handshake, on a thread of its own."""
            nonlocal served
            if served is self._pems:
                return None
            served = self._pems
            return configuration()

        return grpc.dynamic_ssl_server_credentials(configuration(), fetch, bool(served.authorities))  # type: ignore[arg-type]

    def reload(self) -> bool:
        """Whether there were new files. Any that fail are tried again each time: they may be valid later."""
        try:
            loaded = self._load() if self._read() != self._pems else None
        except SetupError as error:
            if str(error) != self._complaint:
                log.error("Keeping the old certificate: %s", error)
            self._complaint = str(error)
            return False
        self._complaint = ""
        if loaded:
            self._pems, self.ssl_context = loaded
            self.generation += 1
        return bool(loaded)

    def _load(self) -> tuple[_Pems, ssl.SSLContext] | None:
        """None if the files changed meanwhile, so that they may be a mix of old and new ones."""
        pems = self._read()
        try:
            context = self._checked_context()
        except (OSError, ValueError) as error:
            if self._read() != pems:
                return None
            raise SetupError(f"cannot use {self}: {error}") from None
        return (pems, context) if self._read() == pems else None

    def _read(self) -> _Pems:
        def read(flag: str, path: Path) -> bytes:
            try:
                return path.read_bytes()
            except OSError as error:
                raise SetupError(f"cannot read {flag} {path}: {error.strerror}") from None

        return _Pems(*(read(flag, path) for flag, path in self.files().items()))

    def __str__(self) -> str:
        first, *others = (f"{flag} {path}" for flag, path in self.files().items())
        return f"{first} with {' and '.join(others)}"

    def _checked_context(self) -> ssl.SSLContext:
        return self._with_certificate(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))

    def _with_certificate(self, context: ssl.SSLContext) -> ssl.SSLContext:
        try:
            context.load_cert_chain(self.cert, self.key, password="")  # or OpenSSL would ask for one
        except ssl.SSLError:
            raise ValueError(
                "the certificate and key must be PEM, belong together and need no password"
            ) from None
        return context


class MutualTls(Tls):
    """Both ends of a call to a pod show a certificate. Pods are dialled by IP, so all go by one `name`."""

    def __init__(self, cert: Path, key: Path, ca: Path, name: str = POD_NAME) -> None:
        self.ca, self.name = ca, name
        super().__init__(cert, key)

    def files(self) -> dict[str, Path]:
        return {"--pod-tls-cert": self.cert, "--pod-tls-key": self.key, "--pod-tls-ca": self.ca}

    def channel_credentials(self) -> grpc.ChannelCredentials:
        """A channel keeps them for good, even when it connects again."""
        pems = self._pems
        return grpc.ssl_channel_credentials(pems.authorities, pems.key, pems.chain)

    def _checked_context(self) -> ssl.SSLContext:
        """The certificate must pass at both ends of a handshake in memory. A peer would just hang up."""
        server, client = self._end(ssl.PROTOCOL_TLS_SERVER), self._end(ssl.PROTOCOL_TLS_CLIENT)
        up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
        caller = client.wrap_bio(down, up, server_hostname=self.name)
        called = server.wrap_bio(up, down, server_side=True)
        for end, role in [(caller, "server"), (called, "client")] * 2:
            try:
                with contextlib.suppress(ssl.SSLWantReadError):
                    end.do_handshake()
            except ssl.SSLCertVerificationError as error:
                reason = error.verify_message.rstrip(".")
                raise ValueError(f"peers would refuse it as a {role}'s certificate ({reason})") from None
        if not any(kind in (caller.getpeercert(binary_form=True) or b"") for kind in _KEY_KINDS):
            raise ValueError("the key must be RSA, or ECDSA with P-256 or P-384")
        return server

    def _end(self, side: ssl._SSLMethod) -> ssl.SSLContext:
        context = self._with_certificate(ssl.SSLContext(side))
        context.verify_mode = ssl.CERT_REQUIRED
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # as in gRPC, an authority need not be a root
        try:
            context.load_verify_locations(self.ca)
        except ssl.SSLError:
            raise ValueError("the authorities must be PEM certificates") from None
        return context
