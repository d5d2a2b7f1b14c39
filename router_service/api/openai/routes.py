"""OpenAI's routes for chats and completions."""

from aiohttp import web

from router_service.api.http.endpoints import Endpoints, Respond, Translation
from router_service.api.openai import requests
from router_service.api.openai.bodies import ChatBody, CompletionBody
from router_service.api.openai.replies import Replies


def routes(endpoints: Endpoints, prefix: str = "/v1", respond: Respond | None = None) -> list[web.RouteDef]:
    def translate(body: ChatBody | CompletionBody) -> Translation:
        model, tokenizer = endpoints.model_name(body.model), endpoints.router.model.tokenizer
        return Translation(
            body,
            requests.prompts(body),
            requests.sampling(body),
            requests.names(body),
            lambda answers: Replies(body, answers, model, tokenizer),
        )

    return [
        web.post(f"{prefix}/completions", endpoints.generating("openai", CompletionBody, translate, respond)),
        web.post(f"{prefix}/chat/completions", endpoints.generating("openai", ChatBody, translate, respond)),
    ]
