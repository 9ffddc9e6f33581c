import dataclasses
import json
import shutil
import tomllib

import pytest

from benchmarks import tune
from benchmarks.tune import fitting
from benchmarks.tune.rows import key_of
from harness.problem.locate import ROOT
from solutions.ops.families import FAMILIES
from solutions.runtime import RATES, Rates, rates
from solutions.runtime.planner import Choice

STORED = ROOT / "benchmarks/timings"
ROWS = [json.loads(line) for path in sorted(STORED.iterdir()) for line in path.read_text().splitlines()]


@pytest.fixture
def times(tmp_path):
    """The stored times of the pooling layers, which are quick to plan."""
    lines = (STORED / "nvidia-h200.jsonl").read_text().splitlines()
    (path := tmp_path / "times.jsonl").write_text("".join(f"{line}\n" for line in lines if "pool_small_head" in line))
    return path


def test_stored_times_still_name_the_planners_offers(times):
    stored = [json.loads(line)["times"].values() for line in times.read_text().splitlines()]
    assert [len(group) for group in fitting.groups_of(times)] == [sum(map(len, each)) for each in stored] != []


@pytest.mark.parametrize("family", sorted({key.split()[0] for row in ROWS for key in row["times"]}))
def test_every_family_finds_stored_times(family, tmp_path):
    """A family whose offers have all lost their names would drop out of a fit unnoticed."""
    own = (row | {"times": {k: ms for k, ms in row["times"].items() if k.split()[0] == family}} for row in ROWS)
    (path := tmp_path / "times.jsonl").write_text("\n".join(map(json.dumps, own)))
    assert any(fitting.groups_of(path))


def test_a_new_option_changes_a_name_only_where_it_is_set():
    def named(*options, **values):
        kind = dataclasses.make_dataclass("Offer", [("tile", int), *options], namespace={"variants": lambda o: [o]})
        return key_of(Choice(0, FAMILIES[0], kind(**values), (None, None)))

    option = "skip", int, 1
    assert named(tile=4) == named(option, tile=4)
    assert len({named(tile=4), named(tile=8), named(option, tile=4, skip=2)}) == 3


def test_a_fit_finds_a_planted_rate_and_rewrites_only_that(times, tmp_path, monkeypatch):
    planted = RATES | {"runs": Rates(**vars(RATES["runs"]) | {"latency": 9000})}
    groups = [[timed._replace(ms=timed.estimated_ms(planted)) for timed in group] for group in fitting.groups_of(times)]
    before = rates.PATH.read_text()
    monkeypatch.setattr(fitting, "groups_of", lambda path: groups)
    monkeypatch.setattr(rates, "PATH", shutil.copy(rates.PATH, tmp_path) and tmp_path / "rates.toml")
    tune.main([str(times), "--fit", "--rates", "runs.latency", "--write"])
    after = rates.PATH.read_text()
    assert tomllib.loads(after)["runs"]["latency"] == pytest.approx(9000, rel=0.05)
    assert sum(old != new for old, new in zip(before.splitlines(), after.splitlines(), strict=True)) == 1


def test_a_file_of_other_lines_is_named(tmp_path):
    (path := tmp_path / "times.jsonl").write_text("[1, 2]\n")
    with pytest.raises(SystemExit, match=r"line 1 of .* holds no times"):
        tune.main([str(path), "--fit"])
