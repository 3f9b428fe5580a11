"""An HTTP server on the loopback interface that delays each response. It prints its URL when it is ready.

Usage: latency_server.py DIRECTORY LATENCY_MS
"""

import asyncio
import sys
from pathlib import Path

from aiohttp import web


async def serve_directory(directory: Path, latency_seconds: float) -> None:
    """Serve the files of `directory` until the process is killed."""

    async def handle_request(request: web.BaseRequest) -> web.Response:
        await asyncio.sleep(latency_seconds)
        return web.Response(body=(directory / request.path.lstrip("/")).read_bytes())

    server = await asyncio.get_running_loop().create_server(web.Server(handle_request), "127.0.0.1", 0)
    _, port = server.sockets[0].getsockname()
    print(f"http://127.0.0.1:{port}", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve_directory(Path(sys.argv[1]), int(sys.argv[2]) / 1000))
