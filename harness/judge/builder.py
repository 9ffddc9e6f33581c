"""Sets off a solution's builds ahead of its evaluation, in processes that see no GPU and so disturb no timing."""

import contextlib
import os
import socket

import torch

from harness.errors import Failure, UsageError
from harness.judge.precompiler import example_call
from harness.judge.problem import Problem
from harness.judge.runner_client import RunnerClient
from harness.process.channel import Parent
from harness.runner.requests import Precompile


def main(parent: Parent, server: socket.socket) -> None:
    """What goes wrong here is left for the evaluation to find and to report."""
    job, options, capability = parent.receive()
    with contextlib.suppress(Failure, UsageError):
        problem = Problem(job.name, job.reference, options)
        runs = problem.plan(options, on_gpu=capability is not None)
        example = example_call(problem, runs[0], options, torch.device("meta"))
        for path in job.solutions:
            with contextlib.closing(RunnerClient(server, path, None, options, ahead_for=capability or ())) as runner:
                runner.ask(Precompile([example] if example else [], tf32=True))
    parent.send(end=True)


def survey(parent: Parent) -> None:
    """Lists the GPUs, each as the value of CUDA_VISIBLE_DEVICES that picks it, and its capability."""
    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else map(str, range(count))
    parent.send(
        gpus=[(name, torch.cuda.get_device_capability(i)) for i, name in zip(range(count), names, strict=False)]
    )
