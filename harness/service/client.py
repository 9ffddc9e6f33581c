"""Sends jobs to `kernelgauge serve`, and sends them again if it has restarted or has no room."""

import asyncio
import contextlib
import random
import threading
import time
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from harness.errors import UsageError, one_line
from harness.record import Record
from harness.service import extra
from harness.service.errors import FAULTS, Closed
from harness.service.intake import Pending

# Connections. They are counted apart, so that neither a new job nor a cancellation waits for anything else.
MOST_SENDING, MOST_POLLING, MOST_CANCELLING = 8, 256, 8
POLL_SECONDS, ANSWER_SECONDS, CONNECT_SECONDS, CANCEL_SECONDS = 20, 60, 10, 20
FIRST_PAUSE, LONGEST_PAUSE = 0.05, 2.0
AWAY = (HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.GATEWAY_TIMEOUT)

State = dict[str, Any]


class Client:
    """Follows all its jobs in one thread, which has an event loop of its own."""

    def __init__(self, url: str, token: str | None, patience: float) -> None:
        if not isinstance(url, str) or urlsplit(url).scheme not in ("http", "https") or not urlsplit(url).hostname:
            raise UsageError(f"the url must start with http:// or https:// and a host, but is {url!r:.100}")
        self._url, self._patience = url.rstrip("/"), patience
        self._away_since: float | None = None
        headers = {"Content-Type": "application/json"}
        if token:
            headers["Authorization"] = extra.authorization(token)
        self._sending, self._polling = asyncio.Semaphore(MOST_SENDING), asyncio.Semaphore(MOST_POLLING)
        self._cancelling = asyncio.Semaphore(MOST_CANCELLING)
        self._jobs: set[Pending] = set()
        self._is_closed, self._lock = False, threading.Lock()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._session = asyncio.run_coroutine_threadsafe(_session(headers), self._loop).result()

    def submit(self, line: str) -> Pending:
        if len(body := line.encode()) > extra.MOST_REQUEST_BYTES:
            raise UsageError(extra.TOO_LARGE)
        with self._lock:
            if self._is_closed:
                raise Closed("the grader is closed")
            if not self._jobs:
                self._away_since = None  # Nothing has been asked of it meanwhile.
            self._jobs.add(job := Pending())
            job.add_done_callback(self._jobs.discard)  # type: ignore[arg-type]
            job.on_cancel(asyncio.run_coroutine_threadsafe(self._settle(job, body), self._loop).cancel)
        return job

    async def _settle(self, job: Pending, body: bytes) -> None:
        try:
            state = await self._follow(body)
            if state["state"] == "failed":
                raise FAULTS[state["fault"]](state["error"])
            job.settle([*map(Record.from_dict, state["records"])])
        except UsageError as error:
            job.settle(error)
        except Exception as error:
            job.settle(self._strange(error))

    async def _follow(self, body: bytes) -> State:
        """Returns the job's last state. A job that the service has lost, or has no room for, is sent again."""
        sent: asyncio.Task[State | None] | None = None
        pause = FIRST_PAUSE
        try:
            while True:
                async with self._sending:
                    # Only the answer tells which job to cancel, so a cancellation must not cut it off.
                    state = await asyncio.shield(sent := asyncio.create_task(self._ask("POST", "/jobs", body)))
                while state and state["state"] == "pending":
                    async with self._polling:
                        state, pause = await self._ask("GET", f"/jobs/{state['job']}?wait={POLL_SECONDS}"), FIRST_PAUSE
                if state:
                    return state
                await asyncio.sleep(pause * random.SystemRandom().uniform(0.5, 1))  # A trainer seeds `random`.
                pause = min(2 * pause, LONGEST_PAUSE)
        except asyncio.CancelledError:
            if sent:
                await self._withdraw(sent)
            raise

    async def _withdraw(self, sent: asyncio.Task[State | None]) -> None:
        with contextlib.suppress(UsageError, TimeoutError):
            async with asyncio.timeout(CANCEL_SECONDS), self._cancelling:
                if (state := await sent) and state["state"] == "pending":
                    await self._ask("DELETE", f"/jobs/{state['job']}")

    async def _ask(self, method: str, path: str, body: bytes | None = None) -> State | None:
        """Returns the answer, or None if the job should be sent again."""
        try:
            async with self._session.request(method, self._url + path, data=body, allow_redirects=False) as response:
                if response.status in AWAY:
                    raise aiohttp.ServerConnectionError(f"status {response.status}")
                answer = await response.json()
        except (aiohttp.ClientSSLError, aiohttp.ClientResponseError) as error:
            raise self._strange(error) from None
        except (aiohttp.ClientError, TimeoutError) as error:
            self._away_since = self._away_since or time.monotonic()
            if time.monotonic() - self._away_since < self._patience:
                return None
            raise UsageError(f"{self._url} has not answered for {self._patience:g} s ({one_line(error)})") from None
        self._away_since = None
        is_lost = response.status == HTTPStatus.NOT_FOUND and method != "POST"
        if is_lost or response.status == HTTPStatus.TOO_MANY_REQUESTS:
            return None
        if not response.ok and "fault" not in answer:
            raise UsageError(f"{self._url}: {answer['error']}")
        return answer

    def _strange(self, error: Exception) -> UsageError:
        return UsageError(f"{self._url} does not answer as kernelgauge serve does ({one_line(error)})")

    async def _end(self) -> None:
        await asyncio.gather(*(asyncio.all_tasks() - {asyncio.current_task()}), return_exceptions=True)
        await self._session.close()

    def close(self) -> None:
        with self._lock:
            if self._is_closed:
                return
            self._is_closed = True
        for job in list(self._jobs):
            job.cancel()
        asyncio.run_coroutine_threadsafe(self._end(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


async def _session(headers: dict[str, str]) -> aiohttp.ClientSession:
    timeout = aiohttp.ClientTimeout(total=POLL_SECONDS + ANSWER_SECONDS, sock_connect=CONNECT_SECONDS)
    return aiohttp.ClientSession(headers=headers, connector=aiohttp.TCPConnector(limit=0), timeout=timeout)
