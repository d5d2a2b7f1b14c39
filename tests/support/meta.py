"""Builds a model of real size on the meta device, against the tensors that transformers has for it."""

import copy
from pathlib import Path
from types import SimpleNamespace

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from kvrelay_core.checkpoint import Checkpoint
from kvrelay_kernels.reference.backend import ReferenceBackend
from pod_engine.loading.outline import build_model, outline
from pod_engine.models.builder import LayerBuilder
from pod_engine.models.weights.shard import own_size, whole_size
from pod_engine.models.weights.source import WeightSource


def checkpoint_of(settings):
    return Checkpoint("real", Path("/nowhere"), AutoConfig.for_model(**copy.deepcopy(settings)).to_dict())


class MetaWeights(WeightSource):
    def __init__(self, settings):
        with torch.device("meta"):
            config = AutoConfig.for_model(**copy.deepcopy(settings))
            self.untaken = AutoModelForCausalLM.from_config(config).state_dict()
        self.num_stored, self.num_taken = sum(map(torch.numel, self.untaken.values())), 0

    def __contains__(self, name):
        return name in self.untaken

    def take(self, name, *shape, dtypes=None):
        assert self.untaken.pop(name).shape == tuple(map(whole_size, shape)), name
        tensor = torch.empty([*map(own_size, shape)], device="meta")
        self.num_taken += tensor.numel()
        return tensor


def build_on_meta(settings, rank=0, num_ranks=1):
    checkpoint, backend = checkpoint_of(settings), ReferenceBackend()
    backend.device, sketch = SimpleNamespace(torch=torch.device("meta")), outline(checkpoint, rank, num_ranks)
    build = LayerBuilder(
        sketch.config, MetaWeights(settings), backend, torch.bfloat16, sketch.ranks, sketch.rotations
    )
    build_model(checkpoint, build)
    return build
