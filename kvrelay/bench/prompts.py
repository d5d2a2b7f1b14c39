"""Distinct English prompts of a given length in tokens."""

import random

from kvrelay_core.checkpoint import open_tokenizer_files
from kvrelay_core.errors import SetupError
from kvrelay_core.tokenizer import load_tokenizer

_WORDS = {
    "who": "the baker, a young doctor, our neighbour, the old captain, her brother, a tired student, the"
    " mayor, two farmers, the new teacher, a stranger, the night guard, his aunt, the engineers, "
    "a painter, my landlord",
    "did": "repaired, sold, painted, measured, borrowed, described, carried, found, inspected, sketched,"
    " hid, ordered, cleaned, photographed, remembered, returned, moved, opened, praised, forgot",
    "what": "a wooden boat, the broken clock, some old letters, the garden gate, a box of maps, the "
    "church bell, three copper pots, a heavy ladder, the winter coats, an iron stove, the last "
    "bicycle, a small piano",
    "where": "near the harbour, behind the school, at the market, on the north road, beside the river, in "
    "the cellar, under the bridge, outside the station, across the square, at the edge of the "
    "forest",
    "when": "On Monday, Before dawn, Last spring, After the storm, That evening, Years later, At noon, In"
    " October, During the festival, The next morning, Late one night, A week earlier, Soon "
    "afterwards",
    "why": "nobody else would, the rain had stopped, money was short, guests were coming, it seemed "
    "wise, the council had asked, there was time to spare, the road was closed, winter was near",
}
_SENTENCES = (
    "{when}, {who} {did} {what} {where}.",
    "{when}, {who} {did} {what}, because {why}.",
    "{when}, since {why}, {who} {did} {what} {where}.",
    "{when}, people said that {who} had once {did} {what}, although {why}.",
)


class Prompts:
    def __init__(self, tokenizer: str, seed: int) -> None:
        """`tokenizer` is any MODEL, or a tokenizer.json."""
        try:
            self._tokenizer = load_tokenizer(open_tokenizer_files(tokenizer))
        except SetupError as error:
            raise SetupError(
                f"cannot load the tokenizer of {tokenizer}, which sizes the prompts; "
                f"give its folder or hub id as --tokenizer ({error})"
            ) from None
        self._words = {kind: words.split(", ") for kind, words in _WORDS.items()}
        self.random = random.Random(seed)

    def make(self, num_tokens: int, prefix: str = "") -> str:
        """It starts with `prefix`, which counts towards its length, and then with a few tokens of its own."""
        text = prefix + " " * bool(prefix) + f"{self.random.randrange(10**6)}."
        while len(ends := [end for _, end in self._tokenizer.encode(text).offsets]) <= num_tokens:
            text += "".join(f" {self._sentence()}" for _ in range(1 + (num_tokens - len(ends)) // 12))
        return text[: max(1, *ends[:num_tokens])]

    def _sentence(self) -> str:
        words = {kind: self.random.choice(options) for kind, options in self._words.items()}
        return self.random.choice(_SENTENCES).format(**words)
