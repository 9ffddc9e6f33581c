"""Grades on a Ray cluster. Its machines need this project's dependencies and a compiler, but not the project."""

import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.batch import work
from harness.batch.tasks import Task
from harness.errors import UsageError, one_line
from harness.options import Options
from harness.problem.locate import ROOT
from harness.problem.source import used_files
from harness.process.scratch import scratch_folder
from harness.record import Times

RETRIES = 3  # Of a job whose worker or machine died.


def _grade(task: Task, files: dict[Path, bytes], baselines: dict[str, Times], options: Options) -> work.Outcome:
    """Runs on a worker. The files keep their places relative to each other."""
    with scratch_folder() as root:

        def here(path: Path) -> Path:
            return Path(root, *path.parts[1:])

        for path, text in files.items():
            here(path).parent.mkdir(parents=True, exist_ok=True)
            here(path).write_bytes(text)
        job = work.job_of(replace(task, reference=here(task.reference), solution=here(task.solution)), {})
        outcome = work.judge(replace(job, baselines=baselines), task.name, options)
        return replace(outcome, error=outcome.error and outcome.error.replace(str(root), ""))


class Cluster:
    def __init__(self, options: Options, address: str, cores: int, scratch: Path) -> None:
        local: dict[str, Any] = {}
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        if address == "local":
            os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Keeps Ray on loopback, on Linux too.
            local = {"num_cpus": cores, "include_dashboard": False, "object_store_memory": 256 << 20}
        try:
            import ray
        except ImportError:
            raise UsageError("--ray needs Ray: install it with `pip install '.[ray]'` in a checkout") from None
        for package in ("harness", "solutions"):
            shutil.copytree(ROOT / package, scratch / "project" / package, ignore=shutil.ignore_patterns("__pycache__"))
        try:
            shipped = {"working_dir": str(scratch / "project")}
            ray.init(address, runtime_env=shipped, log_to_driver=False, logging_level="ERROR", **local)
        except (ConnectionError, RuntimeError, ValueError) as error:
            raise UsageError(f"Ray at {address} cannot be used: {one_line(error)}") from None
        self._ray: Any = ray
        has_gpu = bool(ray.cluster_resources().get("GPU"))
        if options.device == "cuda" and not has_gpu:
            ray.shutdown()
            raise UsageError(f"--device cuda was given, but Ray at {address} has no GPU")
        self.on_gpu = has_gpu and options.device != "cpu"
        self._options = options if self.on_gpu else replace(options, device="cpu")
        self._remote: Any = ray.remote(num_gpus=int(self.on_gpu), max_retries=RETRIES, max_calls=0)(_grade)
        self._shared = work.Shared()

    def _submit(self, task: Task) -> Any:
        files = used_files(task.reference) | used_files(task.solution)
        files = {path: text for path, text in files.items() if not path.is_relative_to(ROOT / "solutions")}
        resolved = replace(task, reference=task.reference.resolve(), solution=task.solution.resolve())
        return self._remote.remote(resolved, files, self._shared.baselines(task), self._options)

    def grade(self, tasks: Sequence[Task]) -> Iterator[tuple[Task, work.Outcome]]:
        pending, running = iter(tasks), dict[Any, Task]()
        while True:
            # No more than can run, so that each job gets the newest baselines.
            slots = max(int(self._ray.cluster_resources().get("GPU" if self.on_gpu else "CPU", 0)), 1)
            while len(running) < slots and (task := next(pending, None)):
                if broken := self._shared.broken(task):
                    yield task, broken
                else:
                    running[self._submit(task)] = task
            if not running:
                return
            for future in self._ray.wait(list(running), timeout=10)[0]:
                try:
                    outcome = self._ray.get(future)
                except self._ray.exceptions.RayError as error:
                    outcome = work.Outcome(error=f"Ray could not run it: {str(error).strip().splitlines()[-1][:300]}")
                task = running.pop(future)
                yield task, self._shared.learn(task, outcome)

    def close(self) -> None:
        self._ray.shutdown()
