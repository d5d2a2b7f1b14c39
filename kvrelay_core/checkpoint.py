"""Finds a checkpoint's files, by folder or hub id, and reads what its JSON files say."""

import hashlib
import json
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from kvrelay_core.errors import SetupError
from kvrelay_core.families import FAMILIES
from kvrelay_core.gguf.config import config_of
from kvrelay_core.gguf.header import Header, read_header
from kvrelay_core.model_config import Section, TextConfig
from kvrelay_core.quantization import UNUSED_PARTS, Quantization, read_quantization

# The last are a quantized checkpoint's scales for activations and the KV cache, which stay unquantized here.
_UNUSED_TENSORS = re.compile(
    rf"{UNUSED_PARTS}|rotary_emb\.inv_freq$|\.(activation|input|input_global|kv|[qkv])_scale$"
)

SectionT = TypeVar("SectionT", bound=Section)

TEXT_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "hf_quant_config.json",
    "model.safetensors.index.json",
]


@dataclass(frozen=True)
class Checkpoint:
    name: str  # MODEL, as typed
    folder: Path
    config: dict[str, Any]  # with a multimodal checkpoint's text_config merged in
    own_table: bool = True  # False if its n-gram table comes from another file
    gguf: Header | None = None  # if the model is a GGUF file. Nothing else in its folder counts then

    @property
    def path(self) -> Path:
        """The MODEL that opens the same files in another process."""
        return self.gguf.path if self.gguf else self.folder

    @property
    def architecture(self) -> str:
        """The name of its family."""
        return str(self._text_part.get("model_type") or self.config.get("model_type")).removesuffix("_text")

    @cached_property
    def text(self) -> TextConfig:
        return self.parse(TextConfig)

    @property
    def vocab_size(self) -> int:
        return self.text.vocab_size

    @property
    def context_length(self) -> int:
        return self.text.context_length

    @property
    def config_hash(self) -> str:
        notes = ("_name_or_path", "transformers_version")
        config = {key: value for key, value in self.config.items() if key not in notes}
        return hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()[:16]

    @property
    def config_path(self) -> Path:
        return self.gguf.path if self.gguf else self.folder / "config.json"

    @property
    def _text_part(self) -> dict[str, Any]:
        text = self.config.get("text_config")
        return text if isinstance(text, dict) else {}

    def parse(self, kind: type[SectionT]) -> SectionT:
        try:
            return kind.parse({**FAMILIES[self.architecture].defaults, **self._text_part, **self.config})
        except ValueError as error:
            raise SetupError(f"{self.config_path}: {error}") from None

    def quantization(self) -> Quantization | None:
        """ModelOpt may describe it in a file of its own."""
        path, config = self.config_path, self.config.get("quantization_config")
        if not config:
            path, config = self.folder / "hf_quant_config.json", self.read_optional("hf_quant_config.json")
        try:
            return read_quantization(config) if config else None
        except ValueError as error:
            raise SetupError(f"{path}: kvrelay does not support {error}") from None

    def skips(self, tensor: str) -> bool:
        return bool(_UNUSED_TENSORS.search(tensor)) or (not self.own_table and ".ngram_embedding." in tensor)

    def weight_files(self) -> list[Path]:
        """Leaves out files that have only skipped tensors."""
        if self.gguf:
            return self.gguf.paths
        single, index = self.folder / "model.safetensors", self.folder / "model.safetensors.index.json"
        if single.exists() or not index.exists():
            return [single]
        shards = read_json(index).get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
            raise SetupError(f"{index} needs a weight_map from tensor names to file names")
        return sorted({self.folder / file for tensor, file in shards.items() if not self.skips(tensor)})

    def read_optional(self, name: str) -> dict[str, Any]:
        return read_json(self.folder / name) if not self.gguf and (self.folder / name).exists() else {}


def open_checkpoint(model: str, *, weights: bool, own_table: bool = True) -> Checkpoint:
    """Download what is missing. The config is checked first, so a wrong model costs no long download."""
    local = Path(model).expanduser()
    if local.is_file():
        header = read_header(local)
        header.check_types()
        return Checkpoint(model, local.parent, _text_config(config_of(header)), own_table, header)
    folder = local if local.is_dir() else _download(model, TEXT_FILES)
    checkpoint = Checkpoint(model, folder, _text_config(read_json(folder / "config.json")), own_table)
    model_type, classes = checkpoint.config.get("model_type"), checkpoint.config.get("architectures")
    family = FAMILIES.get(checkpoint.architecture)
    if not family or classes not in (None, [], *([name] for name in family.architectures)):
        runs = "kvrelay runs " + ", ".join(family.architectures if family else sorted(FAMILIES))
        raise SetupError(f"{model} has the architecture {classes or ''} (model_type {model_type!r}); {runs}")
    checkpoint.quantization()
    missing = [path.name for path in checkpoint.weight_files() if not path.exists()] if weights else []
    if missing and not local.is_dir():
        _download(model, missing, revision=folder.name, progress=True)
    return checkpoint


def _text_config(config: dict[str, Any]) -> dict[str, Any]:
    text = config.get("text_config")
    if not isinstance(text, dict):
        return config
    merged = config | {key: value for key, value in text.items() if value is not None}
    tied = config.get("tie_word_embeddings") or text.get("tie_word_embeddings")
    return (
        merged
        | {key: config.get(key) for key in ("model_type", "architectures")}
        | {"tie_word_embeddings": tied}
    )


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise SetupError(f"{path} must hold a JSON object")
    return content


def _download(model: str, names: list[str], *, revision: str | None = None, progress: bool = False) -> Path:
    import huggingface_hub  # slow to import, and not needed for a folder
    from huggingface_hub.utils.tqdm import tqdm

    class NoBar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]

    if model.startswith((".", "/", "~")) or Path(model).exists():
        raise SetupError(f"{model} is not a folder; MODEL is a checkpoint's folder or a Hugging Face id")
    try:
        bar = None if progress else NoBar
        # The commit is the one that config.json comes from. A mirror may name a newer one that it lacks.
        revision = (
            revision
            or Path(huggingface_hub.hf_hub_download(model, "config.json", tqdm_class=NoBar)).parent.name
        )
        return Path(
            huggingface_hub.snapshot_download(model, allow_patterns=names, revision=revision, tqdm_class=bar)
        )
    except Exception as error:  # the hub's, its HTTP client's or the disk's
        reason = " ".join(str(error).split())
        raise SetupError(f"{model} is not a folder, and Hugging Face did not supply it: {reason}") from None
