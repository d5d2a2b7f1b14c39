"""A model's small files, such as its tokenizer: read from a folder, or made from a GGUF header."""

import json
import os
from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any

from kvrelay_core.errors import SetupError
from kvrelay_core.gguf.header import Header, read_header
from kvrelay_core.gguf.tokenizer import tokenizer_json
from kvrelay_core.gguf.vocabulary import Vocabulary

TEMPLATE_FILES = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
]
TOKENIZER_FILES = ["tokenizer.json", *TEMPLATE_FILES]

# By their names in generation_config.json, and then under general.sampling.
_SAMPLING_KEYS = {
    "temperature": "temp",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


class TextFiles(ABC):
    def __init__(self, path: Path) -> None:
        self.path = path

    @abstractmethod
    def read(self, name: str) -> bytes | None:
        """None if there is no such file."""

    def locate(self, name: str) -> Path:
        """What a message calls the file."""
        return self.path

    def read_json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        data = self.read(name)
        return {} if data is None else _parse_json(self.locate(name), data)

    @property
    def has_chat_template(self) -> bool:
        return self.read("chat_template.jinja") is not None or any(
            self.read_json(name).get("chat_template")
            for name in ("tokenizer_config.json", "chat_template.json")
        )


class Folder(TextFiles):
    def read(self, name: str) -> bytes | None:
        return _read(self.path / name) if (self.path / name).exists() else None

    def locate(self, name: str) -> Path:
        return self.path / name


class TokenizerFile(TextFiles):
    """A tokenizer.json by itself, under any name."""

    def read(self, name: str) -> bytes | None:
        return _read(self.path) if name == "tokenizer.json" else None


class WithTemplate(TextFiles):
    """Other files, with --chat-template as their chat_template.jinja: a file's path, or the text itself."""

    def __init__(self, others: TextFiles, given: str) -> None:
        super().__init__(others.path)
        self._others, self._given = others, given
        self._is_text = "{{" in given or "{%" in given
        self._file = Path("--chat-template" if self._is_text else os.path.expanduser(given))  # noqa: PTH111

    def read(self, name: str) -> bytes | None:
        return self._template if name == "chat_template.jinja" else self._others.read(name)

    def locate(self, name: str) -> Path:
        return self._file if name == "chat_template.jinja" else self._others.locate(name)

    @cached_property
    def _template(self) -> bytes:
        """Read once, since the file may be a pipe, or change while the router runs."""
        if self._is_text:
            return os.fsencode(self._given)
        try:
            if self._file.suffix != ".json":
                return _read(self._file)
            source = read_json(self._file).get("chat_template")
        except SetupError as error:
            raise SetupError(f"{error} (--chat-template)") from None
        if not isinstance(source, str):
            raise SetupError(f"{self._file} must have one template as its chat_template (--chat-template)")
        return source.encode(errors="surrogatepass")


class GgufFiles(TextFiles):
    """The files that the model's folder would have."""

    def __init__(self, header: Header) -> None:
        super().__init__(header.path)
        self._metadata = header.metadata

    def read(self, name: str) -> bytes | None:
        if name == "tokenizer.json":  # too large to keep
            return json.dumps(tokenizer_json(Vocabulary(self._metadata)), ensure_ascii=False).encode()
        return json.dumps(self._configs[name]).encode() if name in self._configs else None

    @cached_property
    def _configs(self) -> dict[str, dict[str, Any]]:
        vocabulary = Vocabulary(self._metadata)
        return {
            "tokenizer_config.json": self._tokenizer_config(vocabulary),
            "generation_config.json": self._generation_config(vocabulary),
        }

    def _tokenizer_config(self, vocabulary: Vocabulary) -> dict[str, Any]:
        config: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast"}
        for name, role in {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}.items():
            if (token_id := vocabulary.id_of(role)) is not None:
                config[f"{name}_token"] = vocabulary.tokens[token_id]
        # A file may have only the name of a template that is built into llama.cpp, such as "chatml".
        if "{" in (template := self._metadata.one("tokenizer.chat_template", str, "")):
            config["chat_template"] = template
        return config

    def _generation_config(self, vocabulary: Vocabulary) -> dict[str, Any]:
        metadata = self._metadata
        config: dict[str, Any] = {
            name: float(f"{metadata.one(f'general.sampling.{key}', float):.6g}")  # 0.6, not 0.60000002
            for name, key in _SAMPLING_KEYS.items()
            if f"general.sampling.{key}" in metadata
        }
        if (top_k := metadata.one("general.sampling.top_k", int, 0)) > 0:
            config["top_k"] = top_k
        return config | {"eos_token_id": vocabulary.stop_ids() or None}


def text_files_at(path: Path) -> TextFiles:
    if path.is_dir():
        return Folder(path)
    return TokenizerFile(path) if path.suffix == ".json" else GgufFiles(read_header(path))


def read_json(path: Path) -> dict[str, Any]:
    return _parse_json(path, _read(path))


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None


def _parse_json(path: Path, data: bytes) -> dict[str, Any]:
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise SetupError(f"{path} must hold a JSON object")
    return content
