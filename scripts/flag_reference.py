"""Writes docs/flags.md from the command line's own definitions."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args, get_origin, get_type_hints

import typer.main
from typer.core import TyperGroup, TyperOption

from kvrelay.cli.commands import app

PAGE = Path(__file__).parents[1] / "docs/flags.md"

# A flag that is the same in all of a group's commands is listed once, under the first such group.
_GROUPS = (
    ("serve", "router", "prefill", "decode"),
    ("serve", "prefill", "decode"),
    ("serve", "router"),
    ("generate", "chat"),
)
_INTRODUCTION = """\
<!-- scripts/flag_reference.py writes this page. To change it, edit a flag's help, and run that script. -->

# Flags

`kvrelay COMMAND --help` prints the same flags, and `kvrelay --version` the version.
[Running](running.md) shows how to use them.

Under each flag is its environment variable. A flag wins over its variable. The variable of a repeatable
server flag takes values with commas between them. A port's variable is ignored if it starts with `tcp://`,
because Kubernetes sets those for a Service named kvrelay.
"""


def render() -> str:
    group = typer.main.get_command(app)
    assert isinstance(group, TyperGroup)
    lines = [_INTRODUCTION, "| Command | Does |", "|---|---|"]
    rows: dict[str, list[str]] = {}
    for name, command in group.commands.items():
        arguments = [str(each.metavar) for each in command.params if not isinstance(each, TyperOption)]
        lines.append(f"| `{' '.join(['kvrelay', name, *arguments])}` | {command.help} |")
        options = [each for each in command.params if isinstance(each, TyperOption) and not each.hidden]
        types = get_type_hints(command.callback)
        rows[name] = [_row(option, _choices(types[str(option.name)])) for option in options]
    for names, own in _sections(rows):
        lines += ["", f"## {', '.join(names)}", "", "| Flag | Default | Meaning |", "|---|---|---|", *own]
    return "\n".join(lines) + "\n"


def _sections(rows: dict[str, list[str]]) -> Iterator[tuple[tuple[str, ...], list[str]]]:
    order, sections = list(rows), dict[tuple[str, ...], list[str]]()
    for names in (*_GROUPS, *((name,) for name in rows)):
        sections[names] = [row for row in rows[names[0]] if all(row in rows[name] for name in names)]
        rows = rows | {name: [row for row in rows[name] if row not in sections[names]] for name in names}
    for names in sorted(sections, key=lambda names: order.index(names[0])):
        yield names, sections[names]


def _choices(annotation: object) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in _choices(part)]


def _row(option: TyperOption, choices: list[str]) -> str:
    meaning, _, described_default = str(option.help).replace("*", r"\*").partition("Default: ")
    default = "" if option.default is None or option.is_flag else f"`{option.default}`"
    default = "required" if option.required else described_default.removesuffix(".") or default
    if choices:
        meaning += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
    flags = [" ".join(filter(None, [flag, option.metavar])) for flag in option.opts]
    variables = [option.envvar] if isinstance(option.envvar, str) else option.envvar or []
    return f"| {'<br>'.join(f'`{name}`' for name in [*flags, *variables])} | {default} | {meaning.strip()} |"


if __name__ == "__main__":
    PAGE.write_text(render())
