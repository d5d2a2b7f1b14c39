"""Runs the manual's examples that call a server."""

import pytest

from kvrelay import Client, Sampling
from support.manual import EXAMPLES, PAGE_WITH_OWN_SERVER, port_of
from support.processes import free_port, program


@pytest.fixture(scope="module", autouse=True)
def earlier_drafts(server):
    """The examples that read metrics need some."""
    with Client(server.address()) as client:
        client.generate("one two three " * 8, Sampling(temperature=0, max_tokens=8))


@pytest.mark.parametrize(
    "example", [each for each in EXAMPLES if each.is_client and each.page != PAGE_WITH_OWN_SERVER], ids=str
)
def test_an_example_runs(server, processes, example):
    if "grpcurl" in example.code:
        program("grpcurl")
    address, url = server.address(), server.url()
    ports = {"50051": port_of(address), "8000": port_of(url), "30000": free_port(), "29000": free_port()}
    process = example.start(processes, ports, KVRELAY_ADDRESS=address, KVRELAY_URL=url, HF_ENDPOINT=url)
    assert process.wait() == 0, process.log()
    assert process.log() == example.output if example.output else process.log()
