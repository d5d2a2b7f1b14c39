"""Picks one model from the GGUF files of a repository or a folder, by a tag such as Q4_K_M."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from kvrelay_core.errors import SetupError
from kvrelay_core.gguf.header import without_part

# These lie beside a model: its vision tower, the statistics that it was quantized with, and drafters.
_NO_MODEL = re.compile(r"mmproj|imatrix\.gguf$|^imatrix|^(mtp|eagle3|dflash|dspark)-", re.IGNORECASE)
_TAG = re.compile(r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q[0-9]|B?F16|F32|FP16|MXFP4|NVFP4)\w*")


def models_in(names: Iterable[str]) -> list[str]:
    """Those files that are models. A split one is there once, as its earliest part."""
    return sorted(
        {
            without_part(name): name
            for name in sorted(names, reverse=True)
            if name.lower().endswith(".gguf") and not _NO_MODEL.search(PurePosixPath(name).name)
        }.values()
    )


def tags_of(models: list[str]) -> list[str]:
    """For each, a tag that chooses it. That is its whole name where nothing shorter does."""
    tags = [_own_tag(name) for name in models]
    return [tag if tag and tags.count(tag) == 1 else name for tag, name in zip(tags, models, strict=True)]


def matching(models: list[str], tag: str) -> list[str]:
    """Q4_K_M means UD-Q4_K_M only if there is no plain one, and Q4_K never means Q4_K_M."""
    within = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}(?!\w)", re.IGNORECASE)
    return (
        [name for name in models if name.lower() == tag.lower()]
        or [name for name in models if _own_tag(name) == tag.upper()]
        or [name for name in models if within.search(name)]
    )


def choose(repository: str, models: list[str], tag: str) -> str:
    if not models:
        raise SetupError(f"{repository} has no GGUF model; for its safetensors, leave out :{tag}")
    if len(found := matching(models, tag)) != 1:
        choices = [
            each for each, name in zip(tags_of(models), models, strict=True) if name in (found or models)
        ]
        problem = "several GGUF files" if found else "no GGUF file"
        raise SetupError(f"{repository} has {problem} for the tag {tag!r}; choose from {', '.join(choices)}")
    return found[0]


def _own_tag(name: str) -> str:
    return str(["", *_TAG.findall(name.upper())][-1])
