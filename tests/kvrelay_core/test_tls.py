import re
import subprocess
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import trustme

from kvrelay.cli import flags
from kvrelay_core.errors import SetupError
from kvrelay_core.tls import MutualTls
from support.certificates import Secret, issue
from support.processes import program

OURS, THEIRS = trustme.CA(), trustme.CA()
NOW, DAY = datetime.now(UTC), timedelta(days=1)
FAULTS = {
    "belong together": issue(OURS) | {"tls.key": issue(OURS)["tls.key"]},
    "must be PEM, belong": issue(OURS) | {"tls.crt": b""},
    "authorities must be PEM": issue(OURS) | {"ca.crt": b""},
    "cannot read --pod-tls-ca .*No such file": {"tls.crt": b"", "tls.key": b""},
    "unable to get local issuer": issue(THEIRS, [OURS]),
    "has expired": issue(OURS, not_before=NOW - 2 * DAY, not_after=NOW - DAY),
    "not yet valid": issue(OURS, not_before=NOW + DAY),
    "not valid for 'kvrelay-pod'": issue(OURS, names=["other"]),
}


@pytest.mark.parametrize("words", FAULTS)
def test_bad_files_stop_a_start_but_not_a_running_server(tmp_path, caplog, words):
    secret = Secret(tmp_path, issue(OURS))
    tls = secret.tls()
    context = tls.ssl_context
    secret.replace(FAULTS[words])
    with pytest.raises(SetupError, match=words) as caught:
        secret.tls()
    assert (tls.reload(), tls.reload(), tls.ssl_context) == (False, False, context)
    assert caplog.messages == [f"Keeping the old certificate: {caught.value}"]
    secret.replace(issue(OURS))
    assert (tls.reload(), tls.reload(), tls.generation) == (True, False, 1)


@pytest.mark.parametrize(
    ("key", "usage", "words"),
    [
        ("rsa:2048", "serverAuth,clientAuth", None),
        ("ec -pkeyopt ec_paramgen_curve:P-384", "serverAuth,clientAuth", None),
        ("ec -pkeyopt ec_paramgen_curve:P-256", "serverAuth", "as a client's certificate .*purpose"),
        ("ec -pkeyopt ec_paramgen_curve:P-256", "clientAuth", "as a server's certificate .*purpose"),
        ("ec -pkeyopt ec_paramgen_curve:P-521", "serverAuth,clientAuth", "must be RSA, or ECDSA"),
        ("ed25519", "serverAuth,clientAuth", "must be RSA, or ECDSA"),
    ],
)
def test_openssls_certificates_need_both_usages_and_a_key_that_grpc_can_use(tmp_path, key, usage, words):
    options = f"req -x509 -newkey {key} -nodes -keyout key -out cert -subj /CN=any"
    options += f" -addext subjectAltName=DNS:kvrelay-pod -addext extendedKeyUsage={usage}"
    subprocess.run([program("openssl"), *options.split()], cwd=tmp_path, check=True, capture_output=True)
    paths = [tmp_path / name for name in ("cert", "key", "cert")]
    if words:
        with pytest.raises(SetupError, match=words):
            MutualTls(*paths)
    else:
        MutualTls(*paths)


def test_the_manuals_commands_make_files_that_pass(tmp_path):
    page = (Path(__file__).parents[2] / "docs/operations.md").read_text()
    script = re.search(r"(?ms)^new='openssl.*?(?=^kvrelay)", page)[0]
    subprocess.run(["bash", "-ec", script], cwd=tmp_path, check=True, capture_output=True)
    MutualTls(*(tmp_path / name for name in ("tls.crt", "tls.key", "ca.crt")))


def test_a_swap_in_the_middle_of_a_reading_gives_no_mix_of_old_and_new_and_no_error(tmp_path, caplog):
    secret = Secret(tmp_path, issue(OURS))
    tls = secret.tls()

    class SwappedBeforeItIsRead(type(secret.key)):
        num_swaps = 2

        def read_bytes(self):
            if self.num_swaps:
                self.num_swaps -= 1
                secret.replace(issue(OURS))
            return super().read_bytes()

    tls.key = SwappedBeforeItIsRead(secret.key)
    assert (tls.reload(), tls.reload(), caplog.messages) == (False, True, [])


def test_flags_that_would_leave_tls_off_are_refused(tmp_path, monkeypatch):
    with pytest.raises(SetupError, match="also needs --pod-tls-key and --pod-tls-ca"):
        flags.pod_tls(tmp_path, None, None, "kvrelay-pod")
    with pytest.raises(SetupError, match="also needs --pod-tls-cert"):
        flags.pod_tls(None, None, None, "other")
    with pytest.raises(SetupError, match="takes a DNS name"):
        flags.pod_tls(tmp_path, tmp_path, tmp_path, "")
    monkeypatch.setenv("KVRELAY_POD_TLS_CERT", "")
    with pytest.raises(SetupError, match="is empty"):
        flags.pod_tls(None, None, None, "kvrelay-pod")
