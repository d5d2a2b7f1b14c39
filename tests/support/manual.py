"""The manual's pages, and the examples in them. CONTRIBUTING.md says how each kind of example is tested."""

import itertools
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from support.processes import KVRELAY

ROOT = Path(__file__).parents[2]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text()
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}
BLOCK = re.compile(r"(?ms)^```(\w+)\n(.*?)^```")
# Its Python needs the server that the page starts, and not the usual one.
PAGE_WITH_OWN_SERVER = "docs/routed-experts.md"

_SERVER = re.compile(r"(?m)^(?:\w+=\S+ )*(kvrelay (?:serve|router|prefill|decode) .*)$")
_BUILD = re.compile(r"(?m)^(make|pip|docker|helm|python -m benchmarks) ")


@dataclass(frozen=True)
class Example:
    page: str
    index: int
    language: str
    code: str
    output: str | None  # of the `text` block after it

    def __str__(self):
        return f"{self.page}-{self.index}"

    @property
    def servers(self):
        """Its commands that start one."""
        return _SERVER.findall(self.code)

    @property
    def is_client(self):
        return not self.servers and not _BUILD.search(self.code)

    def start(self, processes, ports, **variables):
        """`ports` has one to use in place of each in the text."""
        code = re.sub(rf"\b({'|'.join(ports)})\b", lambda match: str(ports[match[1]]), self.code)
        runner = [sys.executable] if self.language == "python" else ["bash", "-e", "-o", "pipefail"]
        variables["PATH"] = f"{KVRELAY.parent}:{os.environ['PATH']}"
        return processes.start_other(*runner, "-c", code, env=variables)


def port_of(address):
    return address.rpartition(":")[2]


def _examples():
    for page, text in PAGES.items():
        blocks = itertools.pairwise([*BLOCK.findall(text), ("", "")])
        for index, ((language, code), (kind, output)) in enumerate(blocks):
            if language in ("python", "sh"):
                joined = code.replace("\\\n", "") if language == "sh" else code
                yield Example(page, index, language, joined, output if kind == "text" else None)


EXAMPLES = list(_examples())
