import asyncio
import inspect
from types import SimpleNamespace

import pytest

import kernelgauge
from harness import Record, TrlReward, UsageError, reward
from harness.batch.future import Future
from harness.errors import MachineFault
from harness.service import rewards
from harness.service.errors import BrokenProblem


def record(**fields):
    return Record(*"pscdlpd", **{"custom_share": 1.0} | fields)


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        ([{"speedup": 1.0}], 0.75),
        ([{"speedup": 1.0}, {"speedup": 9.0}], 0.875),
        ([{}], 0.5),
        ([{"speedup": 1e6, "flags": ["under_floor"]}], 0.5),
        ([{"speedup": 3.0, "time_confirmed": False}], 0.5),
        ([{"speedup": 3.0}, {"speedup": 3.0, "custom_share": 0.4}], 0),
        ([{"speedup": 3.0, "custom_share": 0.0}], 0),
        *[
            ([{"speedup": 3.0}, {"status": each}], 0)
            for each in ("incorrect", "build_error", "runtime_error", "timeout")
        ],
        ([{"status": "not_judged"}, {"status": "incorrect"}], 0),
        ([{"status": "not_judged"}, {"speedup": 3.0}], None),
    ],
)
def test_the_default_reward(runs, expected):
    assert reward([record(**fields) for fields in runs]) == pytest.approx(expected)


def test_kernels_whose_share_is_unknown_are_not_paid():
    with pytest.warns(UserWarning, match="require-custom"):
        assert reward([record(speedup=2.0, custom_share=None)]) == 0


class Scripted:
    """Stands for a grader. A reply names its own result, and the job of any other never ends."""

    def __init__(self):
        self.asked, self.jobs = [], []

    def submit(self, problem, reply, **keys):
        results = {"right": [record(speedup=1.0)], "": [record(status="build_error")], "refused": UsageError("token")}
        results |= {"disk": MachineFault("the disk is full"), "broken": BrokenProblem("it is broken")}
        self.asked.append((problem, reply, keys))
        self.jobs.append(job := Future())
        if reply in results:
            job.settle(results[reply])
        return job


def test_trl_gets_no_reward_for_a_fault_and_stops_at_a_refusal():
    function, state = TrlReward(grader := Scripted()), SimpleNamespace(global_step=7)
    talk = [{"role": "assistant", "content": "draft"}, {"role": "assistant", "content": [{"text": "right"}]}]
    completions = [
        [*talk, {"role": "tool", "content": "?"}],
        [{"role": "assistant", "content": None}],
        "disk",
        "broken",
    ]
    columns = {"problem": ["a", None, "c", "d"], "reference": ["A\n", "B\n", None, None], "trainer_state": state}
    with pytest.warns(UserWarning, match="no reward: (the disk is full|it is broken)"):
        assert function(prompts=[""] * 4, completions=completions, **columns) == [0.75, 0, None, None]
    assert grader.asked[:2] == [("a", "right", {"step": 7, "reference": "A\n"}), ("B\n", "", {"step": 7})]
    with pytest.raises(UsageError, match="token"):
        function(completions=["refused", "slow"], problem=["a", "a"])
    assert grader.jobs[-1].cancelled()
    with pytest.raises(UsageError, match='needs a "problem"'):
        function(completions=["right"])


def test_verl_gets_the_same_keys_for_every_reply(monkeypatch):
    monkeypatch.setattr(rewards, "_grader_at", lambda url: Scripted())

    def call(text):
        given = {"data_source": "kernels", "solution_str": text, "ground_truth": "a", "extra_info": {"num_turns": None}}
        return asyncio.run(kernelgauge.verl_reward(**given, url="", ungraded=0.25))

    assert inspect.iscoroutinefunction(kernelgauge.verl_reward)
    assert [call("right"), call("")] == [{"score": 0.75, "acc": 1, "graded": 1}, {"score": 0, "acc": 0, "graded": 1}]
    with pytest.warns(UserWarning, match="the disk is full"):
        assert call("disk") == {"score": 0.25, "acc": 0, "graded": 0}
    with pytest.raises(UsageError, match="token"):
        call("refused")
