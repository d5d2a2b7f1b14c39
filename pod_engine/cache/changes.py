"""The cache entries that routers have yet to be told of."""


class Changes:
    def __init__(self) -> None:
        self._stored: dict[bytes, bool] = {}  # or else evicted

    def note(self, page_hash: bytes, *, stored: bool) -> None:
        if self._stored.pop(page_hash, None) is None:  # otherwise the two changes cancel out
            self._stored[page_hash] = stored

    def take(self) -> tuple[tuple[bytes, ...], tuple[bytes, ...]]:
        """The hashes stored and evicted since the last call. No hash is in both."""
        changes, self._stored = self._stored, {}
        return (
            tuple(page_hash for page_hash, stored in changes.items() if stored),
            tuple(page_hash for page_hash, stored in changes.items() if not stored),
        )
