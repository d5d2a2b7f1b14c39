"""Anthropic's routes."""

from aiohttp import web

from router_service.api.anthropic import requests
from router_service.api.anthropic.replies import MessageWriter
from router_service.api.anthropic.requests import NAMES, MessagesBody
from router_service.api.http.endpoints import Endpoints, Translation

_PATH = "/v1/messages"


def is_its_client(request: web.Request) -> bool:
    return request.path.startswith(_PATH) or "anthropic-version" in request.headers


def routes(endpoints: Endpoints) -> list[web.RouteDef]:
    def translate(body: MessagesBody) -> Translation:
        model = endpoints.model_name(body.model)
        return Translation(
            body,
            [requests.chat(body)],
            requests.sampling(body),
            NAMES,
            lambda answers: MessageWriter(body, answers[0], model),
            cuts_max_tokens=True,  # its clients must send one, and their defaults suit far larger contexts
        )

    return [
        web.post(_PATH, endpoints.generating("anthropic", MessagesBody, translate)),
        web.post(f"{_PATH}/count_tokens", endpoints.counting("anthropic", MessagesBody, translate, {})),
    ]
