"""Counts what the service does, for Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from harness.batch.scheduler import Scheduler
from harness.errors import UsageError
from harness.record import Record
from harness.scoring.grades import Grade
from harness.service.errors import fault_of

SECONDS = (0.01, 0.05, 0.25, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640, 1280)


class Metrics:
    """No label holds text that a client or a solution could choose, so their number is bounded."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.registry = ours = CollectorRegistry()
        ProcessCollector(registry=ours)
        self._verdicts = Counter("kernelgauge_verdicts", "Solutions that were graded", ["status"], registry=ours)
        self._faults = Counter("kernelgauge_faults", "Jobs that got no verdict", ["fault"], registry=ours)
        self.refusals = Counter("kernelgauge_refusals", "Requests that were refused", ["code"], registry=ours)
        self._seconds = Histogram("kernelgauge_job_seconds", "From submission to end", buckets=SECONDS, registry=ours)
        jobs = Gauge("kernelgauge_jobs", "Jobs that have not ended", ["state"], registry=ours)
        jobs.labels("waiting").set_function(lambda: scheduler.waiting)
        jobs.labels("running").set_function(lambda: scheduler.running)

    def count(self, result: list[Record] | UsageError, seconds: float) -> None:
        self._seconds.observe(seconds)
        if isinstance(result, UsageError):
            self._faults.labels(fault_of(result)).inc()
        else:
            self._verdicts.labels(Grade.of(result).status).inc()
