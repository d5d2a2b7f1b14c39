"""Holds the manual to the code, without a server. tests/clients/test_docs.py runs its examples."""

import re
import runpy
import shlex
import tomllib

import pytest
import typer.main

from benchmarks.__main__ import BENCHMARKS
from kvrelay.cli.commands import app
from support import llama_cpp
from support.manual import BLOCK, EXAMPLES, PAGES, ROOT

COMMANDS = typer.main.get_command(app).commands
SERVE_FLAGS = {flag for option in COMMANDS["serve"].params for flag in option.opts}


def anchors(text):
    """As GitHub makes them."""
    headings = re.findall(r"(?m)^#+ (.*)", BLOCK.sub("", text))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", BLOCK.sub("", PAGES[page])):
        file, _, anchor = target.partition("#")
        yield target, ((ROOT / page).parent / file if file else ROOT / page).resolve(), anchor


def flags(text):
    return set(re.findall(r"`(-[\w-]+)", text))


def flags_of_guide(page):
    """The other server's, and kvrelay's. Those above the table belong to both."""
    section = re.search(r"(?s)## Flags\n(.*?)\n## ", PAGES[page])[1]
    shared = flags(re.search(r"(?s)as they are: (.*?)\. ", section)[1])
    theirs, ours = zip(*re.findall(r"(?m)^\| (.*?) \| (.*) \|$", section), strict=True)
    return shared | flags(" ".join(theirs)), shared | flags(" ".join(ours))


def test_the_flag_reference_is_up_to_date():
    render = runpy.run_path(str(ROOT / "scripts/flag_reference.py"))["render"]
    assert PAGES["docs/flags.md"] == render(), "run: python scripts/flag_reference.py"


@pytest.mark.parametrize("name", COMMANDS)
def test_the_flag_reference_has_each_flag_of_a_command_and_no_other(name):
    sections = re.findall(r"(?ms)^## ([^\n]*)(.*?)(?=^## |\Z)", PAGES["docs/flags.md"])
    own = "".join(table for heading, table in sections if name in heading.split(", "))
    listed = [flag for cell in re.findall(r"(?m)^\| (.*?) \|", own) for flag in flags(cell)]
    shown = [flag for option in COMMANDS[name].params if not option.hidden for flag in option.opts]
    assert sorted(listed) == sorted(flag for flag in shown if flag.startswith("-"))


def test_every_link_leads_to_a_file_and_a_heading():
    broken = [
        f"{page}: {target}"
        for page in PAGES
        for target, path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path.read_text()))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    linked = {path for _, path, _ in links("README.md")}
    assert [page for page in PAGES if (ROOT / page).resolve() not in linked] == ["README.md"]


@pytest.mark.parametrize("example", [each for each in EXAMPLES if each.servers], ids=str)
def test_a_command_that_starts_a_server_parses(example):
    for line in example.servers:
        _, name, *arguments = shlex.split(line.removesuffix("&"), comments=True)
        assert COMMANDS[name].make_context(name, arguments).params["model"]


def test_make_targets_benchmarks_and_extras_exist():
    text = "\n".join(PAGES.values())
    targets = re.findall(r"(?m)(?:^|`|&& )make ([a-z-]+)", text)
    runs = re.findall(r"(?:make bench ARGS=|`ARGS=|python -m benchmarks )'?(\w[\w -]*)", text)
    benchmarks = [name for run in runs for name in run.partition("--")[0].split() if name != "NAME"]
    extras = re.findall(r"pip install (?:-e )?'\.\[(\w+)\]'", text)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for named, known in (
        (targets, re.findall(r"(?m)^([a-z-]+):", (ROOT / "Makefile").read_text())),
        (benchmarks, BENCHMARKS),
        (extras, project["optional-dependencies"]),
    ):
        assert named
        assert set(named) - set(known) == set()


@pytest.mark.parametrize("page", ["docs/from-vllm.md", "docs/from-llama-cpp.md"])
def test_a_guide_advises_only_flags_that_serve_has(page):
    _, ours = flags_of_guide(page)
    assert "--model" in ours
    assert ours - SERVE_FLAGS == set()


@pytest.mark.slow
def test_the_guide_names_only_flags_that_llama_server_has():
    theirs, _ = flags_of_guide("docs/from-llama-cpp.md")
    reference = (llama_cpp.source() / "tools/server/README.md").read_text()
    rows = re.findall(r"(?m)^\| `(-.*?)` \| (?!the argument has been removed)", reference)
    assert "--ctx-size" in theirs
    assert theirs - {flag for row in rows for flag in re.findall(r"-[\w-]+", row)} == set()
