"""Judges every solution of one job, and sends records and progress to the supervisor."""

import gc
import socket
from dataclasses import asdict

import torch

from harness.device.driver import DriverError
from harness.device.memory import end_turn, open_device
from harness.errors import UsageError
from harness.judge.checks import StressBrokeDevice
from harness.judge.context import JobContext
from harness.judge.problem import Problem
from harness.judge.session import Session
from harness.process.channel import Parent


def main(parent: Parent, server: socket.socket) -> None:
    job, options, done = parent.receive()
    try:
        problem = Problem(job.name, job.reference, options)
        if options.device == "cuda" and not torch.cuda.is_available():
            raise UsageError("--device cuda was given, but PyTorch sees no GPU")
        runs = list(job.runs) or problem.plan(options, torch.cuda.is_available())
    except UsageError as error:
        parent.send(error=str(error))
        parent.send(end=True)
        return
    parent.send(total=len(runs) * len(job.solutions))
    context = JobContext(problem, options, open_device(), server, lambda step: parent.send(step=step), job.baselines)
    try:
        context.open(runs)
        for number, path in enumerate(job.solutions):
            session = Session(context, path, runs)
            try:
                for index, run in enumerate(runs, number * len(runs)):
                    if index >= done:
                        parent.send(run=f"{job.name} {path.name} {run.case}", index=index)
                        record = session.judge(run)
                        parent.send(record=record.to_dict(), samples=session.samples and asdict(session.samples))
                        gc.collect()
                        end_turn(context.device)
            except UsageError as error:
                parent.send(error=str(error))
            session.close()
        parent.send(end=True)
    except StressBrokeDevice:
        parent.send(retry_without_stress=True)
    except DriverError as error:
        parent.send(error=f"the GPU cannot be used to judge: {error}")
        parent.send(end=True)
