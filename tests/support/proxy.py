"""A reverse proxy that serves a router under a path, as an Ingress does."""

import contextlib

import aiohttp
from aiohttp import web

from kvrelay_core import http

PREFIX = "/models/tiny/"
_OWN_HEADERS = {"host", "connection", "content-length", "transfer-encoding"}


def html(status, title):
    return web.Response(text=f"<html><h1>{title}</h1></html>", status=status, content_type="text/html")


class Proxy(contextlib.AsyncExitStack):
    """While `instead` is set, it answers with that function's response."""

    def __init__(self, upstream):
        super().__init__()
        self.upstream, self.instead = upstream, None
        self._connections = set()

    async def __aenter__(self):
        self._session = await self.enter_async_context(aiohttp.ClientSession())
        app = web.Application()
        app.router.add_route("*", PREFIX + "{path:.*}", self._forward)
        self.url = f"http://{await self.enter_async_context(http.listen(app, '127.0.0.1', 0))}{PREFIX}"
        return self

    def cut(self):
        for connection in self._connections:
            connection.abort()

    async def _forward(self, request):
        def passed(headers):
            return {name: value for name, value in headers.items() if name.lower() not in _OWN_HEADERS}

        self._connections.add(request.transport)
        if self.instead:
            return self.instead()
        url, body = f"http://{self.upstream}/{request.match_info['path']}", await request.read()
        try:
            reply = await self._session.request(
                request.method, url, headers=passed(request.headers), data=body
            )
        except aiohttp.ClientError:
            return html(502, "502 Bad Gateway")
        response = web.StreamResponse(status=reply.status, headers=passed(reply.headers))
        async with reply:
            with contextlib.suppress(aiohttp.ClientError, ConnectionError):
                await response.prepare(request)
                async for data in reply.content.iter_any():
                    await response.write(data)
        return response
