"""Starts the servers of the manual's examples, and asks each for an answer."""

import re
import socket
import subprocess
import sys
from dataclasses import replace

import pytest
import trustme

from kvrelay import Client, Sampling
from support import llama_cpp
from support.checkpoints import SMOLLM2
from support.manual import EXAMPLES, PAGE_WITH_OWN_SERVER, port_of
from support.processes import free_port

# A GPU, a checkpoint with an MTP layer, or a repository that the tests don't download.
OUT_OF_REACH = re.compile(r"--device cuda|--mtp| (?!HuggingFaceTB/|ibm-granite/)[\w-]+/\w")
STAND_INS = {r"\bMODEL\b": SMOLLM2, r"0\.0\.0\.0": "127.0.0.1", "~/": "./", r"(?m)^pip .*": ""}
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"

pytestmark = pytest.mark.timeout(1800)


def runnable():
    """Several `serve` commands in one example are alternatives."""
    for example in EXAMPLES:
        serves = [line for line in example.servers if line.startswith("kvrelay serve")]
        for chosen in serves or example.servers[:1]:
            code = "\n".join(
                line for line in example.code.split("\n") if line == chosen or line not in serves
            )
            for pattern, stand_in in STAND_INS.items():
                code = re.sub(pattern, stand_in, code)
            if not OUT_OF_REACH.search(chosen.partition("#")[0]):
                yield replace(example, code=code)


@pytest.fixture(scope="module")
def gguf(smollm2, tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "model.gguf"
    converter = llama_cpp.source() / "convert_hf_to_gguf.py"
    subprocess.run([sys.executable, converter, smollm2, "--outtype=bf16", f"--outfile={path}"], check=True)
    return path


@pytest.fixture
def silent_collector():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


@pytest.mark.parametrize("example", list(runnable()), ids=str)
def test_a_server_starts_and_answers(example, processes, tmp_path, smollm2, gguf, silent_collector):
    for name in re.findall(r"\./(\S+)", " ".join(example.servers)):
        if "/" not in name:
            (tmp_path / name).symlink_to(gguf if name.endswith(".gguf") else smollm2)
    (tmp_path / "chatml.jinja").write_text(CHATML)
    authority = trustme.CA()
    leaf = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(trusted := tmp_path / "trusted.pem")
    leaf.cert_chain_pems[0].write_to_path(tmp_path / "chain.pem")
    leaf.private_key_pem.write_to_path(tmp_path / "key.pem")

    ports = {"50061": free_port(), "50071": free_port(), "8080": 0, "4318": silent_collector}
    shell = example.start(processes, ports, KVRELAY_PORT="0", KVRELAY_HTTP_PORT="0")
    address, url = shell.logged(r"gRPC on (\S+), HTTP on (\S+)\n").groups()
    shell.logged(r"The decode pod \S+ is ready")
    key = max(process.environ().get("KVRELAY_API_KEY", "") for process in [shell, *shell.children()])
    with Client(address, api_key=key or None, tls=url.startswith("https") and trusted) as client:
        answer = client.generate(
            "The capital of France is the city of", Sampling(max_tokens=4, temperature=0)
        )
    assert "Paris" in answer.text

    for each in EXAMPLES:
        if each.is_client and each.page == example.page == PAGE_WITH_OWN_SERVER:
            process = each.start(processes, {"8000": port_of(url)})
            assert process.wait() == 0, process.log()
