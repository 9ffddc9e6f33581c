"""Fills the caches for later runs side by side, where a solution or a baseline builds on first use."""

import contextlib
import os
import socket
from collections.abc import Sequence
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from harness.errors import Failure, UsageError
from harness.judge.problem import Problem
from harness.judge.runner_client import RunnerClient, close_all
from harness.judge.trial import recipe_for
from harness.options import Options, Run
from harness.runner.replies import Precompiled
from harness.runner.requests import ExampleCall, Precompile, Surroundings

# What a helper is taken to need on the GPU: a context, and some times its inputs. Together they get half of it.
CONTEXT_BYTES, INPUT_COPIES = 1 << 30, 8


def example_call(problem: Problem, run: Run, options: Options, device: torch.device) -> ExampleCall | None:
    try:
        with device:
            arguments = tree_map_only(torch.Tensor, lambda t: t.to("meta"), problem.inputs(run.case))
        return ExampleCall(recipe_for(problem, run, options, seed=0), arguments, run.backward)
    except (UsageError, torch.OutOfMemoryError, MemoryError):
        return None


class Precompiler:
    """Starts runners that call a model once for each run, on zeros. No answer or error of theirs counts."""

    def __init__(self, server: socket.socket, problem: Problem, options: Options, device: torch.device) -> None:
        self._server, self._problem, self._options, self._device = server, problem, options, device
        self._helpers: dict[RunnerClient, list[Run]] = {}
        self.late: set[Run] = set()  # Those that torch.compile did not finish in time.

    def start(self, path: Path, baseline: str | None, runs: Sequence[Run], around: Surroundings | None = None) -> None:
        examples = {
            run: example for run in runs if (example := example_call(self._problem, run, self._options, self._device))
        }
        # The two passes of a run share builds, so one helper takes both.
        groups: dict[object, list[Run]] = {}
        for run in examples:
            groups.setdefault((run.case, run.dtype, run.layout), []).append(run)
        count = min(len(os.sched_getaffinity(0)) - 1, len(groups))
        if count and self._device.type == "cuda":
            inputs = (tree_leaves(example.arguments) for example in examples.values())
            largest = max(sum(t.nbytes for t in leaves if isinstance(t, torch.Tensor)) for leaves in inputs)
            count = min(count, torch.cuda.mem_get_info()[0] // 2 // (CONTEXT_BYTES + INPUT_COPIES * largest))
        tf32 = self._options.tf32 and self._problem.allows_tf32 is not False
        for index in range(count):
            helper = RunnerClient(self._server, path, baseline, self._options, surroundings=around)
            share = self._helpers[helper] = [run for group in list(groups.values())[index::count] for run in group]
            helper.post(
                Precompile([examples[run] for run in share], tf32, self._options.compile_timeout if baseline else 0)
            )

    def finish(self) -> None:
        """Waits for the builds. Nothing may be timed until this has returned."""
        with contextlib.suppress(Failure, UsageError):
            for helper, runs in self._helpers.items():
                late = helper.await_post(Precompiled).late
                self.late.update(run for index, run in enumerate(runs) if index in late)
        self.close()

    def close(self) -> None:
        close_all(list(self._helpers))
        self._helpers = {}
