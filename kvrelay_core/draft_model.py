"""Finds the checkpoint of --draft-model, and checks that it can draft for the target."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace

from kvrelay_core.checkpoint import Checkpoint, open_checkpoint
from kvrelay_core.errors import SetupError
from kvrelay_core.settings import PodSettings
from kvrelay_core.tokenizer import load_tokenizer

_PADDING = re.compile(r"\[PAD\d+\]")  # what llama.cpp's converter calls an id without a token


@contextlib.contextmanager
def about_draft_model() -> Iterator[None]:
    """So that an error says which of the two models it is about."""
    try:
        yield
    except SetupError as error:
        raise SetupError(f"--draft-model: {error}") from None


def open_draft_model(settings: PodSettings) -> Checkpoint | None:
    if settings.draft_model is None:
        return None
    with about_draft_model():
        return open_checkpoint(settings.draft_model, weights=True)


def locate_draft_model(target: Checkpoint, settings: PodSettings) -> PodSettings:
    """Check it and download it. The result names it by a path, which works in any process."""
    if settings.draft_model is None:
        if settings.draft_quantize:
            raise SetupError("--draft-quantize needs --draft-model")
        return settings
    if settings.mtp:
        raise SetupError("--mtp and --draft-model are two ways to draft; give only one")
    with about_draft_model():
        _check_token_ids(target, open_checkpoint(settings.draft_model, weights=False))
        path = open_checkpoint(settings.draft_model, weights=True).path
    return replace(settings, draft_model=str(path.absolute()))


def _check_token_ids(target: Checkpoint, draft: Checkpoint) -> None:
    """Either may have more tokens at the end, and reserved ones may have other names."""
    if target.tokenizer and not draft.gguf and draft.files.read("tokenizer.json") is None:
        return  # --tokenizer stands in for both
    tokenizers = [load_tokenizer(each.tokenizer_files) for each in (target, draft)]
    target_ids, draft_ids = (each.get_vocab() for each in tokenizers)
    added = {token_id for each in tokenizers for token_id in each.get_added_tokens_decoder()}
    names = {token_id: token for token, token_id in draft_ids.items() if not _PADDING.fullmatch(token)}
    for token, token_id in sorted(target_ids.items(), key=lambda item: item[1]):
        if draft_ids.get(token, token_id) != token_id and "reserved" not in token:
            difference = f"{token!r} is {draft_ids[token]} there, and {token_id} in MODEL"
        elif names.get(token_id, token) != token and token_id not in added and not _PADDING.fullmatch(token):
            difference = f"{token_id} is {names[token_id]!r} there, and {token!r} in MODEL"
        else:
            continue
        raise SetupError(f"{draft.name} has other token ids than {target.name}: {difference}")
