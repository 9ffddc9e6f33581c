"""Grades on this machine: every core builds, while each GPU takes one solution at a time."""

import contextlib
import queue
import tempfile
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from harness.batch import work
from harness.batch.tasks import Task
from harness.batch.work import Capability
from harness.errors import UsageError, one_line
from harness.evaluation import visible_gpus
from harness.options import Options
from harness.process import landlock

AHEAD = 3  # Solutions under way for each builder, so that neither the builders nor a GPU wait for the other.


class Local:
    def __init__(self, options: Options, builders: int, scratch: Path) -> None:
        if options.sandbox:
            landlock.require()
        self._options, self._builders, self._scratch = options, builders, scratch
        self._gpus = [] if options.device == "cpu" else visible_gpus()
        if options.device == "cuda" and not self._gpus:
            raise UsageError("--device cuda was given, but PyTorch sees no GPU")
        self.on_gpu = bool(self._gpus)
        self._shared, self._cores = work.Shared(), threading.Semaphore(builders)
        # The free devices of each capability. Without a GPU there is one kind, None.
        self._free: dict[Capability, queue.SimpleQueue[str]] = defaultdict(queue.SimpleQueue)
        devices: list[tuple[Capability, str]] = [(gpu.capability, gpu.name) for gpu in self._gpus]
        for capability, name in devices or [(None, "")] * (1 if options.timing else builders):
            self._free[capability].put(name)
        self._counts = {capability: free.qsize() for capability, free in self._free.items()}
        self._under_way, self._choosing = Counter[Capability](), threading.Lock()

    @contextlib.contextmanager
    def _kind_of_device(self) -> Iterator[Capability]:
        """Picks the kind with the shortest queue for each device. It is picked first, since builds are for one kind."""
        with self._choosing:
            capability = min(self._counts, key=lambda each: self._under_way[each] / self._counts[each])
            self._under_way[capability] += 1
        try:
            yield capability
        finally:
            with self._choosing:
                self._under_way[capability] -= 1

    @contextlib.contextmanager
    def _device(self, capability: Capability) -> Iterator[str]:
        with contextlib.ExitStack() as stack:
            stack.callback(self._free[capability].put, name := self._free[capability].get())
            # Builds would disturb a time that is taken on the CPU.
            for _ in range(self._builders if self._options.timing and not self.on_gpu else 0):
                stack.enter_context(self._cores)
            yield name

    def _grade(self, task: Task) -> work.Outcome:
        with tempfile.TemporaryDirectory(dir=self._scratch) as scratch, self._kind_of_device() as capability:
            job = work.job_of(task, Path(scratch))
            if not self._shared.broken(task):
                with self._cores:
                    work.build(job, self._options, capability)
            with self._device(capability) as name:
                environment = {**job.environment, "CUDA_VISIBLE_DEVICES": name}
                job = replace(job, baselines=self._shared.baselines(task), environment=environment)
                return self._shared.broken(task) or self._shared.learn(task, work.judge(job, self._options))

    def grade(self, tasks: Sequence[Task]) -> Iterator[tuple[Task, work.Outcome]]:
        """Yields each task's outcome. Its threads are daemons, so their workers end when this process does."""
        pending, taking = iter(tasks), threading.Lock()
        done: queue.SimpleQueue[tuple[Task, work.Outcome]] = queue.SimpleQueue()

        def take() -> Task | None:
            with taking:
                return next(pending, None)

        def serve() -> None:
            while task := take():
                try:
                    done.put((task, self._grade(task)))
                except Exception as error:
                    done.put((task, work.Outcome(error=one_line(error))))

        for _ in range(min(AHEAD * self._builders + len(self._gpus), len(tasks))):
            threading.Thread(target=serve, daemon=True).start()
        try:
            for _ in tasks:
                yield done.get()
        finally:
            pending = iter(())
