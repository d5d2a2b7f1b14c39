"""The routes of the Responses API."""

from aiohttp import web

from router_service.api.http.endpoints import Endpoints, Translation
from router_service.api.http.errors import json_response
from router_service.api.http.objects import BodyError, named_as
from router_service.api.responses import requests
from router_service.api.responses.replies import Context, ResponseWriter
from router_service.api.responses.requests import NAMES, ResponsesBody
from router_service.api.responses.store import Store


def routes(endpoints: Endpoints) -> list[web.RouteDef]:
    router, store = endpoints.router, Store()

    def translate(body: ResponsesBody) -> Translation:
        model = endpoints.model_name(body.model)
        with named_as(NAMES):
            context = Context(model, router.model.tokenizer, store, requests.conversation(body, store))
        return Translation(
            body,
            [requests.chat(body, context.conversation)],
            requests.sampling(body),
            NAMES,
            lambda answers: ResponseWriter(body, answers[0], context),
        )

    async def retrieve(request: web.Request) -> web.Response:
        if request.query.get("stream", "").lower() == "true":
            raise BodyError("stream", "stream is not supported for a stored response")
        return web.Response(
            body=store.response(request.match_info["id"], "").reply, content_type="application/json"
        )

    async def delete(request: web.Request) -> web.Response:
        store.delete(request.match_info["id"])
        return json_response({"id": request.match_info["id"], "object": "response", "deleted": True})

    count = endpoints.counting("openai", ResponsesBody, translate, {"object": "response.input_tokens"})
    return [
        web.post("/v1/responses", endpoints.generating("openai", ResponsesBody, translate)),
        web.post("/v1/responses/input_tokens", count),
        web.get("/v1/responses/{id}", retrieve),
        web.delete("/v1/responses/{id}", delete),
    ]
