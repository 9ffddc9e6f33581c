"""Manages the processes that run the baselines."""

import socket
from pathlib import Path

import torch

from harness.judge.runner_client import RunnerClient
from harness.options import BASELINES, Options
from harness.runner.requests import Drop


class Baselines:
    """Gives eager PyTorch a process of its own, because PyTorch keeps the first cuDNN plan for a shape.

    The tuned ones share another. cuDNN can take many seconds to try its engines, and then does so once for both.
    """

    def __init__(self, server: socket.socket, reference: Path, options: Options, device: torch.device) -> None:
        self._server, self._reference, self._options = server, reference, options
        usual = BASELINES if device.type == "cuda" else ("eager",)
        self.names = tuple(usual if options.baselines is None else options.baselines)
        self._runners: dict[str, RunnerClient] = {}

    def _host(self, name: str) -> str:
        return "compile" if name == "cudnn" and "compile" in self.names else name

    def __getitem__(self, name: str) -> RunnerClient:
        """Returns a baseline's runner, and starts it if there is none."""
        if (host := self._host(name)) not in self._runners:
            self._runners[host] = RunnerClient(self._server, self._reference, host, self._options)
        return self._runners[host]

    def start(self) -> list[RunnerClient]:
        return [self[name] for name in self.names]

    def settle(self) -> None:
        """Waits until the baselines have started, since a start would disturb another evaluation's timing."""
        for runner in self.start():
            runner.settle()

    def discard(self, name: str) -> None:
        self._runners.pop(self._host(name)).close()

    def drop(self, model: int) -> None:
        for runner in self._runners.values():
            runner.ask(Drop(model))
