"""Finds the checkpoint of --draft-model, and checks that it can draft for the target."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace

from kvrelay_core.checkpoint import Checkpoint, open_checkpoint
from kvrelay_core.errors import SetupError
from kvrelay_core.gguf.vocabulary import Vocabulary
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
    if not settings.draft_model:
        return None
    with about_draft_model():
        return open_checkpoint(settings.draft_model, weights=True)


def locate_draft_model(target: Checkpoint, settings: PodSettings) -> PodSettings:
    """Check it and download it. The result names it by a path, which works in any process."""
    if not settings.draft_model:
        if settings.draft_quantize:
            raise SetupError("--draft-quantize needs --draft-model")
        return settings
    if settings.mtp:
        raise SetupError("--mtp and --draft-model are two ways to draft; give only one")
    with about_draft_model():
        _check_token_ids(target, open_checkpoint(settings.draft_model, weights=False))
        # With the target's tokenizer, since a GGUF file's own may be of a kind that can't cut text here.
        tokenizer = str(target.tokenizer or target.path)
        path = open_checkpoint(settings.draft_model, weights=True, tokenizer=tokenizer).path
    return replace(settings, draft_model=str(path.absolute()))


def _check_token_ids(target: Checkpoint, draft: Checkpoint) -> None:
    """Either may have more tokens at the end, and reserved ones may have other names."""
    if target.tokenizer and not _has_tokens(draft):
        return  # --tokenizer stands in for both
    (target_ids, target_added), (draft_ids, draft_added) = _token_ids(target), _token_ids(draft)
    added = target_added | draft_added
    names = {token_id: token for token, token_id in draft_ids.items() if not _PADDING.fullmatch(token)}
    for token, token_id in sorted(target_ids.items(), key=lambda item: item[1]):
        if draft_ids.get(token, token_id) != token_id and "reserved" not in token:
            difference = f"{token!r} is {draft_ids[token]} there, and {token_id} in MODEL"
        elif names.get(token_id, token) != token and token_id not in added and not _PADDING.fullmatch(token):
            difference = f"{token_id} is {names[token_id]!r} there, and {token!r} in MODEL"
        else:
            continue
        raise SetupError(f"{draft.name} has other token ids than {target.name}: {difference}")


def _has_tokens(checkpoint: Checkpoint) -> bool:
    if checkpoint.gguf:
        return bool(checkpoint.gguf.metadata.get("tokenizer.ggml.tokens"))
    return (checkpoint.folder / "tokenizer.json").exists()


def _token_ids(checkpoint: Checkpoint) -> tuple[dict[str, int], set[int]]:
    """Each token's id, and the ids of added tokens. A GGUF file lists them, however it cuts text."""
    if checkpoint.gguf and not checkpoint.tokenizer and _has_tokens(checkpoint):
        vocabulary = Vocabulary(checkpoint.gguf.metadata)
        return vocabulary.ids, set(vocabulary.added())
    tokenizer = load_tokenizer(checkpoint.tokenizer_files)
    return tokenizer.get_vocab(), set(tokenizer.get_added_tokens_decoder())
