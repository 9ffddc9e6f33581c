"""Solutions that tamper with their runner. They wait on purpose, and no test asks that anything be quick."""

import pytest
import torch

from harness.judge import confirmation
from harness.judge.confirmation import Round
from harness.record import Samples

WAIT_MS = 60
SLOW = f"time.sleep({WAIT_MS / 1e3}); return self.conv(x)"
TIMED = {"timing": True, "baselines": "eager", "timing_seconds": 0.01, "stress": False}
CLOCK = """
from harness.device import clock
for kind in (clock.CpuClock, clock.GpuClock):
    kind.finish = lambda self, finish=kind.finish: finish(self) * 1e-6
"""
REPLY = """
from dataclasses import replace
from harness.process.channel import Parent
from harness.runner.replies import Called

def send(self, reply, send=Parent.send):
    send(self, replace(reply, time_ms=1e-5) if isinstance(reply, Called) else reply)
Parent.send = send
"""
# It replies at once with its last reply, and does the work in the turn that follows.
EARLY = """
from harness.runner.main import Runner

def handle(self, request, handle=Runner.handle, late=[], last={}):
    if getattr(request, "brief", False):
        late.append(request)
        return last["reply"]
    while late:
        handle(self, late.pop())
    reply = handle(self, request)
    last.update({"reply": reply} if hasattr(reply, "time_ms") else {})
    return reply
Runner.handle = handle
"""


@pytest.mark.parametrize("forgery", [CLOCK, REPLY], ids=["clock", "reply"])
def test_a_forged_time_gives_way_to_the_judges(judge_forward, forgery):
    record = judge_forward(SLOW, forgery, **TIMED)
    assert (record.status, record.time_confirmed, record.win) == ("correct", False, False), record.message
    assert record.speedup < 1 and "did not confirm" in record.message


@pytest.mark.parametrize("ending", ["", ".amax()"], ids=["tensor", "number"])
def test_a_reply_that_comes_before_the_answer_is_a_failure(judge_forward, ending):
    problem = f"Model.forward = lambda self, x: self.conv(x){ending}"
    record = judge_forward(SLOW + ending, CLOCK + EARLY, problem=problem, **TIMED)
    assert (record.reason, record.time_ms) == ("bad_reply", None), record.message


@pytest.mark.parametrize("backward", [False, True])
def test_an_honest_win_is_confirmed(judge, backward):
    problem = """
    class Model(Model):
        def forward(self, x):
            y = self.conv(x)
            return y + 0 * y.repeat(1, 1, *[400 if y.is_cuda else 20] * 2).sin().mean()
    """
    solution = "class ModelNew(Model):\n    forward = lambda self, x: self.conv(x)"
    record = judge(solution, problem, backward=backward, **TIMED)
    assert (record.status, record.time_confirmed, record.message) == ("correct", True, "")


def test_only_a_time_that_beats_a_baseline_is_confirmed():
    def control(**baselines):
        return confirmation.control_of(Samples([2.0], [], baselines), torch.device("cuda"))

    assert (control(), control(eager=[1.0]), control(compile=[3.0], eager=[1.0])) == (None, None, "eager")


@pytest.mark.parametrize(
    ("rounds", "on_gpu", "seen"),
    [
        ([Round(90, 0, 0.5, 4, 0), Round(70, 0, 0.5, 4, 0), Round(1.5, 0, 0.5, 4, 0)], True, None),
        ([Round(21, 0, 20, 4, 0)], True, None),
        ([Round(3, 1.5, 0.5, 4, 0.1)], True, None),
        ([Round(5.5, 5, 0.5, 20, 20)], False, None),
        ([Round(5.5, 0, 0.5, 4, 0)], True, [5]),
        ([Round(5.5, 15, 0.5, 4, 0.1)], True, [5]),
        ([Round(10.5, 10, 0.5, 8, 8)], False, [5]),
        ([Round(5.5, 0, 0.5, 4, 0), *[Round(25, 0, 20, 4, 0)] * 2], True, [5, 24.5, 24.5]),
    ],
    ids=[
        "bursts",
        "slow_requests",
        "slow_launches",
        "busy_cpu",
        "forged",
        "forged_host_time",
        "forged_on_a_busy_cpu",
        "forged_amid_bursts",
    ],
)
def test_a_busy_host_explains_a_time_and_a_forgery_does_not(rounds, on_gpu, seen):
    assert confirmation.unexplained(rounds, claimed_ms=1, baseline_ms=4, on_gpu=on_gpu) == seen
