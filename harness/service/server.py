"""Offers an intake over HTTP. docs/service.md describes each request."""

import asyncio
import contextlib
import hmac
import math
import socket
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client.aiohttp import make_aiohttp_handler

from harness.errors import MachineFault, UsageError
from harness.service import extra
from harness.service.errors import Closed, QueueFull, fault_of
from harness.service.intake import Intake, Pending
from harness.service.metrics import Metrics

MOST_WAIT_SECONDS = 3600
SHUTDOWN_SECONDS = 5
STATUSES = {
    QueueFull: HTTPStatus.TOO_MANY_REQUESTS,
    Closed: HTTPStatus.SERVICE_UNAVAILABLE,
    MachineFault: HTTPStatus.INTERNAL_SERVER_ERROR,
}


def _wait_of(request: web.Request) -> float:
    seconds = math.nan
    with contextlib.suppress(ValueError):
        seconds = float(request.query.get("wait", "0"))
    if not 0 <= seconds <= MOST_WAIT_SECONDS:
        raise UsageError(f"wait must be a number of seconds from 0 to {MOST_WAIT_SECONDS:,}")
    return seconds


def _failed(error: BaseException) -> dict[str, str]:
    return {"state": "failed", "fault": fault_of(error), "error": str(error)}


def _unknown() -> web.HTTPException:
    return web.HTTPNotFound(text="there is no such job: it was cancelled, or the service has restarted")


async def _state(key: str, job: Pending, wait: float) -> web.Response:
    if wait and not job.done():
        ended, loop = asyncio.Event(), asyncio.get_running_loop()
        job.add_done_callback(lambda _: loop.call_soon_threadsafe(ended.set))
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(ended.wait(), wait)
    if not job.done():
        return web.json_response({"job": key, "state": "pending"}, status=HTTPStatus.ACCEPTED)
    if job.cancelled():
        raise _unknown()
    if error := job.exception():
        return web.json_response({"job": key} | _failed(error))
    return web.json_response({"job": key, "state": "done", "records": [each.to_dict() for each in job.result()]})


class Service:
    """Whatever touches a disk runs in a thread, so that the event loop is always free to answer."""

    def __init__(self, intake: Intake, problems: dict[str, Path], token: str | None) -> None:
        self._intake, self._problems = intake, problems
        self._authorization = token and extra.authorization(token).encode()
        self._metrics = Metrics(intake.scheduler)
        intake.on_end = self._metrics.count

    def _admit(self, request: web.Request) -> None:
        if self._authorization:
            given = request.headers.get("Authorization", "").encode(errors="replace")
            if not hmac.compare_digest(given, self._authorization):
                raise web.HTTPUnauthorized(
                    text=f"the token is missing or wrong: send the service's {extra.TOKEN}",
                    headers={"WWW-Authenticate": "Bearer"},
                )
        elif not extra.is_loopback(request.url.host or ""):  # A web page can point a name of its own at loopback.
            raise web.HTTPForbidden(text="a service with no token answers only to localhost or a loopback address")

    @web.middleware
    async def _guarded(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Gives every refusal as JSON."""
        try:
            self._admit(request)
            return await handler(request)
        except UsageError as error:
            status: int = STATUSES.get(type(error), HTTPStatus.BAD_REQUEST)
            body = _failed(error) if isinstance(error, MachineFault) else {"error": str(error)}
            headers = {"Retry-After": "1"} if isinstance(error, QueueFull | Closed) else {}
        except web.HTTPException as error:
            status = error.status
            body = {"error": extra.TOO_LARGE if status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE else str(error.text)}
            headers = {name: error.headers[name] for name in ("Allow", "WWW-Authenticate") if name in error.headers}
        self._metrics.refusals.labels(int(status)).inc()
        return web.json_response(body, status=status, headers=headers)

    async def _submit(self, request: web.Request) -> web.Response:
        wait = _wait_of(request)
        if request.content_type != "application/json":  # A web page cannot send this type to another site unasked.
            raise web.HTTPUnsupportedMediaType(text="the Content-Type must be application/json")
        if (size := request.content_length or 0) > extra.MOST_REQUEST_BYTES:
            raise web.HTTPRequestEntityTooLarge(extra.MOST_REQUEST_BYTES, size)
        body = await request.read()
        key, job = await asyncio.to_thread(self._intake.submit, body.decode(errors="surrogateescape"), self._problems)
        return await _state(key, job, wait)

    async def _found(self, request: web.Request) -> tuple[str, Pending]:
        if not (job := await asyncio.to_thread(self._intake.find, key := request.match_info["job"])):
            raise _unknown()
        return key, job

    async def _wait(self, request: web.Request) -> web.Response:
        return await _state(*await self._found(request), _wait_of(request))

    async def _cancel(self, request: web.Request) -> web.Response:
        key, job = await self._found(request)
        if await asyncio.to_thread(job.cancel):
            return web.json_response({"job": key, "state": "cancelled"})
        return await _state(key, job, 0)

    async def _health(self, request: web.Request) -> web.Response:
        scheduler = self._intake.scheduler
        return web.json_response(
            {
                "device": "cuda" if scheduler.on_gpu else "cpu",
                "problems": len(self._problems),
                "waiting": scheduler.waiting,
                "running": scheduler.running,
            }
        )

    async def _stop(self, application: web.Application) -> None:
        await asyncio.to_thread(self._intake.close)

    def run(self, listener: socket.socket, on_start: Callable[[], None]) -> None:
        """Serves until SIGINT or SIGTERM."""
        application = web.Application(middlewares=[self._guarded], client_max_size=extra.MOST_REQUEST_BYTES)
        application.add_routes(
            [
                web.post("/jobs", self._submit),
                web.get("/jobs/{job:[0-9a-f]+}", self._wait),
                web.delete("/jobs/{job:[0-9a-f]+}", self._cancel),
                web.get("/health", self._health),
                web.get("/metrics", make_aiohttp_handler(self._metrics.registry)),
            ]
        )
        application.on_shutdown.append(self._stop)
        web.run_app(
            application,
            sock=listener,
            backlog=socket.SOMAXCONN,
            shutdown_timeout=SHUTDOWN_SECONDS,
            access_log=None,
            print=lambda _: on_start(),
        )
