"""The routes that tell of the model and its tokenizer, as OpenAI, Anthropic and vLLM have them."""

import functools
import importlib.metadata
from datetime import UTC, datetime

from aiohttp import web
from pydantic import Field

from kvrelay_core.api import Chat
from router_service.api.http.endpoints import Endpoints
from router_service.api.http.errors import json_response
from router_service.api.http.objects import BodyError, JsonObject, List, Object, Whole, named_as
from router_service.api.http.turns import Turn
from router_service.api.openai import requests
from router_service.api.openai.bodies import ChatFields


class TokenizeBody(ChatFields):
    model: str | None = None
    prompt: str | None = None
    messages: List[Turn] = Field(default_factory=list)
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    @classmethod
    def objection(cls, name: str, value: object) -> str | None:
        return "is not supported" if value and name in ("chat_template", "documents") else None


class DetokenizeBody(Object):
    model: str | None = None
    tokens: List[Whole]


class _Routes:
    def __init__(self, endpoints: Endpoints) -> None:
        self._model_name = endpoints.model_name
        self._router = endpoints.router
        self._model = endpoints.router.model
        self._started = datetime.now(UTC).replace(microsecond=0)
        self._version = importlib.metadata.version("kvrelay")

    async def models(self, request: web.Request) -> web.Response:
        names = self._model.names
        page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        return json_response({"object": "list", "data": list(map(self._card, names)), **page})

    async def model(self, request: web.Request) -> web.Response:
        return json_response(self._card(self._model_name(request.match_info["name"])))

    async def version(self, request: web.Request) -> web.Response:
        return json_response({"version": self._version})

    async def tokenizer_info(self, request: web.Request) -> web.Response:
        config = self._model.checkpoint.tokenizer_files.read_json("tokenizer_config.json")
        template = self._model.template
        return json_response(
            {"tokenizer_class": "PreTrainedTokenizerFast"}
            | config
            | template.special_tokens
            | {"chat_template": template.source or None}
        )

    def read_prompt(self, body: TokenizeBody) -> tuple[TokenizeBody, str | Chat]:
        self._model_name(body.model)
        if (body.prompt is None) != ("messages" in body.model_fields_set):
            raise BodyError("prompt", "prompt or messages is required, and only one of the two")
        return body, requests.chat(body) if body.prompt is None else body.prompt

    def read_tokens(self, body: DetokenizeBody) -> list[int]:
        self._model_name(body.model)
        return body.tokens

    async def tokenize(self, read: tuple[TokenizeBody, str | Chat]) -> JsonObject:
        body, prompt = read
        with named_as(requests.chat_names(body) if body.prompt is None else {}, TokenizeBody.model_fields):
            tokens = await self._router.tokenize(prompt, body.add_special_tokens)
        reply = {
            "count": len(tokens),
            "max_model_len": self._router.model_info().context_length,
            "tokens": tokens,
        }
        if not body.return_token_strs:
            return reply | {"token_strs": None}
        name = self._model.tokenizer.token_name
        return reply | {
            "token_strs": await self._router.workers.run(len(tokens), lambda: [*map(name, tokens)])
        }

    async def detokenize(self, tokens: list[int]) -> JsonObject:
        with named_as({}):
            decode = functools.partial(self._model.tokenizer.decode, tokens)
            return {"prompt": await self._router.workers.run(len(tokens), decode)}

    def _card(self, name: str) -> JsonObject:
        """It has both OpenAI's fields and Anthropic's."""
        length = self._router.model_info().context_length
        return {
            "id": name,
            "object": "model",
            "created": int(self._started.timestamp()),
            "owned_by": "kvrelay",
            "max_model_len": length,
            "type": "model",
            "display_name": name,
            "created_at": self._started,
            "lifecycle": "active",
            "max_input_tokens": length,
        }


def routes(endpoints: Endpoints) -> list[web.RouteDef]:
    own = _Routes(endpoints)
    return [
        web.get("/v1/models", own.models),
        web.get("/v1/models/{name:.+}", own.model),
        web.get("/version", own.version),
        web.get("/tokenizer_info", own.tokenizer_info),
        web.post("/tokenize", endpoints.answering("openai", TokenizeBody, own.read_prompt, own.tokenize)),
        web.post(
            "/detokenize", endpoints.answering("openai", DetokenizeBody, own.read_tokens, own.detokenize)
        ),
    ]
