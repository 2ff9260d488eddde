"""One application for the page, the API and the tools, and the process that serves it."""

import socket
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from pathlib import Path
from threading import Thread

import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi_offline import FastAPIOffline
from mcp.server.transport_security import TransportSecuritySettings

from yue2_base import InputError
from yue2_studio import __version__, api, limits, tools
from yue2_studio.guard import Guard
from yue2_studio.studio import Studio

PAGE = Path(__file__).parent / "page"
GRACE_SECONDS = 2  # A paused player never finishes its download.


def application(studio: Studio, token: str | None = None, names: Collection[str] = ()) -> Guard:
    served = tools.server(studio)
    guarded = TransportSecuritySettings(enable_dns_rebinding_protection=False)  # `Guard` does that for every route.
    agents = served.streamable_http_app(
        stateless_http=True, transport_security=guarded, max_request_body_size=limits.JSON_BYTES
    )

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with served.session_manager.run():
            yield

    app = FastAPIOffline(
        title="YuE2 Studio", version=__version__, redoc_url=None, lifespan=lifespan, max_body_size=limits.JSON_BYTES
    )
    app.state.studio = studio
    for router in (api.jobs, api.songs, api.scores):
        app.include_router(router)
    app.router.routes.extend(agents.routes)
    app.frontend("/", directory=PAGE, fallback=None)
    for kind in (InputError, OSError):
        app.add_exception_handler(kind, _refused)
    app.add_exception_handler(RequestValidationError, _malformed)
    return Guard(app, token, names)


def serve(studio: Studio, listener: socket.socket, token: str | None, names: Collection[str], stdio: bool) -> None:
    """Until Ctrl-C, or with `stdio` until the agent hangs up."""
    app = application(studio, token, names)
    config = uvicorn.Config(app, log_config=None, access_log=False, ws="none", timeout_graceful_shutdown=GRACE_SECONDS)

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            studio.jobs.close()  # Which answers those who wait for a job.
            await super().shutdown(sockets)

    server = Server(config)

    def serve_agent() -> None:
        try:
            tools.server(studio).run("stdio")
        finally:
            server.should_exit = True

    if stdio:
        Thread(target=serve_agent, daemon=True).start()  # A daemon, since nothing interrupts a read of stdin.
    server.run([listener])


async def _refused(request: Request, error: Exception) -> JSONResponse:
    status = getattr(error, "status", 422 if isinstance(error, InputError) else 500)
    headers = {"Retry-After": "10"} if isinstance(error, limits.Busy) else None
    return JSONResponse({"detail": request.app.state.studio.jobs.cause(error)}, status, headers)


async def _malformed(_: Request, error: Exception) -> JSONResponse:
    """One line, as for every other refusal. FastAPI's own answer would repeat the whole request."""
    assert isinstance(error, RequestValidationError)
    first = error.errors()[0]
    cause = f"{'.'.join(map(str, first['loc'][1:])) or first['loc'][0]}: {first['msg']}"
    status = 413 if first["type"] in ("string_too_long", "too_long") else 422
    return JSONResponse({"detail": cause[:500].encode(errors="replace").decode()}, status)
