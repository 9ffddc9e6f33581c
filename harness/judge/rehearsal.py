"""Fills the caches for later runs side by side, where a solution or a baseline builds on first use."""

import contextlib
import os
import socket
from collections.abc import Sequence
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from harness.errors import Failure, UsageError
from harness.judge.contender import Contender, close_all
from harness.judge.problem import Problem
from harness.judge.trial import recipe_for
from harness.options import Options, Run
from harness.runner.requests import Rehearse, Scene

# What a helper is taken to need on the GPU: a context, and some times its inputs. Together they get half of it.
CONTEXT_BYTES, INPUT_COPIES = 1 << 30, 8


def scene_of(problem: Problem, run: Run, options: Options, device: torch.device) -> Scene | None:
    try:
        with device:
            arguments = tree_map_only(torch.Tensor, lambda t: t.to("meta"), problem.inputs(run.case))
        return Scene(recipe_for(problem, run, options, seed=0), arguments, run.backward)
    except (UsageError, torch.OutOfMemoryError, MemoryError):
        return None


class Rehearsal:
    """Helpers that call a model once for each run, on zeros. Nothing that they return or raise counts."""

    def __init__(self, server: socket.socket, problem: Problem, options: Options, device: torch.device) -> None:
        self._server, self._problem, self._options, self._device = server, problem, options, device
        self._helpers: list[Contender] = []

    def start(self, path: Path, baseline: str | None, runs: Sequence[Run]) -> None:
        # The two passes of a run share builds, so one helper takes both.
        groups: dict[object, list[Scene]] = {}
        for run in runs:
            if scene := scene_of(self._problem, run, self._options, self._device):
                groups.setdefault((run.case, run.dtype, run.layout), []).append(scene)
        count = min(len(os.sched_getaffinity(0)) - 1, len(groups))
        if count and self._device.type == "cuda":
            inputs = (tree_leaves(group[0].arguments) for group in groups.values())
            largest = max(sum(t.nbytes for t in leaves if isinstance(t, torch.Tensor)) for leaves in inputs)
            count = min(count, torch.cuda.mem_get_info()[0] // 2 // (CONTEXT_BYTES + INPUT_COPIES * largest))
        tf32 = self._options.tf32 and self._problem.allows_tf32 is not False
        for index in range(count):
            self._helpers.append(Contender(self._server, path, baseline, self._options))
            scenes = [scene for group in list(groups.values())[index::count] for scene in group]
            self._helpers[-1].post(Rehearse(scenes, tf32))

    def finish(self) -> None:
        """Nothing may be timed until this has returned."""
        with contextlib.suppress(Failure, UsageError):
            for helper in self._helpers:
                helper.await_post()
        self.close()

    def close(self) -> None:
        close_all(self._helpers)
        self._helpers = []
