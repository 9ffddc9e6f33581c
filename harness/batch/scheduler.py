"""Queues tasks, and starts each as soon as this machine or a cluster has room for it."""

import itertools
import os
import queue
import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from pathlib import Path

from harness.batch.cluster import Cluster
from harness.batch.future import Future
from harness.batch.local import Local
from harness.batch.shared import Order, Problems
from harness.batch.tasks import Task
from harness.batch.work import Outcome
from harness.errors import UsageError, one_line
from harness.options import Options
from harness.process import cancellation


class Scheduler:
    """Each task under way has a thread. These are daemons, so their workers end when this process does."""

    def __init__(self, options: Options, jobs: int | None, ray: str | None, scratch: Path) -> None:
        jobs = len(os.sched_getaffinity(0)) if jobs is None else jobs
        if not isinstance(jobs, int) or jobs < 1:
            raise UsageError(f"jobs must be an integer of at least 1, but is {jobs!r}")
        self._machines = Cluster(options, ray, jobs, scratch) if ray else Local(options, jobs, scratch)
        self.options, self.on_gpu = options, self._machines.on_gpu
        self._problems, self._lock, self._is_closed = Problems(), threading.Lock(), False
        self._waiting = OrderedDict[Future[Outcome], Order]()
        self._running: dict[Future[Outcome], threading.Thread] = {}

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def running(self) -> int:
        return len(self._running)

    def submit(self, task: Task) -> Future[Outcome]:
        """Whatever goes wrong is in the outcome. A task whose outcome is known already does not join the queue."""
        future = Future[Outcome]()
        try:
            order = Order(task, self._problems.of(task), self.options.kernelbench)
            outcome = order.foregone()
        except Exception as error:  # Whatever its files bring about, the other tasks are graded.
            outcome = Outcome(error=one_line(error))
        if outcome:
            future.settle(outcome)
            return future
        with self._lock:
            if self._is_closed:
                raise UsageError("the grader is closed")
            self._waiting[future] = order
            future.on_cancel(lambda: self._withdraw(future))
            self._fill()
        return future

    def _withdraw(self, future: Future[Outcome]) -> None:
        with self._lock:
            self._waiting.pop(future, None)

    def _fill(self) -> None:
        while self._waiting and len(self._running) < self._machines.room:
            future, order = self._waiting.popitem(last=False)
            self._running[future] = threading.Thread(target=self._run, args=(future, order), daemon=True)
            self._running[future].start()

    def _run(self, future: Future[Outcome], order: Order) -> None:
        cancellation.adopt(cancelled := cancellation.Cancellation())
        future.on_cancel(cancelled.ask)
        try:
            outcome = order.foregone() or self._machines.grade(order)
        except Exception as error:
            outcome = Outcome(error=one_line(error))
        future.settle(outcome)
        with self._lock:
            del self._running[future]
            self._fill()

    def grade(self, tasks: Iterable[Task]) -> Iterator[tuple[Task, Outcome]]:
        """Yields each task's outcome as it comes. It reads only as far ahead as keeps the machines busy."""
        pending, submitted = iter(tasks), dict[object, Task]()
        done = queue.SimpleQueue[Future[Outcome]]()
        while True:
            for task in itertools.islice(pending, max(2 * self._machines.room - len(submitted), 0)):
                submitted[future := self.submit(task)] = task
                future.add_done_callback(done.put)  # type: ignore[arg-type]
            if not submitted:
                return
            yield submitted.pop(future := done.get()), future.result()

    def close(self) -> None:
        """Cancels all that has no outcome, and waits until its workers are gone."""
        with self._lock:
            self._is_closed, waiting, running = True, list(self._waiting), dict(self._running)
            self._waiting.clear()
        for future in (*waiting, *running):
            future.cancel()
        for thread in set(running.values()) - {threading.current_thread()}:
            thread.join()
        self._machines.close()
