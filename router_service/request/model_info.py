"""What a checkpoint says about its answers: the tokens that end them, and the defaults for sampling."""

import logging
from typing import Any

from kvrelay_core.api import ModelInfo, Sampling
from kvrelay_core.checkpoint import Checkpoint
from kvrelay_core.errors import InvalidRequestError, SetupError
from kvrelay_core.model_config import as_whole
from kvrelay_core.request import SamplingParams, check_params
from kvrelay_core.tokenizer import Tokenizer
from router_service.chat.dialect import Dialect
from router_service.chat.template import ChatTemplate
from router_service.request.end_of_turn import missing_ends

log = logging.getLogger(__name__)


def read_model_info(
    checkpoint: Checkpoint, tokenizer: Tokenizer, template: ChatTemplate, dialect: Dialect
) -> ModelInfo:
    generation = checkpoint.files.read_json("generation_config.json")
    return ModelInfo(
        name=checkpoint.name,
        architecture=checkpoint.architecture,
        vocab_size=checkpoint.vocab_size,
        context_length=checkpoint.context_length,
        eos_token_ids=_eos_token_ids(checkpoint, tokenizer, template, dialect, generation),
        has_chat_template=template.exists,
        defaults=_defaults(checkpoint, generation),
    )


def _eos_token_ids(
    checkpoint: Checkpoint,
    tokenizer: Tokenizer,
    template: ChatTemplate,
    dialect: Dialect,
    generation: dict[str, Any],
) -> tuple[int, ...]:
    """Those of generation_config.json, or else of the config and the tokenizer, and the template's own.

    A fine-tuned model often keeps its base model's ids, though it has learnt to end a turn in another way.
    """
    value: Any = generation.get("eos_token_id")
    token_ids: list[Any] = [*map(as_whole, value if isinstance(value, list) else [value])]
    if value is None:
        named = tokenizer.token_id(template.special_tokens.get("eos_token", ""))
        token_ids = sorted({*checkpoint.text.eos_token_id, *([] if named is None else [named])})
    if any(type(token_id) is not int for token_id in token_ids):
        raise SetupError(f"eos_token_id in {checkpoint.path} must be an id or a list of ids: {value!r}")
    # The model can't choose an id outside its vocabulary.
    token_ids = [token_id for token_id in token_ids if 0 <= token_id < checkpoint.vocab_size]
    for end in missing_ends(template, tokenizer, token_ids, dialect.thought_markers):
        token = f"{tokenizer.token_name(end)} (id {end})"
        if end < checkpoint.vocab_size:
            log.warning(
                "Adding %s to the model's EOS tokens, because its chat template ends turns with it", token
            )
            token_ids.append(end)
        else:
            log.warning("The chat template ends turns with %s, which is beyond the model's vocab_size", token)
    return tuple(token_ids)


def _defaults(checkpoint: Checkpoint, generation: dict[str, Any]) -> Sampling:
    path = checkpoint.files.locate("generation_config.json")
    values: dict[str, Any] = {}
    for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty"):
        if (value := generation.get(name)) is not None:
            value = as_whole(value) if name == "top_k" else value
            if type(value) not in ((int,) if name == "top_k" else (int, float)):
                raise SetupError(f"{path}: {name} must be a {'whole ' * (name == 'top_k')}number: {value!r}")
            values[name] = value
    if not isinstance(do_sample := generation.get("do_sample"), bool | None):
        raise SetupError(f"{path}: do_sample must be true or false: {do_sample!r}")
    if do_sample is False:
        values["temperature"] = 0.0
    try:
        check_params(SamplingParams(max_tokens=1, **values), checkpoint.vocab_size)
    except InvalidRequestError as error:
        raise SetupError(f"{path}: {error}") from None
    return Sampling(**values)
