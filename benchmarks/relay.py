"""A TCP relay on loopback that plays a bad network: it can cut its connections, or fall silent."""

import asyncio
import contextlib
from collections.abc import AsyncIterator


class Relay:
    def __init__(self, target_port: int) -> None:
        self.address = ""
        self.target_port = target_port
        self.flowing = asyncio.Event()  # clear it, and nothing arrives, not even a close
        self.flowing.set()
        self._connections: set[asyncio.Task[None]] = set()

    @contextlib.asynccontextmanager
    async def listening(self) -> AsyncIterator["Relay"]:
        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self._connections.add(task := asyncio.create_task(self._carry(reader, writer)))
            task.add_done_callback(self._connections.discard)
            task.add_done_callback(lambda _: writer.close())

        server = await asyncio.start_server(accept, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        try:
            yield self
        finally:
            server.close()
            self.cut()

    def cut(self) -> None:
        for task in self._connections:
            task.cancel()

    async def _carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError, ExceptionGroup):
            target_reader, target_writer = await asyncio.open_connection("127.0.0.1", self.target_port)
            with contextlib.closing(target_writer):
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(self._pump(reader, target_writer))
                    tasks.create_task(self._pump(target_reader, writer))

    async def _pump(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            while data := await reader.read(1 << 16):
                await self.flowing.wait()
                if writer.is_closing():
                    break
                writer.write(data)
                await writer.drain()
        except OSError:
            pass
        await self.flowing.wait()
        raise ConnectionResetError
