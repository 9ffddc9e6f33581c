import pytest

from harness.errors import UsageError


class Replay:
    """pytest-benchmark's clock. Each call that it times moves this on by one of the harness's times."""

    now = 0.0

    @classmethod
    def device_time(cls):
        return cls.now

    @classmethod
    def rounds(cls, milliseconds):
        times = iter(milliseconds)

        def call():
            cls.now += next(times, 0.0) / 1e3

        cls.now = 0.0
        return call


@pytest.mark.benchmark(timer=Replay.device_time)
def test_entry(row, evaluation, benchmark):
    if isinstance(row, UsageError):
        pytest.fail(str(row), pytrace=False)
    record, samples = evaluation(row)
    if row.baseline:
        times = samples and samples.baselines.get(row.baseline)
    else:
        assert record.status in ("correct", "not_judged"), f"{record.status} ({record.reason}): {record.message}"
        times = samples and samples.solution
        benchmark.extra_info.update(record.to_dict())
    if not times:
        pytest.skip("not timed" if row.baseline else f"{record.status}: {record.message}")
    benchmark.group = f"{row.group} on {record.device}"
    benchmark.pedantic(Replay.rounds(times), rounds=len(times))
