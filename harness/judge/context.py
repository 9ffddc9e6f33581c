"""Holds what all solutions to a problem share: the device, the baselines and the turns on the GPU."""

import contextlib
import functools
import platform
import socket
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from harness.build import toolchain
from harness.build.cache import cache_root
from harness.build.dry_run import Gpu
from harness.build.errors import ToolchainError
from harness.device.turns import Turns
from harness.judge import shrinking
from harness.judge.baselines import Baselines
from harness.judge.precompiler import Precompiler
from harness.judge.problem import Problem
from harness.options import Options, Run
from harness.problem.locate import Job

LEAST_RUNS_TO_PRECOMPILE = 4  # A helper takes about as long to start as the baseline takes to compile three.


class JobContext:
    def __init__(
        self,
        problem: Problem,
        options: Options,
        device: torch.device,
        server: socket.socket,
        progress: Callable[[str], None],
        job: Job,
    ) -> None:
        self.job = job
        card = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
        self.gpu = Gpu.of(card)._asdict() if card else None
        folder = cache_root() / "turns" / str(card.uuid) if card else None
        self.turns = Turns(folder, lambda: progress("waiting for another evaluation on this GPU"))
        self.problem, self.options, self.device, self.server, self.progress = problem, options, device, server, progress
        self.baselines = Baselines(server, problem.path, options, device)
        self.precompiler = Precompiler(server, problem, options, device)
        self.stand_in = functools.cache(lambda run: shrinking.stand_in(problem, run, options))

    def open(self, runs: Sequence[Run]) -> None:
        """Takes a turn on the GPU, and lets the baselines start during the first checks, since that takes seconds."""
        self.turns.share()
        if self.device.type == "cuda" and self.options.timing and not self.job.baselines:
            self.baselines.start()
            if "compile" in self.baselines.names and len(runs) >= LEAST_RUNS_TO_PRECOMPILE:
                self.precompiler.start(self.problem.path, "compile", runs[1:])

    def versions(self) -> dict[str, str]:
        versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
        if self.device.type == "cuda":
            versions |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
            with contextlib.suppress(OSError, StopIteration):
                words = Path("/proc/driver/nvidia/version").read_text().split()
                versions["driver"] = next(word for word in words if word[0].isdigit() and "." in word)
            with contextlib.suppress(ToolchainError):
                versions["nvcc"] = toolchain.find_toolkit(torch.version.cuda).version
        return versions
