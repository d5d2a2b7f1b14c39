"""Names a page by its tokens and by every token before it, the same way in every process."""

import struct
from collections.abc import Callable, Sequence
from hashlib import blake2b


class PageHashes:
    """The chained hashes of a sequence's pages, computed when first asked for. The sequence may grow."""

    def __init__(self, token_ids: Sequence[int], page_size: int, salt: str = "") -> None:
        self._token_ids = token_ids
        self._page_size = page_size
        # The salt stands in for a page before the first. `person` keeps it from posing as a real one.
        self._root = blake2b(salt.encode(), digest_size=20, person=b"salt").digest()
        self._hashes: list[bytes] = []

    def __getitem__(self, page: int) -> bytes:
        hashes, size = self._hashes, self._page_size
        while len(hashes) <= page:
            start = len(hashes) * size
            tokens = struct.pack(f"<{size}i", *self._token_ids[start : start + size])
            hashes.append(blake2b((hashes[-1] if hashes else self._root) + tokens, digest_size=20).digest())
        return hashes[page]

    def first(self, num_pages: int) -> list[bytes]:
        return [self[page] for page in range(num_pages)]


def longest_prefix(is_cached: Callable[[int], bool], lookback: int, least: int, most: int) -> int:
    """In pages: the longest one whose last `lookback` pages are all cached, or else `least`."""
    while most > least:
        missing = next((page for page in range(max(0, most - lookback), most) if not is_cached(page)), None)
        if missing is None:
            return most
        most = missing  # every longer prefix that is left needs that page
    return least
