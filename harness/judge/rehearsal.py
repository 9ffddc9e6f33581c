"""Builds a solution's kernels for the check cases side by side, where it builds them on first use."""

import os
import socket
from pathlib import Path

from harness import models
from harness.judge.contender import Contender
from harness.judge.trial import Trial
from harness.runner.requests import Rehearse

MOST_PROCESSES = 10  # Each takes a CUDA context.


def rehearse(server: socket.socket, path: Path, trial: Trial, cases: list[str]) -> list[Contender]:
    """Starts runners that fill the build cache. Nothing that they return or raise counts."""
    count = min(len(os.sched_getaffinity(0)) - 1, MOST_PROCESSES, len(cases))
    helpers = [Contender(server, path, None, trial.options) for _ in range(count)]
    for index, case in enumerate(cases if helpers else []):
        usual = trial.recipe
        recipe = models.Recipe(trial.problem.init_inputs(case), 0, usual.dtype, usual.channels_last, usual.train)
        helpers[index % count].post(Rehearse(recipe, trial.problem.inputs(case), trial.options.tf32))
    return helpers
