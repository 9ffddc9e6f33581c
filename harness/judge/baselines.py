"""The processes that run the baselines."""

import socket
from pathlib import Path

import torch

from harness.judge.contender import Contender
from harness.options import BASELINES, Options
from harness.runner.requests import Drop


class Baselines:
    """PyTorch keeps the first cuDNN plan that it picks for a shape, so the eager one has a process of its own.

    The tuned ones share another. cuDNN can take many seconds to try its engines, and then does so once for both.
    """

    def __init__(self, server: socket.socket, reference: Path, options: Options, device: torch.device) -> None:
        self._server, self._reference, self._options = server, reference, options
        usual = BASELINES if device.type == "cuda" else ("eager",)
        self.names = tuple(usual if options.baselines is None else options.baselines)
        self._contenders: dict[str, Contender] = {}

    def _host(self, name: str) -> str:
        return "compile" if name == "cudnn" and "compile" in self.names else name

    def __getitem__(self, name: str) -> Contender:
        """Starts its process, if there is none."""
        if (host := self._host(name)) not in self._contenders:
            self._contenders[host] = Contender(self._server, self._reference, host, self._options)
        return self._contenders[host]

    def start(self) -> list[Contender]:
        return [self[name] for name in self.names]

    def settle(self) -> None:
        """A baseline that is still starting uses the GPU, and would disturb another evaluation's timing."""
        for contender in self.start():
            contender.settle()

    def discard(self, name: str) -> None:
        self._contenders.pop(self._host(name)).close()

    def drop(self, model: int) -> None:
        for contender in self._contenders.values():
            contender.ask(Drop(model))
