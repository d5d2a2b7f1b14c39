"""A checkpoint's tokenizer: text to token ids, and each token id to its bytes."""

import itertools
import json
import re
from collections.abc import Iterable, Sequence

import tokenizers

from kvrelay_core.checkpoint import Checkpoint
from kvrelay_core.errors import SetupError
from kvrelay_core.request import check_ids
from kvrelay_core.text_files import TextFiles
from kvrelay_core.token_count import count_in_pieces
from kvrelay_core.tokenizer_digest import Digest, digest_of

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Tokenizers in other formats. The Hub's are not downloaded, so a folder may lack these too.
_UNREAD_FILES = ("tekken.json", "tokenizer.model")

# These are text even where a tokenizer calls them special, so a raw completion shows them.
_ALWAYS_TEXT = ("<think>", "</think>", "<tool_call>", "</tool_call>")

_PIECE_LENGTH = 1 << 13
_MIN_LOOKAHEAD = 1 << 10
# A text's ending is read without what comes before it, which may change this many of its first tokens.
_UNSURE_TOKENS = 256


def load_tokenizer(files: TextFiles) -> tokenizers.Tokenizer:
    if (data := files.read("tokenizer.json")) is None:
        others = [name for name in _UNREAD_FILES if files.locate(name).exists()]
        raise SetupError(
            f"{files.path} has no tokenizer.json, which kvrelay needs; it can't read "
            f"{' or '.join(others or _UNREAD_FILES)}. Add the model's tokenizer.json to the folder, "
            "or give it as --tokenizer"
        )
    try:
        tokenizer: tokenizers.Tokenizer = tokenizers.Tokenizer.from_buffer(data)
    except Exception as error:  # the library raises nothing narrower
        raise SetupError(f"cannot read the tokenizer {files.locate('tokenizer.json')}: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._inner = inner = load_tokenizer(checkpoint.tokenizer_files)
        self.num_tokens: int = inner.get_vocab_size(with_added_tokens=False)
        self._checkpoint = checkpoint
        self.longest_token = max(map(len, inner.get_vocab()), default=1)  # in characters
        self._lookahead = max(_MIN_LOOKAHEAD, 4 * self.longest_token)
        added = inner.get_added_tokens_decoder().items()
        self._special_ids = {
            id_ for id_, token in added if token.special and token.content not in _ALWAYS_TEXT
        }
        decoder = json.loads(inner.decoder.__getstate__()) if inner.decoder else {"type": None}
        self._decoders = {step["type"] for step in decoder.get("decoders", [decoder])}
        self._alphabet = _byte_level_alphabet()
        self._bytes: dict[int, bytes] = {}

    def digest(self) -> Digest:
        return digest_of(self._inner)

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Only the batch form lets go of the GIL.
        return list(self._inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def decode(self, token_ids: Sequence[int]) -> str:
        """Special tokens are spelled out."""
        check_ids("tokens", token_ids, max(self._checkpoint.vocab_size, self._inner.get_vocab_size()))
        return str(self._inner.decode_batch([list(token_ids)], skip_special_tokens=False)[0])

    def ending(self, text: str, num_tokens: int) -> str:
        """An ending that holds the text's last `num_tokens`, and at most about as many again."""
        length = _PIECE_LENGTH + num_tokens
        while length < len(text) and not self.is_far_over(text[-length:], num_tokens + _UNSURE_TOKENS):
            length *= 2
        return text[-length:]

    def is_far_over(self, text: str, limit: int) -> bool:
        """Whether the text has over `limit` tokens, found in little memory and without reading past them.

        It may be False for a text that is only just over, which costs `encode` no more than one that fits.
        """
        counts = count_in_pieces(self._inner, text, _PIECE_LENGTH, self._lookahead)
        return any(total > limit for total in itertools.accumulate(counts))

    def token_id(self, token: str) -> int | None:
        token_id: int | None = self._inner.token_to_id(token)
        return token_id

    def special_ids(self, tokens: Iterable[str]) -> dict[str, int]:
        """The ids of those tokens that are special, and so add no text."""
        ids = {token: self._inner.token_to_id(token) for token in tokens}
        return {token: token_id for token, token_id in ids.items() if token_id in self._special_ids}

    def token_name(self, token_id: int) -> str:
        """How the vocabulary lists a token, which is the only spelling that a special one has."""
        return str(self._inner.id_to_token(token_id) or "")

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds to the text before it. Special tokens, and ids that only pad, add nothing."""
        if token_id not in self._bytes:
            self._bytes[token_id] = self._spell(token_id)
        return self._bytes[token_id]

    def spelled_bytes(self, token_id: int) -> bytes:
        """`token_bytes`, but with a special token spelled out."""
        return self.token_bytes(token_id) or self.token_name(token_id).encode() * (
            token_id in self._special_ids
        )

    def _spell(self, token_id: int) -> bytes:
        token: str | None = self._inner.id_to_token(token_id)
        if token is None or token_id in self._special_ids:
            return b""
        if token in _ALWAYS_TEXT:
            return token.encode()
        if "ByteLevel" in self._decoders and set(token) <= self._alphabet.keys():
            return bytes(self._alphabet[character] for character in token)
        if "ByteFallback" in self._decoders and (match := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        # A decoder may trim the first token of a text, so read this one in second place.
        once, twice = self._inner.decode([token_id]), self._inner.decode([token_id] * 2)
        return str(twice[len(once) :]).encode()


def _byte_level_alphabet() -> dict[str, int]:
    """A printable Latin-1 byte stands for itself. The others take the code points from 256, in order."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}
