"""Finds a checkpoint's files, by folder or hub id, and reads what its JSON files say."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvrelay_core.errors import SetupError
from kvrelay_core.quantization import UNUSED_PARTS, Quantization, read_quantization

# By model_type. Of a multimodal checkpoint, only the text model runs.
ARCHITECTURES = {
    "llama": ["LlamaForCausalLM"],
    "qwen2": ["Qwen2ForCausalLM"],
    "qwen3": ["Qwen3ForCausalLM"],
    "qwen3_moe": ["Qwen3MoeForCausalLM"],
    "qwen3_5": ["Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration"],
    "qwen4_exp": ["Qwen4ExpForCausalLM", "Qwen4ExpForConditionalGeneration"],
}

# The last are a quantized checkpoint's scales for activations and the KV cache, which stay unquantized here.
_UNUSED_TENSORS = re.compile(rf"{UNUSED_PARTS}|rotary_emb\.inv_freq$|\.(input|input_global|kv|[qkv])_scale$")
_ATTENTION_LAYERS = ("full_attention", "qwen_sparse_attention", "indexed_attention")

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

    @property
    def architecture(self) -> str:
        return str(self.config.get("model_type")).removesuffix("_text")

    @property
    def is_hybrid(self) -> bool:
        """Whether its family mixes attention with delta nets."""
        return self.architecture in ("qwen3_5", "qwen4_exp")

    @property
    def layer_types(self) -> list[str]:
        """Each layer's kind: "attention" or "delta_net"."""
        count = self.size("num_hidden_layers")
        if not self.is_hybrid:
            return ["attention"] * count
        period = self.size("full_attention_interval", 4)
        usual = ["linear_attention" if (index + 1) % period else "full_attention" for index in range(count)]
        names, known = self.config.get("layer_types") or usual, ("linear_attention", *_ATTENTION_LAYERS)
        if not isinstance(names, list) or len(names) != count or any(name not in known for name in names):
            raise SetupError(f"{self.config_path}: layer_types must list {count} of {', '.join(known)}")
        return ["attention" if name in _ATTENTION_LAYERS else "delta_net" for name in names]

    @property
    def vocab_size(self) -> int:
        return self.size("vocab_size")

    @property
    def rope(self) -> dict[str, Any]:
        """The rope settings, from the keys of either transformers 4 or 5."""
        rope = self.config.get("rope_scaling") or self.config.get("rope_parameters") or {}
        if not isinstance(rope, dict):
            raise SetupError(f"{self.config_path}: the rope settings must be an object, not {rope!r}")
        defaults = {
            "rope_type": rope.get("type", "default"),
            "rope_theta": self.config.get("rope_theta", 10000.0),
            "partial_rotary_factor": self.config.get("partial_rotary_factor")
            or (0.25 if self.architecture == "qwen3_5" else 1),
            "original_max_position_embeddings": self.size("max_position_embeddings"),
        }
        return defaults | {key: value for key, value in rope.items() if value is not None}

    @property
    def context_length(self) -> int:
        length, rope = self.size("max_position_embeddings"), self.rope
        if rope["rope_type"] != "yarn":
            return length
        # Qwen's instructions for YaRN add the scaling and leave max_position_embeddings as it was.
        factor = self.number(rope, "factor", 1.0)
        return max(length, int(self.number(rope, "original_max_position_embeddings") * factor))

    @property
    def config_hash(self) -> str:
        notes = ("_name_or_path", "transformers_version")
        config = {key: value for key, value in self.config.items() if key not in notes}
        return hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()[:16]

    @property
    def config_path(self) -> Path:
        return self.folder / "config.json"

    def size(self, key: str, default: int | None = None) -> int:
        value = default if self.config.get(key) is None else self.config[key]
        if type(value) is not int or not 0 < value < 2**31:
            raise SetupError(f"{self.config_path}: {key} must be a positive whole number, not {value!r}")
        return value

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.config.get(key)
        if value is not None and not isinstance(value, bool):
            raise SetupError(f"{self.config_path}: {key} must be true or false, not {value!r}")
        return default if value is None else value

    def whole_numbers(self, key: str) -> list[int]:
        """A list of them, one, or none."""
        value = self.config.get(key)
        numbers: list[Any] = value if isinstance(value, list) else [value] * (value is not None)
        if any(type(number) is not int for number in numbers):
            raise SetupError(f"{self.config_path}: {key} must be a list of whole numbers, not {value!r}")
        return numbers

    def number(self, section: dict[str, Any], key: str, default: float | None = None) -> float:
        """A positive number from the config, or from a section of it."""
        value = section.get(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < float("inf"):
            raise SetupError(f"{self.config_path}: {key} must be a positive number, not {value!r}")
        return float(value)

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
        single, index = self.folder / "model.safetensors", self.folder / "model.safetensors.index.json"
        if single.exists() or not index.exists():
            return [single]
        shards = read_json(index).get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
            raise SetupError(f"{index} needs a weight_map from tensor names to file names")
        return sorted({self.folder / file for tensor, file in shards.items() if not self.skips(tensor)})

    def read_optional(self, name: str) -> dict[str, Any]:
        return read_json(self.folder / name) if (self.folder / name).exists() else {}


def open_checkpoint(model: str, *, weights: bool, own_table: bool = True) -> Checkpoint:
    """Download what is missing. The config is checked first, so a wrong model costs no long download."""
    local = Path(model).expanduser()
    folder = local if local.is_dir() else _download(model, TEXT_FILES)
    checkpoint = Checkpoint(model, folder, _text_config(read_json(folder / "config.json")), own_table)
    model_type, classes = checkpoint.config.get("model_type"), checkpoint.config.get("architectures")
    known = [[name] for name in ARCHITECTURES.get(checkpoint.architecture, ())]
    if not known or classes not in (None, [], *known):
        raise SetupError(
            f"{model} has the architecture {classes or ''} (model_type {model_type!r}); "
            f"kvrelay runs {', '.join(names[0] for names in ARCHITECTURES.values())}"
        )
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
        return Path(
            huggingface_hub.snapshot_download(model, allow_patterns=names, revision=revision, tqdm_class=bar)
        )
    except Exception as error:  # the hub's, its HTTP client's or the disk's
        reason = " ".join(str(error).split())
        raise SetupError(f"{model} is not a folder, and Hugging Face did not supply it: {reason}") from None
