import pytest

from harness.record import Record


@pytest.fixture
def records_of():
    """Makes a batch's records from each problem's results: a speed-up, a status, or a dict of fields."""

    def records_of(results, **shared):
        records = []
        for problem, each in results.items():
            for index, result in enumerate(each):
                if isinstance(result, str):
                    result = {"status": result, "reason": f"some_{result}"}
                elif not isinstance(result, dict):
                    result = {"speedup": result, "speedup_ci": [result * 0.9, result * 1.1], "time_ms": 1 / result}
                batch = {"batch_key": f"{problem} {index}", "batch_records": 1}
                records.append(Record(problem, f"s{index}", *"cdlpd", **batch | shared | result))
        return records

    return records_of
