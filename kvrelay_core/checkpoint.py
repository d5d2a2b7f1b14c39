"""Finds a checkpoint's files, by path or hub id, and reads what its JSON files or its GGUF header say."""

import hashlib
import json
import logging
import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from kvrelay_core import hub
from kvrelay_core.errors import SetupError
from kvrelay_core.families import FAMILIES, Family
from kvrelay_core.gguf.choice import models_in
from kvrelay_core.gguf.config import config_of
from kvrelay_core.gguf.header import Header, read_header
from kvrelay_core.gguf.tokenizer import check_tokenizer
from kvrelay_core.model_config import Section, TextConfig
from kvrelay_core.quantization import (
    QUANTIZATION_FILES,
    Quantization,
    as_quantization_config,
    read_quantization,
)
from kvrelay_core.tensor_names import MERGE_ADVICE, is_unused, plain_name
from kvrelay_core.text_files import (
    TOKENIZER_FILES,
    Folder,
    GgufFiles,
    TextFiles,
    WithTemplate,
    read_json,
    text_files_at,
)

# In transformers' order of preference.
_WEIGHT_FILES = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
]
# A trainer may record the class of a wrapper, which says nothing about the model inside.
_WRAPPER_CLASS = re.compile(r"PeftModel(ForCausalLM)?|\w+CausalLMWithValueHead|OptimizedModule")
_MTP_TENSOR = re.compile(r"(model\.)?mtp\.")

log = logging.getLogger(__name__)

SectionT = TypeVar("SectionT", bound=Section)

TEXT_FILES = [
    "config.json",
    "generation_config.json",
    *TOKENIZER_FILES,
    *QUANTIZATION_FILES,
    "model.safetensors.index.json",
]


@dataclass(frozen=True)
class Checkpoint:
    name: str  # MODEL, as typed
    folder: Path
    config: dict[str, Any]  # with a multimodal checkpoint's text_config merged in
    own_table: bool = True  # False if its n-gram table comes from another file
    gguf: Header | None = None  # if the model is a GGUF file. Nothing else in its folder counts then
    tokenizer: Path | None = None  # what --tokenizer has put in place of its own
    chat_template: str | None = None  # --chat-template, as typed
    max_model_len: int | None = None
    mtp: bool = False  # whether its MTP layer is read

    @property
    def path(self) -> Path:
        """The MODEL that opens the same files in another process."""
        return self.gguf.path if self.gguf else self.folder

    @cached_property
    def files(self) -> TextFiles:
        return GgufFiles(self.gguf) if self.gguf else Folder(self.folder)

    @cached_property
    def tokenizer_files(self) -> TextFiles:
        return text_files_at(self.tokenizer) if self.tokenizer else self.files

    @cached_property
    def template_files(self) -> TextFiles:
        """Another tokenizer brings its own chat template, if it has one. --chat-template wins over both."""
        files = (
            self.tokenizer_files if self.tokenizer and self.tokenizer_files.has_chat_template else self.files
        )
        return files if self.chat_template is None else WithTemplate(files, self.chat_template)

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
        return self.max_model_len or self.text.context_length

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
        path, config = self.config_path, self.config.get("quantization_config")
        for name in QUANTIZATION_FILES:
            if not config and not self.gguf:
                path, config = self.folder / name, as_quantization_config(name, self.files.read_json(name))
        try:
            return read_quantization(config) if config else None
        except ValueError as error:
            raise SetupError(f"{path}: kvrelay does not support {error}") from None

    def skips(self, tensor: str) -> bool:
        """`tensor` is a plain name."""
        if self.mtp and _MTP_TENSOR.match(tensor):
            return False
        return is_unused(tensor) or (not self.own_table and ".ngram_embedding." in tensor)

    def weight_choices(self) -> list[str]:
        """What its one weight file, or the index of its shards, may be called. The first found counts."""
        if isinstance(named := self.config.get("transformers_weights"), str):
            return [Path(named).name]
        # AutoGPTQ has a name of its own for model.safetensors, which many publishers have changed back.
        own = self.files.read_json("quantize_config.json")
        stem = own.get("model_file_base_name") or f"gptq_model-{own.get('bits')}bit-{own.get('group_size')}g"
        return _WEIGHT_FILES + [Path(f"{stem}.safetensors").name] * bool(own)

    @property
    def weight_entry(self) -> Path | None:
        return next((path for name in self.weight_choices() if (path := self.folder / name).exists()), None)

    def weight_map(self) -> dict[str, Path]:
        """Each tensor's file, if the weights are shards with an index."""
        if not (index := self.weight_entry) or index.suffix != ".json":
            return {}
        shards = read_json(index).get("weight_map")
        if not (
            shards and isinstance(shards, dict) and all(isinstance(name, str) for name in shards.values())
        ):
            raise SetupError(f"{index} needs a weight_map from tensor names to file names")
        return {tensor: self.folder / file for tensor, file in shards.items()}

    def weight_files(self) -> list[Path]:
        """Leaves out files that have only skipped tensors."""
        if self.gguf:
            return self.gguf.paths
        if shards := self.weight_map():
            return sorted({path for tensor, path in shards.items() if not self.skips(plain_name(tensor))})
        if not (single := self.weight_entry):
            _refuse_adapter(self.name, self.folder)
            raise SetupError(
                f"the weight file {self.folder / self.weight_choices()[0]} is missing, and so is any of "
                "the others that save_pretrained() writes"
            )
        return [single]


