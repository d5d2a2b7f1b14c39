"""Tiny checkpoints with an MTP layer, transformers' draft logits for them, and a drafter's own."""

import json
import re

import torch
from safetensors.torch import load_file
from transformers.modeling_layers import MtpModel

from support.checkpoints import copy_with, make_tiny, with_tensors
from support.families import SHAPES
from support.oracle import load_oracle

# With these, most draws are among a few tokens, so that a drafter with random weights is often right.
FEW_TOKENS = {"temperature": 4, "logit_bias": dict.fromkeys((5, 6, 9, 30, 77, 200), 100), "top_k": 6}
_SHAPE_CHANGES = {"deepseek_v4": {"compress_ratios": [128, 4, 0]}}


def make_mtp(folder, family, **overrides):
    """The family's first shape. Its MTP layer has the last layer's values in another order."""
    options = {key: value for key, value in SHAPES[family][0].items() if key != "unused_tensor"}
    plain = make_tiny(folder / "plain", family, **options | _SHAPE_CHANGES.get(family, {}) | overrides)
    config = json.loads((plain / "config.json").read_text())
    return with_tensors(plain, folder / "mtp", lambda tensors: tensors.update(mtp_tensors(tensors, config)))


def mtp_tensors(tensors, config):
    """Under the names that released checkpoints have."""
    size, count, family = config["hidden_size"], config["num_hidden_layers"], config["model_type"]

    def copies(old, new):
        own = {name: each for name, each in tensors.items() if name.startswith(old)}
        return {
            new + name.removeprefix(old): each.flatten()[torch.randperm(each.numel())].view(each.shape)
            for name, each in own.items()
            if not re.search(r"\.(compressor|indexer)\.", name) or family != "deepseek_v4"
        }

    def fresh(prefix, gain, **shapes):
        return {
            f"{prefix}{name.replace('__', '.')}.weight": 0.2 * torch.randn(shape) + gain * (len(shape) == 1)
            for name, shape in shapes.items()
        }

    last, row, square = f"model.layers.{count - 1}.", [size], [size, size]
    if family == "deepseek_v4":
        ends = copies("model.hc_head.hc_", "mtp.0.hc_head_") | copies("hc_head_", "mtp.0.hc_head_")
        own = fresh("mtp.0.", 1, enorm=row, hnorm=row, norm=row, e_proj=square, h_proj=square)
        return copies(last, "mtp.0.") | copies(last.removeprefix("model."), "mtp.0.") | ends | own
    if family.startswith("qwen4"):
        own = fresh("mtp.", 0, pre_fc_norm_embedding=row, pre_fc_norm_hidden=[4 * size])
        own |= fresh("mtp.", 0, fc_embedding=square, fc_hidden=square)
        return copies(last, "mtp.layers.0.") | copies("model.hyper_c", "mtp.hyper_c") | own
    if family.startswith("qwen"):
        own = fresh(
            "mtp.", 0, pre_fc_norm_embedding=row, pre_fc_norm_hidden=row, norm=row, fc=[size, 2 * size]
        )
        return copies(last, "mtp.layers.0.") | own
    prefix = f"model.layers.{count}."
    own = fresh(prefix, 1, enorm=row, hnorm=row, shared_head__norm=row, eh_proj=[size, 2 * size])
    return copies(last, prefix) | own | copies("model.embed_tokens.", f"{prefix}embed_tokens.")


class MtpOracle:
    """transformers' own MTP layer. It computes each sequence whole, with no cache."""

    def __init__(self, folder):
        self.model = model = load_oracle(folder)
        config, self._streams = model.config, None
        config.num_mtp_layers = 1
        config.mtp_layer_types = (getattr(config, "layer_types", None) or [None])[-1:]
        config.mtp_mlp_layer_types = ["sparse"]
        model._keys_to_ignore_on_load_unexpected = [
            r"^mtp\.",
            rf"model\.layers\.{config.num_hidden_layers}\.",
        ]
        self.mtp = MtpModel.from_pretrained(model)
        if mixer := getattr(model.model, "hyper_connection_mixer", None):
            for each in (mixer, self.mtp.layers[0].hyper_connection_mixer):
                each.register_forward_pre_hook(self._note_streams)

    def _note_streams(self, module, arguments):
        self._streams = arguments[0]

    def hidden(self, token_ids):
        last = self.model.model(torch.tensor([token_ids]), use_cache=False).last_hidden_state
        return last if self._streams is None else self._streams

    def layer(self, hidden, token_ids):
        """From the hidden rows before these tokens: their logits, and the layer's own hidden rows."""
        positions = torch.arange(1, len(token_ids) + 1)[None]
        last = self.mtp.forward_layer(0, hidden, positions, None, input_ids=torch.tensor([token_ids]))
        return self.model.lm_head(last)[0], last if self._streams is None else self._streams

    @torch.no_grad()
    def draft_logits(self, token_ids, guesses):
        """After none of the guesses, after one, and so on to all of them."""
        hidden, rows = self.hidden(token_ids[:-1]), []
        for count in range(len(guesses) + 1):
            logits, own = self.layer(hidden, token_ids[1:] + guesses[:count])
            hidden = torch.cat([hidden, own[:, -1:]], 1)
            rows.append(logits[-1])
        return torch.stack(rows)


