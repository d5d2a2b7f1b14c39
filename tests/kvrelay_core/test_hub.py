"""MODEL and --tokenizer as names on a mock hub."""

import os
import shutil

import numpy as np
import pytest
from huggingface_hub import constants

from kvrelay.bench.prompts import Prompts
from kvrelay_core.checkpoint import open_checkpoint
from kvrelay_core.errors import SetupError
from kvrelay_core.gguf.header import read_header
from router_service.request.served_model import ServedModel
from support.checkpoints import copy_with
from support.gguf_files import write_llama
from support.hub import REPOSITORY, Hub

# A header that takes several ranges, before tensors that are far longer.
LONG_HEADER = {"general.description": "x" * 700_000}
BULK = {"bulk": np.zeros(1 << 21, np.float32)}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub(tmp_path / "hub") as hub:
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", hub.url)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield hub


def test_a_tag_downloads_every_part_of_one_model_once_and_then_works_offline(hub, monkeypatch):
    write_llama(hub.folder / "Q4_K_M/m-Q4_K_M.gguf", split_max_tensors=5)
    write_llama(hub.folder / "m-Q8_0.gguf")
    write_llama(hub.folder / "mmproj-Q4_K_M.gguf")
    first = open_checkpoint(f"{REPOSITORY}:q4_k_m", weights=True)
    parts = sorted((hub.folder / "Q4_K_M").iterdir())
    assert [path.read_bytes() for path in first.weight_files()] == [path.read_bytes() for path in parts]
    assert first.gguf.tensors == read_header(first.path).tensors
    assert (first.name, {*+hub.sent}) == (f"{REPOSITORY}:q4_k_m", {f"Q4_K_M/{path.name}" for path in parts})
    hub.sent.clear()
    assert (open_checkpoint(first.name, weights=True).path, +hub.sent) == (first.path, {})

    hub.commit = "b" * 40
    other = open_checkpoint(f"{REPOSITORY}:Q8_0", weights=True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert [open_checkpoint(each.name, weights=True).path for each in (first, other)] == [
        first.path,
        other.path,
    ]
    with pytest.raises(SetupError, match=r"did not supply it: .*[oO]ffline"):
        open_checkpoint(f"{REPOSITORY}:Q5_0", weights=True)


@pytest.mark.parametrize("obeys_ranges", [True, False])
def test_a_router_and_the_load_generator_read_only_the_header(hub, tmp_path, obeys_ranges):
    hub.obeys_ranges = obeys_ranges
    path = write_llama(hub.folder / "m-Q4_0.gguf", LONG_HEADER, BULK)
    checkpoint = open_checkpoint(f"{REPOSITORY}:Q4_0", weights=False)
    assert hub.sent.total() < 1 << 20 or not obeys_ranges
    assert ServedModel(checkpoint).tokenize("ab") == [1, 261]
    assert checkpoint.config_hash == open_checkpoint(str(path), weights=True).config_hash
    assert Prompts(checkpoint.name, 0).make(30) == Prompts(str(path), 0).make(30)
    assert not [*(tmp_path / "cache").rglob("*.gguf")]


@pytest.mark.parametrize(
    ("changes", "tensors", "cut", "message"),
    [
        ({}, {"whole": np.zeros(8, np.int32)}, 0, "of type I32"),
        ({"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "new"}, {}, 0, "unknown pre-tokenizer"),
        ({}, {}, 100, "is truncated"),
    ],
)
def test_a_model_that_cannot_run_is_refused_before_its_download(hub, changes, tensors, cut, message):
    path = write_llama(hub.folder / "m-Q4_0.gguf", changes, BULK | tensors)
    os.truncate(path, path.stat().st_size - cut)
    with pytest.raises(SetupError, match=message):
        open_checkpoint(f"{REPOSITORY}:Q4_0", weights=True)
    assert hub.sent.total() < 1 << 20


def test_a_missing_part_tag_or_repository_is_named(hub):
    write_llama(hub.folder / "m-Q4_0.gguf", split_max_tensors=6)
    (hub.folder / "m-Q4_0-00002-of-00002.gguf").unlink()
    for model, message in [
        (f"{REPOSITORY}:Q4_0", "00002-of-00002.gguf .*did not supply it"),
        (f"{REPOSITORY}:Q8_0", "choose from Q4_0$"),
        ("owner/absent:Q4_0", "owner/absent:Q4_0 .*did not supply it"),
    ]:
        with pytest.raises(SetupError, match=message):
            open_checkpoint(model, weights=True)


@pytest.mark.parametrize("others", [[], ["config.json"], ["config.json", "tokenizer.json"]])
def test_a_repository_of_only_gguf_files_gets_its_tags(hub, tiny, others):
    for tag in ("Q4_0", "Q8_0"):
        write_llama(hub.folder / f"m-{tag}.gguf")
    for name in others:
        shutil.copy(tiny / name, hub.folder)
    with pytest.raises(SetupError, match=f"give {REPOSITORY}:TAG, with one of Q4_0, Q8_0$"):
        open_checkpoint(REPOSITORY, weights=True)


def test_without_a_tag_safetensors_are_served_and_a_tokenizer_costs_no_weights(hub, tiny):
    shutil.copytree(tiny, hub.folder)
    path = write_llama(hub.folder / "m-Q4_0.gguf")
    assert open_checkpoint(str(path), weights=True, tokenizer=REPOSITORY).tokenizer.name == hub.commit
    assert {*+hub.sent} == {"tokenizer.json", "tokenizer_config.json"}
    (weights,) = open_checkpoint(REPOSITORY, weights=True).weight_files()
    assert weights.read_bytes() == (tiny / "model.safetensors").read_bytes()


def test_a_revision_picks_the_config_the_tokenizer_and_the_weights(hub, tiny, tmp_path, monkeypatch):
    shutil.copytree(tiny, hub.folder)
    write_llama(hub.folder / "m-Q4_0.gguf")
    other, commit = copy_with(tiny, tmp_path / "v2", max_position_embeddings=99), "b" * 40
    gguf = write_llama(other / "v2-Q4_0.gguf")
    hub.revisions["v2"] = commit, other
    for revision in ("v2", commit):
        found = open_checkpoint(REPOSITORY, weights=True, tokenizer=REPOSITORY, revision=revision)
        assert (found.context_length, found.tokenizer.name) == (99, commit)
        assert found.weight_files()[0].parent.name == commit
        assert open_checkpoint(f"{REPOSITORY}:Q4_0", weights=True, revision=revision).path.name == gguf.name
    for model in (REPOSITORY, f"{REPOSITORY}:Q4_0"):
        assert open_checkpoint(model, weights=True).folder.name == hub.commit
        with pytest.raises(SetupError, match="did not supply its --revision v3"):
            open_checkpoint(model, weights=True, revision="v3")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for model in (REPOSITORY, f"{REPOSITORY}:Q4_0"):
        assert open_checkpoint(model, weights=True, revision=commit).folder.name == commit


@pytest.mark.parametrize(
    ("names", "wanted"),
    [
        (["model.safetensors", "pytorch_model.bin", "model.safetensors.index.json"], ["model.safetensors"]),
        (["pytorch_model.bin", "optimizer.pt"], ["pytorch_model.bin"]),
        (["pytorch_model.bin.index.json", "shard.bin", "optimizer.pt"], ["shard.bin"]),
    ],
)
def test_only_one_form_of_the_weights_is_downloaded(hub, tiny, names, wanted):
    shutil.copytree(tiny, hub.folder, ignore=shutil.ignore_patterns("*.safetensors"))
    for name in names:
        (hub.folder / name).write_text(
            '{"weight_map": {"a": "shard.bin"}}' if name.endswith("json") else name
        )
    assert [path.read_text() for path in open_checkpoint(REPOSITORY, weights=True).weight_files()] == wanted
    assert [name for name in +hub.sent if not name.endswith(".json")] == wanted


def test_a_repository_of_only_an_adapter_gets_one_line(hub):
    hub.folder.mkdir()
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        (hub.folder / name).write_text("{}")
    with pytest.raises(SetupError, match=f"^{REPOSITORY} has only an adapter; merge it"):
        open_checkpoint(REPOSITORY, weights=True)
