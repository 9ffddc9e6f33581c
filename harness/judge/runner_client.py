"""The judge's handle on a runner: sends requests, keeps its time limit, and gives its death a verdict."""

import signal
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness.errors import Failure
from harness.options import Options
from harness.process.keeper import MAX_OUTPUT_BYTES
from harness.process.worker import Ended, Worker
from harness.runner.requests import Load

_STATUSES = ("incorrect", "build_error", "runtime_error", "not_judged")


def explain(ended: Ended) -> Failure:
    if ended.limit == "output":
        return Failure("runtime_error", "output_limit", f"it printed more than {MAX_OUTPUT_BYTES >> 20} MB")
    if ended.limit == "memory":
        return Failure("runtime_error", "out_of_memory", "it took most of the host's memory, and was stopped")
    # The stack that Python prints on a fatal signal is of use only as far as the solution's own lines.
    lines = ended.output.split("Extension modules:")[0].splitlines()
    lines = [line[:300] for line in lines if line.strip() and "/harness/" not in line and "/torch/nn/" not in line]
    output = "".join(f"\n{line}" for line in lines[-10:])
    output = output and f"; its last output:{output}"
    if ended.code is not None and ended.code >= 0:
        return Failure("runtime_error", "exited", f"it ended its process with exit status {ended.code}{output}")
    number = -(ended.code or -signal.SIGKILL)
    name = signal.Signals(number).name if number in signal.Signals.__members__.values() else f"signal {number}"
    hint = ", which the system sends when memory runs out" if number == signal.SIGKILL else ""
    return Failure("runtime_error", "crashed", f"its process crashed with {name}{hint}{output}")


class RunnerClient:
    """A solution or a baseline. Its process is stopped between its turns, so it cannot work ahead or slow others."""

    def __init__(
        self,
        server: socket.socket,
        path: Path,
        baseline: str | None,
        options: Options,
        ahead_for: tuple[int, ...] | None = None,
    ) -> None:
        self.path, self.baseline, self._options = path, baseline, options
        self.names: dict[str, str] = {}  # Its names for the reference's weights.
        self.on_event: Callable[[str], None] = lambda event: None
        self.emulated = False
        self.built = False  # During the last request.
        self.report: dict[str, Any] = {}
        self.reset_limits()
        self._worker = Worker(server, "runner")
        self._worker.send(Load(path, baseline, ahead_for))
        self._loaded = False
        self._load_failure: Failure | None = None

    def reset_limits(self, seconds: float | None = None) -> None:
        # A baseline may tune itself within a call.
        self._limit = seconds or (self._options.build_timeout if self.baseline else self._options.timeout)
        self._seconds_left = {"running": self._limit, "building": self._options.build_timeout}

    def await_load(self) -> None:
        self.settle()
        if self._load_failure:
            raise self._load_failure

    def settle(self) -> None:
        """Waits until it has loaded, and keeps a failure for the next request."""
        if not self._loaded:
            self._loaded = True
            try:
                if not self._reply().get("found"):
                    message = f"{self.path.name} does not define the class ModelNew"
                    raise Failure("build_error", "missing_class", message)
            except Failure as failure:
                self._load_failure = failure
                self._worker.close()  # One that ran out of time is still at work.

    def post(self, request: object) -> None:
        """Sends a request without waiting, to a runner that is asked nothing else."""
        self._worker.send(request)

    def await_post(self) -> dict[str, Any]:
        self.await_load()
        self._worker.signal(signal.SIGCONT)
        return self._reply()

    def ask(self, request: object) -> dict[str, Any]:
        self.await_load()
        self._worker.signal(signal.SIGCONT)
        self._worker.send(request)
        return self._reply()

    def _reply(self) -> dict[str, Any]:
        builds, self.built = 0, False
        while True:
            account, began = "building" if builds > 0 else "running", time.monotonic()
            try:
                if self._seconds_left[account] <= 0:
                    raise TimeoutError
                reply = self._worker.receive(self._seconds_left[account])
            except TimeoutError:
                raise self._timeout(account) from None
            except Ended as ended:
                raise explain(ended) from None
            except ValueError:
                raise Failure("runtime_error", "bad_reply", "it wrote to the harness's channel") from None
            self._seconds_left[account] -= time.monotonic() - began
            if "event" not in reply:
                break
            builds += (reply["event"] == "building") - (reply["event"] == "built")
            self.built |= builds > 0
            self.emulated |= reply["event"] == "emulating"
            self.on_event(reply["event"])
        self._worker.signal(signal.SIGSTOP)
        if "failure" in reply:
            status, reason, message = reply["failure"]
            raise Failure(status if status in _STATUSES else "runtime_error", str(reason), str(message))  # type: ignore[arg-type]
        self.report = reply
        return reply

    def _timeout(self, account: str) -> Failure:
        if account == "building":
            limit = self._options.build_timeout
            return Failure("timeout", "build_timeout", f"its builds took more than {limit:g} s (--build-timeout)")
        if self.emulated:
            message = f"it ran for more than {self._limit:g} s (--timeout), but emulation may be the cause"
            return Failure("not_judged", "emulation_timeout", message)
        return Failure("timeout", "timeout", f"it ran for more than the time limit of {self._limit:g} s (--timeout)")

    def dismiss(self) -> None:
        self._worker.dismiss()

    def close(self) -> None:
        self._worker.close()


def close_all(runners: list[RunnerClient]) -> None:
    for runner in runners:
        runner.dismiss()
    for runner in runners:
        runner.close()
