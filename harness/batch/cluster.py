"""Grades on a Ray cluster. Its machines need this project's dependencies and a compiler, but not the project."""

import contextlib
import os
import shutil
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from harness.batch import shipping, work
from harness.batch.shared import Order
from harness.batch.work import RETRIES
from harness.errors import UsageError, one_line
from harness.options import Options
from harness.problem.locate import ROOT
from harness.process import cancellation


@dataclass
class _Machine:
    """Builds its own solutions, since its cache may be its alone."""

    name: str
    devices: threading.Semaphore  # How many more solutions it can judge at once.
    room: int  # How many it can have under way.
    under_way: int = 0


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
        self._machines: dict[str, _Machine] = {}
        self._choosing = threading.Lock()
        self.room = 0  # How many solutions can be under way. It follows the machines as they come and go.
        try:
            self._survey()
        except UsageError:
            ray.shutdown()
            raise

    def _survey(self) -> None:
        """Lists the machines that are up. If none is, Ray holds the jobs of the former ones until another comes."""
        found = {}
        for node in self._ray.nodes():
            cores, gpus = (int(node["Resources"].get(name, 0)) for name in ("CPU", "GPU"))
            if node["Alive"] and (devices := gpus if self.on_gpu else cores):
                new = _Machine(node["NodeID"], threading.Semaphore(devices), room=cores + gpus * self.on_gpu)
                found[new.name] = self._machines.get(new.name, new)
        self._machines = found or self._machines
        if not self._machines:
            raise UsageError("Ray has no machine with a core to grade on")
        self.room = sum(machine.room for machine in self._machines.values())

    @contextlib.contextmanager
    def _least_busy(self) -> Iterator[_Machine]:
        with self._choosing:
            self._survey()
            machine = min(self._machines.values(), key=lambda each: each.under_way / each.room)
            machine.under_way += 1
        try:
            yield machine
        finally:
            with self._choosing:
                machine.under_way -= 1

    def _run(self, job: Any, machine: _Machine, parcel: shipping.Parcel, *arguments: object) -> Any:
        (cancelled := cancellation.current()).check()
        there = self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(machine.name, soft=True)
        result = job.options(scheduling_strategy=there).remote(parcel, self._options, *arguments)
        # Without force, Ray raises an exception in the job, which one that waits in a system call does not see.
        with cancelled.by(lambda: self._ray.cancel(result, force=True)):
            return self._ray.get(result)

    def grade(self, order: Order) -> work.Outcome:
        """Runs one job that builds and holds no GPU, and then one that judges."""
        parcel = shipping.pack(order.task)
        try:
            with self._least_busy() as machine:
                left = self._run(self._build, machine, parcel, self.on_gpu) if order.has_code else {}
                with machine.devices:  # No more than can run, so that each job gets the newest baselines.
                    if foregone := order.foregone():
                        return foregone
                    return order.shared.learn(self._run(self._grade, machine, parcel, left, order.shared.baselines))
        except self._ray.exceptions.RayError as error:
            return work.Outcome(error=f"Ray could not run it: {str(error).strip().splitlines()[-1][:300]}")

    def close(self) -> None:
        self._ray.shutdown()
