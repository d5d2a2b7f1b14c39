"""Certificates in a folder, laid out and replaced as the kubelet does with a mounted Secret."""

import tempfile
from pathlib import Path

import grpc

from kvrelay_core.tls import MutualTls

NAMES = ("kvrelay-pod", "127.0.0.1")  # the second lets it serve a router's public ports too


def issue(authority, trusted=None, names=NAMES, **options):
    """A Secret's files. It trusts its own authority, unless others are given."""
    leaf = authority.issue_cert(*names, **options)
    return {
        "tls.crt": b"".join(pem.bytes() for pem in leaf.cert_chain_pems),
        "tls.key": leaf.private_key_pem.bytes(),
        "ca.crt": b"".join(each.cert_pem.bytes() for each in trusted or [authority]),
    }


def pod_channel(address, files, name="kvrelay-pod"):
    """gRPC's own client. It shows a certificate if `files` has one."""
    credentials = grpc.ssl_channel_credentials(*map(files.get, ("ca.crt", "tls.key", "tls.crt")))
    return grpc.secure_channel(address, credentials, [("grpc.ssl_target_name_override", name)])


class Secret:
    def __init__(self, parent, files):
        self.folder = Path(tempfile.mkdtemp(dir=parent))
        self.replace(files)
        self.cert, self.key, self.ca = paths = [
            self.folder / name for name in ("tls.crt", "tls.key", "ca.crt")
        ]
        for path in paths:
            path.symlink_to(f"..data/{path.name}")
        self.flags = [f"--pod-tls-cert={self.cert}", f"--pod-tls-key={self.key}", f"--pod-tls-ca={self.ca}"]

    def replace(self, files):
        self.files, version = files, Path(tempfile.mkdtemp(dir=self.folder))
        for name, data in files.items():
            (version / name).write_bytes(data)
        (self.folder / "..data_tmp").symlink_to(version.name)
        (self.folder / "..data_tmp").replace(self.folder / "..data")

    def tls(self, *name):
        return MutualTls(self.cert, self.key, self.ca, *name)
