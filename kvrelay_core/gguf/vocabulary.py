"""A GGUF file's tokens, and which of them are special or end a reply.

Files often mark these wrongly or not at all, so some are known by their names, as they are in llama.cpp.
"""

import enum

from kvrelay_core.errors import SetupError
from kvrelay_core.gguf.metadata import Metadata

_MAX_TOKEN_LENGTH = 1 << 12
_MAX_TOTAL_LENGTH = 1 << 23  # in characters. A vocabulary of 262,144 tokens has under 2 million

_STOP_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_STOP_NAMES = (
    *("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|return|>"),
    *("<|call|>", "<|calls|>", "<|flush|>", "<end_of_turn>", "<end_of_utterance>", "<eos>", "<turn|>"),
    *("<|tool_response>", "<\uff5cend\u2581of\u2581sentence\uff5c>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>"),
    *("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<reponame>", "<|file_sep|>"),
)
# These stop a reply only if the file marks them as control tokens. Qwen and Gemma 3 write </s> in HTML.
_DOUBTFUL_STOP_NAMES = ("</s>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "<PAD>", "[PAD]", "<REPO>")
# Special in Gemma 4's own tokenizer. The converter makes them text, for llama.cpp's parser of replies.
_GEMMA4_MARKERS = ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>')


class TokenType(enum.IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5


class Vocabulary:
    def __init__(self, metadata: Metadata) -> None:
        self.metadata = metadata
        self.tokens = tokens = metadata.many("tokenizer.ggml.tokens", str, [])
        if sum(map(len, tokens)) > _MAX_TOTAL_LENGTH or max(map(len, tokens), default=0) > _MAX_TOKEN_LENGTH:
            raise SetupError(f"{metadata.path} is damaged: its tokens are far longer than any vocabulary's")
        self._types = self.per_token("token_type", [TokenType.NORMAL.value] * len(tokens))
        # Unused ids only pad the vocabulary. Left out, they print nothing.
        unused = TokenType.UNUSED.value
        self.ids = {
            token: id_
            for id_, (token, kind) in enumerate(zip(tokens, self._types, strict=True))
            if token and (kind != unused or token in _STOP_NAMES)
        }

    def per_token(self, key: str, default: list[int]) -> list[float]:
        values = self.metadata.get(f"tokenizer.ggml.{key}", default)
        if not isinstance(values, list) or len(values) < len(self.tokens) or str in map(type, values[:1]):
            raise SetupError(f"{self.metadata.path}: tokenizer.ggml.{key} must have a number for each token")
        return values[: len(self.tokens)]

    def id_of(self, role: str) -> int | None:
        """Of the token with a role such as "bos". Converters write an id past the end for "none"."""
        is_sentencepiece = self.metadata.get("tokenizer.ggml.model") == "llama"
        usual = {"unknown": 0, "bos": 1, "eos": 2}.get(role, -1) if is_sentencepiece else -1
        token_id = self.metadata.one(f"tokenizer.ggml.{role}_token_id", int, usual)
        return token_id if 0 <= token_id < len(self.tokens) else None

    def stop_ids(self) -> list[int]:
        doubtful = [
            id_ for id_ in self._named(*_DOUBTFUL_STOP_NAMES) if self._types[id_] == TokenType.CONTROL
        ]
        stops = {*map(self.id_of, _STOP_ROLES), *self._named(*_STOP_NAMES), *doubtful}
        if len(self._named("<|return|>", "<|call|>", "<|flush|>", "<|calls|>")) > 1:
            stops.discard(self.ids.get("<|end|>"))  # in Harmony it ends a message, and the reply goes on
        return sorted(id_ for id_ in stops if id_ is not None)

    def added(self) -> dict[int, bool]:
        """The tokens that are found in a text before it is cut into words, and whether each is special."""
        whole = {TokenType.UNKNOWN: True, TokenType.CONTROL: True, TokenType.USER_DEFINED: False}
        added = dict.fromkeys(self._named(*_DOUBTFUL_STOP_NAMES), False)
        added |= {id_: whole[TokenType(int(kind))] for id_, kind in enumerate(self._types) if kind in whole}
        added |= dict.fromkeys([*self._named(*_STOP_NAMES), *added.keys() & self.stop_ids()], True)
        if "<|tool_response>" in self.ids:  # Gemma 4
            added |= dict.fromkeys(self._named(*_GEMMA4_MARKERS), True)
            added.pop(self.ids.get("</s>", -1), None)
        return {
            id_: special for id_, special in sorted(added.items()) if self.ids.get(self.tokens[id_]) == id_
        }

    def _named(self, *names: str) -> list[int]:
        return [self.ids[name] for name in names if name in self.ids]
