"""Grades on a Ray cluster. Its machines need this project's dependencies and a compiler, but not the project."""

import os
import shutil
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from harness.batch import shipping, work
from harness.batch.shipping import Files
from harness.batch.tasks import Task
from harness.errors import UsageError, one_line
from harness.options import Options
from harness.problem.locate import ROOT

RETRIES = 3  # Of a job whose worker or machine died.


@dataclass
class _Machine:
    """Builds its own solutions, since its cache may be its alone."""

    name: str
    devices: int  # How many solutions it can judge at once.
    room: int  # How many it can have under way.
    under_way: int = 0
    judging: int = 0
    built: deque[tuple[Task, Files]] = field(default_factory=deque)


class Cluster:
    def __init__(self, options: Options, address: str, cores: int, scratch: Path) -> None:
        local: dict[str, Any] = {}
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        if address == "local":
            os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Keeps Ray on loopback, on Linux too.
            local = {"num_cpus": cores, "include_dashboard": False, "object_store_memory": 256 << 20}
        try:
            import ray
            import ray.util.scheduling_strategies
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
        # A job that holds a GPU asks for no core, so that builds cannot keep it waiting.
        holds = {"num_gpus": 1, "num_cpus": 0} if self.on_gpu else {}
        self._build: Any = ray.remote(max_retries=RETRIES)(shipping.build)
        self._grade: Any = ray.remote(**holds, max_retries=RETRIES, max_calls=0)(shipping.grade)
        self._shared = work.Shared()
        self._machines: dict[str, _Machine] = {}

    def _usable(self) -> list[_Machine]:
        """Lists the machines that are up. If none is, Ray holds the jobs of the former ones until another comes."""
        found = []
        for node in self._ray.nodes():
            cores, gpus = (int(node["Resources"].get(name, 0)) for name in ("CPU", "GPU"))
            if node["Alive"] and (devices := gpus if self.on_gpu else cores):
                machine = _Machine(node["NodeID"], devices, room=cores + gpus * self.on_gpu)
                found.append(self._machines.setdefault(machine.name, machine))
        if not (found := found or list(self._machines.values())):
            raise UsageError("Ray has no machine with a core to grade on")
        return found

    def _submit(self, job: Any, machine: _Machine, task: Task, *arguments: object) -> Any:
        there = self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(machine.name, soft=True)
        return job.options(scheduling_strategy=there).remote(shipping.pack(task), self._options, *arguments)

    def grade(self, tasks: Sequence[Task]) -> Iterator[tuple[Task, work.Outcome]]:
        """Gives each task one job that builds and holds no GPU, and then one that judges."""
        pending, running = iter(tasks), dict[Any, tuple[Task, _Machine, bool]]()
        while True:
            for machine in self._usable():
                while machine.under_way < machine.room and (task := next(pending, None)):
                    if broken := self._shared.broken(task):
                        yield task, broken
                    else:
                        machine.under_way += 1
                        running[self._submit(self._build, machine, task, self.on_gpu)] = task, machine, False
            for machine in self._machines.values():
                # No more than can run, so that each job gets the newest baselines.
                while machine.built and machine.judging < machine.devices:
                    task, left = machine.built.popleft()
                    machine.judging += 1
                    future = self._submit(self._grade, machine, task, left, self._shared.baselines(task))
                    running[future] = task, machine, True
            if not running:
                return
            for future in self._ray.wait(list(running), timeout=10)[0]:
                task, machine, judged = running.pop(future)
                machine.judging -= judged
                try:
                    result = self._ray.get(future)
                except self._ray.exceptions.RayError as error:
                    result = work.Outcome(error=f"Ray could not run it: {str(error).strip().splitlines()[-1][:300]}")
                if isinstance(result, work.Outcome):
                    machine.under_way -= 1
                    yield task, self._shared.learn(task, result)
                else:
                    machine.built.append((task, result))

    def close(self) -> None:
        self._ray.shutdown()
