"""An event loop with a clock of its own, and gRPC's calls in memory, with seeded delays and breaks."""

import asyncio
import contextlib
import selectors
from collections import deque
from types import SimpleNamespace

import grpc

_END = object()


class VirtualLoop(asyncio.SelectorEventLoop):
    """It never sleeps: when nothing is ready, its time jumps to the next timer."""

    def __init__(self):
        self.now = 0.0
        super().__init__(selector := selectors.SelectSelector())
        selector.select = self._jump

    def time(self):
        return self.now

    def _jump(self, timeout):
        assert timeout is not None, "every task waits for another"
        self.now += timeout
        return []

    def _write_to_self(self):
        pass


def status(code, details):
    return grpc.aio.AioRpcError(code, (), (), details)


class Pipe:
    """Messages arrive late, and in order."""

    def __init__(self, delay):
        self._delay, self._sent, self._arrived = delay, deque(), asyncio.Queue()

    def put(self, message):
        self._sent.append(message)
        asyncio.get_running_loop().call_later(
            self._delay(), lambda: self._arrived.put_nowait(self._sent.popleft())
        )

    async def __aiter__(self):
        while (message := await self._arrived.get()) is not _END:
            if isinstance(message, Exception):
                raise message
            yield message


class Call:
    """Both ends of one streaming call."""

    def __init__(self, channel, method, request, read):
        self.ends, self._network, self._read = (channel.owner, channel.address), channel.network, read
        random, slowest = self._network.random, self._network.slowest[method]
        self._requests, self._responses = (Pipe(lambda: slowest * random.random() ** 3) for _ in range(2))
        self._carries_pages, self._is_cut, self._tasks = method == "Lease", False, []
        self._network.calls[self] = None
        if (handler := self._network.hosts.get(channel.address, {}).get(method)) is None:
            self.cut(0, 0)
            return
        if method != "Watch":
            self._tasks.append(asyncio.create_task(self._upload(request)))
            request = aiter(self._requests)
        self._tasks.append(asyncio.create_task(self._serve(handler, request)))

    def cut(self, caller_notices_s, server_notices_s):
        if not self._is_cut:
            self._is_cut, loop = True, asyncio.get_running_loop()
            loop.call_later(caller_notices_s, self._responses.put, status(grpc.StatusCode.UNAVAILABLE, "cut"))
            loop.call_later(server_notices_s, self._end)

    def cancel(self):
        self.cut(0, self._network.random.random() * self._network.slowest["Serve"])

    async def __aiter__(self):
        async for data in self._responses:
            message = None  # as in gRPC, if it can't be parsed
            with contextlib.suppress(Exception):
                message = self._read(data)
            yield message

    async def send_initial_metadata(self, metadata):
        await asyncio.sleep(0)

    async def write(self, message):
        data, random = bytearray(message.SerializeToString()), self._network.random
        if self._carries_pages and random.random() < self._network.damage_chance:
            data[random.randrange(len(data))] ^= 1 << random.randrange(8)
        if not self._is_cut:
            self._responses.put(bytes(data))
        await asyncio.sleep(len(data) * self._network.frame_byte_s if self._carries_pages else 0)

    async def abort(self, code, details):
        raise status(code, details)

    async def _upload(self, messages):
        async for message in messages:
            if not self._is_cut:
                self._requests.put(message)
        self._requests.put(_END)

    async def _serve(self, handler, request):
        outcome = _END
        try:
            await handler(request, self)
        except grpc.aio.AioRpcError as error:
            outcome = error
        if not self._is_cut:
            self._responses.put(outcome)

    def _end(self):
        del self._network.calls[self]
        for task in self._tasks:
            task.cancel()


class Channel(contextlib.AbstractAsyncContextManager):
    def __init__(self, network, owner, address):
        self.network, self.owner, self.address = network, owner, address

    def stream_stream(self, path, response_deserializer, **_):
        return lambda request, **_: Call(self, path.rpartition("/")[2], request, response_deserializer)

    unary_stream = unary_unary = stream_stream

    async def close(self, *_):
        pass

    __aexit__ = close


class Network:
    def __init__(self, random, damage_chance=0.0):
        self.random, self.damage_chance = random, damage_chance
        self.frame_byte_s = 0  # what a lease's link takes for each
        self.hosts = {}  # by address: the handlers, by method
        self.calls = {}  # in the order of their start
        self.slowest = {"Watch": random.choice([0.001, 0.5]), "Serve": 0.02, "Lease": 0.05}

    def dialer(self, owner):
        return SimpleNamespace(metadata=(), generation=0, open=lambda address: Channel(self, owner, address))

    def cut(self, process, notice_s):
        """All of a process's calls. Each end notices in its own time, up to so many seconds."""
        for call in [call for call in self.calls if process in call.ends]:
            call.cut(*(notice_s * self.random.random() for _ in range(2)))