def open_checkpoint(
    model: str,
    *,
    weights: bool,
    own_table: bool = True,
    tokenizer: str | None = None,
    revision: str | None = None,
    chat_template: str | None = None,
    max_model_len: int | None = None,
    mtp: bool = False,
) -> Checkpoint:
    """Download what is missing. The config is checked first, so a wrong model costs no long download."""
    local = _find_local(model, "MODEL is a checkpoint's folder, a GGUF file or a Hugging Face id")
    if local and revision:
        log.warning("--revision has no effect, because %s is not a Hugging Face id", model)
    other_tokenizer = (
        find_tokenizer(tokenizer, revision if tokenizer == model else None) if tokenizer else None
    )
    on_hub = hub.HubGguf.find(model, revision) if not local and ":" in model else None
    if header := on_hub.header() if on_hub else read_header(local) if local and local.is_file() else None:
        header.check_types()
        folder, config = header.path.parent, config_of(header)
    else:
        folder = local or hub.download(model, TEXT_FILES, revision)
        if not local and not (folder / "tokenizer.json").exists():
            hub.refuse_if_no_checkpoint(model, revision)
        config = _read_config(model, folder)
    checkpoint = Checkpoint(
        model,
        folder,
        _text_config(config),
        own_table,
        header,
        other_tokenizer,
        chat_template,
        max_model_len,
        mtp,
    )
    _check_family(checkpoint)
    if mtp:
        check_mtp_family(checkpoint)
    _check_length(checkpoint)
    checkpoint.quantization()
    if chat_template is not None:
        checkpoint.template_files.read("chat_template.jinja")  # a wrong path costs no download either
    if weights and not local:
        _download_weights(checkpoint, on_hub)
    return checkpoint


def find_tokenizer(name: str, revision: str | None = None) -> Path:
    """A folder, a tokenizer.json or a GGUF file, given its path or a repository's id."""
    if (path := _existing(name)) and (path / "tokenizer.json").exists():  # whatever else lies beside it
        return path.absolute()
    choices = "--tokenizer is a folder with a tokenizer.json, that file, a GGUF file or a Hugging Face id"
    local = _find_local(name, choices)
    if local and (local.is_dir() or local.suffix == ".model"):  # the second is SentencePiece's own format
        raise SetupError(f"{name} has no tokenizer that kvrelay can read; {choices}")
    return (local or hub.download(name, TOKENIZER_FILES, revision)).absolute()


def open_tokenizer_files(name: str) -> TextFiles:
    """For a client, which needs nothing else of a model. `name` is any MODEL, or any --tokenizer."""
    if ":" in name and not _existing(name):
        return GgufFiles(hub.HubGguf.find(name).header())
    return text_files_at(find_tokenizer(name))


def _existing(name: str) -> Path | None:
    try:
        return path if (path := Path(name).expanduser()).exists() else None
    except (OSError, RuntimeError) as error:  # such as a name that is too long, or an unknown ~user
        raise SetupError(f"cannot look for {name}: {getattr(error, 'strerror', error)}") from None


