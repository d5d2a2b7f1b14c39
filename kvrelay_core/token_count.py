"""Counts a long text's tokens a piece at a time. Tokenizing it whole takes over 100 times its size."""

import re
from collections.abc import Iterator

import tokenizers

# What the tokenizers library takes for white space.
_BLANKS = re.compile(r"[^\S\x1c-\x1f]*")
# A piece is read without the text before it, which may cost its first word a few more tokens.
_SLACK_TOKENS = 8


def count_in_pieces(
    tokenizer: tokenizers.Tokenizer, text: str, piece_length: int, lookahead: int
) -> Iterator[int]:
    """Yield a count for each piece. Their sum falls a little short of the whole text's tokens.

    Each piece is read with the text that follows, and ends where a token begins, so no token is cut in two.
    That takes a `lookahead` of a few times the longest token. Both lengths are in characters.
    """
    start = resume = 0
    while start < len(text):
        # A token such as Phi-3's <|user|> swallows the white space beside it, however much. So where a piece
        # stops in white space, the tokenizer is also shown what follows that.
        stop = start + piece_length + lookahead
        resume = resume if resume > stop else _skip_blanks(text, stop)
        shown = text[start:stop] + text[resume : resume + lookahead]
        # Only the batch form lets go of the GIL.
        offsets = tokenizer.encode_batch([shown], add_special_tokens=False)[0].offsets
        later = [begin for begin, _ in offsets if begin >= piece_length]
        yield max(0, len(offsets) - len(later) - _SLACK_TOKENS)

        if not later:
            start = _skip_blanks(text, resume + lookahead)
        elif (start := start + later[0]) >= stop:
            start += resume - stop


def _skip_blanks(text: str, start: int) -> int:
    blanks = _BLANKS.match(text, start)
    return max(start, blanks.end() if blanks else start)