class V4Oracle(MtpOracle):
    """transformers has no MTP layer for it. This is a model of that one layer, behind DeepSeek's join."""

    def __init__(self, folder):
        def keep_only_mtp(tensors):
            own = {
                name: tensors.pop(name)
                for name in list(tensors)
                if re.search(r"layers\.|mtp\.|hc_head", name)
            }
            for name, tensor in own.items():
                if match := re.fullmatch(r"mtp\.0\.(hc_head_)?(.*)", name):
                    if match[1] or match[2] == "norm.weight":
                        stem = "hc_head.hc_" if match[1] else ""
                        tensors.pop(match[2], None)
                        tensors[f"model.{stem}{match[2]}"] = tensor
                    elif not re.match(r"[eh](norm|_proj)", match[2]):
                        tensors[f"model.layers.0.{match[2]}"] = tensor

        one = with_tensors(folder, folder.parent / "one layer", keep_only_mtp)
        changes = {"num_hidden_layers": 1, "layer_types": ["sliding_attention"], "mlp_layer_types": ["moe"]}
        self.model, self.mtp = (
            load_oracle(folder),
            load_oracle(copy_with(one, folder.parent / "one", **changes)),
        )
        self._weights, self._inputs = load_file(folder / "model.safetensors"), None
        for each in (self.model, self.mtp):
            each.model.hc_head.register_forward_pre_hook(self._note_streams)
        self.mtp.model.layers[0].register_forward_pre_hook(lambda _, given: (self._inputs, *given[1:]))

    def layer(self, hidden, token_ids):
        def projected(x, letter):
            gains, matrix = (self._weights[f"mtp.0.{letter}{name}.weight"] for name in ("norm", "_proj"))
            return (
                torch.nn.functional.rms_norm(x, gains.shape, gains, self.model.config.rms_norm_eps) @ matrix.T
            )

        tokens = torch.tensor([token_ids])
        self._inputs = projected(self.model.model.embed_tokens(tokens), "e")[:, :, None] + projected(
            hidden, "h"
        )
        return self.mtp(tokens, use_cache=False).logits[0], self._streams


class ModelOracle:
    def __init__(self, folder):
        self.model = load_oracle(folder)

    @torch.no_grad()
    def draft_logits(self, token_ids, guesses):
        return self.model(torch.tensor([token_ids + guesses])).logits[0, len(token_ids) - 1 :]


def mtp_oracle(folder):
    return (V4Oracle if "deepseek_v4" in (folder / "config.json").read_text() else MtpOracle)(folder)


class DraftLog:
    """Makes a pod's drafts cost nothing, so that it guesses all that it may, and keeps their logits."""

    def __init__(self, scheduler):
        self.rounds = {}  # by the sequence's tokens: the guesses that later ones followed, and all logits
        self.counts, self.totals = scheduler.drafting.counts, scheduler.drafting.totals
        scheduler.drafting.costs.in_tokens = lambda *_: 0
        scheduler.drafting._favours_ngrams = lambda _: False
        self._max_drafts = scheduler.drafting._max_tokens
        drafter, latest = scheduler.drafting.model, []
        logits, guess = drafter.forward.logits, drafter._guess

        def keep_logits(hidden):
            latest[:] = (result := logits(hidden)).clone()
            return result

        def keep_guesses(rounds):
            guess(rounds)
            for own, row in zip(rounds, latest, strict=True):
                key = tuple(own.span.sequence.token_ids)
                earlier = self.rounds[key][1][: len(own.guesses) - 1] if len(own.guesses) > 1 else []
                self.rounds[key] = (own.guesses[:-1], [*earlier, row])

        drafter.forward.logits, drafter._guess = keep_logits, keep_guesses

    def stop_after_first_round(self, driver):
        """For the kernels that are slow: the target need not verify it."""
        driver.step()
        driver.scheduler.drafting.propose_by_model(driver.scheduler.plan())

    def assert_agrees(self, oracle, every=1):
        """The first round and every so many after it. It then forgets them all."""
        assert max(len(rows) for _, rows in self.rounds.values()) == self._max_drafts
        for token_ids, (guesses, rows) in list(self.rounds.items())[::every]:
            expected = oracle.draft_logits(list(token_ids), guesses)
            torch.testing.assert_close(torch.stack(rows), expected, atol=5e-4, rtol=0)
        self.rounds.clear()