def _find_local(name: str, choices: str) -> Path | None:
    """None if the name is for the hub. A folder stands for its GGUF model, unless it is a checkpoint."""
    path = _existing(name)
    if path and path.is_dir():
        # A router's copy of a checkpoint needs no weights.
        has_text = all((path / each).exists() for each in ("config.json", "tokenizer.json"))
        models = (
            []
            if has_text or any(path.glob("*.safetensors*")) or any(path.glob("pytorch_model*.bin"))
            else models_in(file.name for file in path.glob("*"))
        )
        if len(models) > 1:
            raise SetupError(f"{name} has several GGUF files; give the path of one: {', '.join(models)}")
        return path / models[0] if models else path
    if path:
        return path
    if name.startswith((".", "/", "~")) or (name.endswith((".gguf", ".json")) and ":" not in name):
        raise SetupError(f"{name} is not a folder or a file; {choices}")
    return None


def _read_config(model: str, folder: Path) -> dict[str, Any]:
    if not (folder / "config.json").exists():
        _refuse_adapter(model, folder)
        if inner := sorted(path.parent.name for path in folder.glob("*/config.json")):  # a trainer's output
            raise SetupError(f"{model} has no config.json; give one of the folders in it: {', '.join(inner)}")
    return read_json(folder / "config.json")


def _refuse_adapter(model: str, folder: Path) -> None:
    """For a folder that lacks a model's config or weights, to say why if that is the reason."""
    if (folder / "adapter_config.json").exists():
        base = read_json(folder / "adapter_config.json").get("base_model_name_or_path")
        raise SetupError(f"{model} has only an adapter{f' for {base}' if base else ''}; {MERGE_ADVICE}")


def _check_length(checkpoint: Checkpoint) -> None:
    if checkpoint.max_model_len and checkpoint.max_model_len > (own := checkpoint.text.context_length):
        raise SetupError(
            f"--max-model-len {checkpoint.max_model_len} is more than the {own} tokens that "
            f"{checkpoint.config_path} gives the model's context"
        )


def _generates_text(name: object, family: Family) -> bool:
    """Whether a class in `architectures` is the family's own, also without its head or in a wrapper."""
    stems = "|".join(own.partition("For")[0] for own in family.architectures)
    own = rf"(FSDP)?({'|'.join(family.architectures)}|({stems})(Text)?Model)"
    return bool(re.fullmatch(own, str(name), re.IGNORECASE) or _WRAPPER_CLASS.fullmatch(str(name)))


def lacks_experts(checkpoint: Checkpoint) -> SetupError:
    return SetupError(f"--return-routed-experts is for models with experts, and {checkpoint.name} is dense")


def check_mtp_family(checkpoint: Checkpoint) -> None:
    if not FAMILIES[checkpoint.architecture].has_mtp:
        names = ", ".join(sorted(name for name, family in FAMILIES.items() if family.has_mtp))
        raise SetupError(
            f"--mtp needs an MTP layer, and {checkpoint.name} is a {checkpoint.architecture} model, which "
            f"has none; use --draft-model, or one of {names}"
        )


def _check_family(checkpoint: Checkpoint) -> None:
    model_type, classes = checkpoint.config.get("model_type"), checkpoint.config.get("architectures")
    family = FAMILIES.get(checkpoint.architecture)
    names = classes if isinstance(classes, list) else [classes] * (classes is not None)
    if not family or not all(_generates_text(name, family) for name in names):
        runs = "kvrelay runs " + ", ".join(family.architectures if family else sorted(FAMILIES))
        raise SetupError(
            f"{checkpoint.name} has the architecture {classes or ''} (model_type {model_type!r}); {runs}"
        )


def _download_weights(checkpoint: Checkpoint, on_hub: hub.HubGguf | None) -> None:
    if on_hub and checkpoint.gguf:
        if not checkpoint.tokenizer and not all(path.exists() for path in checkpoint.gguf.paths):
            check_tokenizer(checkpoint.gguf.metadata)
        on_hub.download(checkpoint.gguf)
        return
    if checkpoint.weight_entry and all(path.exists() for path in checkpoint.weight_files()):
        return
    # One at a time, since a repository may have several forms, or a stale index beside its one file.
    for name in checkpoint.weight_choices():
        if not (checkpoint.folder / name).exists():
            hub.download_more(checkpoint.name, checkpoint.folder, [name])
        if (checkpoint.folder / name).exists():
            break
    else:
        hub.refuse_if_no_checkpoint(checkpoint.name, checkpoint.folder.name)
    if missing := [path for path in checkpoint.weight_files() if not path.exists()]:
        names = [os.path.relpath(path, checkpoint.folder) for path in missing]
        hub.download_more(checkpoint.name, checkpoint.folder, names)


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
