"""Runs the examples of the reference pages. A `text` block is the output of the example before it."""

import itertools
import os
import re
import sys
from pathlib import Path

import pytest

from support.processes import KVRELAY, free_port, program

ROOT = Path(__file__).parents[2]
APIS = ["grpc", "openai", "responses", "anthropic", "vllm"]
GUIDES = ["structured", "monitoring", "bench", "batch", "chat"]
PAGES = ["README.md", *(f"docs/{name}.md" for name in APIS + GUIDES)]


def examples():
    for page in PAGES:
        blocks = re.findall(r"(?ms)^```(\w+)\n(.*?)^```", (ROOT / page).read_text())
        for index, ((language, code), (kind, output)) in enumerate(itertools.pairwise([*blocks, ("", "")])):
            if language == "python" or (language == "sh" and page != "README.md"):
                yield pytest.param(language, code, output if kind == "text" else None, id=f"{page}-{index}")


@pytest.mark.parametrize(("language", "code", "output"), list(examples()))
def test_an_example_runs(server, processes, language, code, output):
    if "grpcurl" in code:
        program("grpcurl")
    ports = {
        "50051": server.address(),
        "8000": server.url(),
        "30000": f":{free_port()}",
        "29000": f":{free_port()}",
    }
    code = re.sub(rf"\b({'|'.join(ports)})\b", lambda match: ports[match[1]].rpartition(":")[2], code)
    shell = ["bash", "-e", "-o", "pipefail"]
    environment = {"PATH": f"{KVRELAY.parent}:{os.environ['PATH']}", "HF_ENDPOINT": server.url()}
    example = processes.start_other(
        *([sys.executable] if language == "python" else shell), "-c", code, env=environment
    )
    assert example.wait() == 0, example.log()
    assert example.log() == output if output else example.log()
