"""The part that the tests' relays share."""

import asyncio


class LoopbackServer:
    """Runs `serve(reader, writer)` for each connection to `port`, for as long as its `async with` lasts."""

    def __init__(self, port=0):
        self.port, self._tasks = port, set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._accept, "127.0.0.1", self.port)
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _accept(self, reader, writer):
        self._tasks.add(asyncio.create_task(self.serve(reader, writer)))
