"""Grades on this machine: every core builds, while each GPU checks a few solutions and times one."""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from harness.batch import control, work
from harness.batch.seats import MOST_ON_A_GPU, Seats, stands_in_company
from harness.batch.shared import Order
from harness.batch.work import Capability
from harness.errors import UsageError
from harness.evaluation import visible_gpus
from harness.options import Options
from harness.problem.locate import Job
from harness.process import cancellation, landlock
from harness.process.scratch import folder_in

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
        self.room = AHEAD * builders + MOST_ON_A_GPU * len(self._gpus)  # How many solutions can be under way.
        self._cores = threading.Semaphore(builders)
        each = min(MOST_ON_A_GPU, builders)
        # The devices of each capability. Without a GPU there is one kind, None.
        self._seats: dict[Capability, Seats] = {
            kind: Seats([gpu.name for gpu in self._gpus if gpu.capability == kind], each)
            for kind in (gpu.capability for gpu in self._gpus)
        } or {None: Seats([""], 1 if options.timing else builders)}
        self._under_way, self._choosing = Counter[Capability](), threading.Lock()

    @contextlib.contextmanager
    def _kind_of_device(self) -> Iterator[Capability]:
        """Picks the kind with the shortest queue for each device. It is picked first, since builds are for one kind."""
        with self._choosing:
            capability = min(self._seats, key=lambda each: self._under_way[each] / self._seats[each].devices)
            self._under_way[capability] += 1
        try:
            yield capability
        finally:
            with self._choosing:
                self._under_way[capability] -= 1

    def _judge(
        self, order: Order, job: Job, options: Options, capability: Capability, alone: bool = False
    ) -> work.Outcome:
        """A solution has its GPU alone until a correct one has shown how much memory the problem takes."""
        seats, shared, cancelled = self._seats[capability], order.shared, cancellation.current()

        def wanted() -> int:
            if cancelled.is_asked:
                return 0
            return seats.for_memory(1 if alone else shared.memory_shares.get(capability, 1)) if self.on_gpu else 1

        with seats.taken(wanted) as (name, count), contextlib.ExitStack() as stack:
            cancelled.check()
            if foregone := order.foregone():
                return foregone
            # Builds would disturb a time that is taken on the CPU.
            for _ in range(self._builders if options.timing and not self.on_gpu else 0):
                stack.enter_context(self._cores)
            environment = {**job.environment, "CUDA_VISIBLE_DEVICES": name}
            outcome = work.judge(replace(job, baselines=shared.baselines, environment=environment), options)
            if outcome.records and all(record.status == "correct" for record in outcome.records):
                shared.memory_shares[capability] = outcome.memory_share
            if not self.on_gpu or count == seats.each or stands_in_company(outcome):
                return shared.learn(outcome)
        return self._judge(order, job, options, capability, alone=True)

    def _judge_control(self, order: Order, capability: Capability) -> None:
        """Uses a GPU while a problem's first builds run, if that spares many the wait for a correct one of them."""
        with self._choosing:
            order.shared.started += 1
            pays = self.on_gpu and order.shared.started == control.LEAST_SOLUTIONS
        if pays and capability not in order.shared.memory_shares:
            with folder_in(self._scratch) as folder:
                self._judge(order, control.job_of(order.task, folder), control.options_of(self._options), capability)

    def grade(self, order: Order) -> work.Outcome:
        with folder_in(self._scratch) as scratch, self._kind_of_device() as capability:
            job = work.job_of(order.task, scratch)
            if order.has_code:
                self._judge_control(order, capability)
                with self._cores:
                    if not order.shared.broken():
                        work.build(job, self._options, capability)
            return self._judge(order, job, self._options, capability)

    def close(self) -> None:
        """Holds nothing between tasks."""
