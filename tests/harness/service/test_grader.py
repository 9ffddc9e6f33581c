import asyncio
import concurrent.futures
import os
import socket
import tempfile
import threading
from dataclasses import replace

import psutil
import pytest

from harness import Grader, UsageError
from harness.batch import work
from harness.errors import MachineFault
from harness.process.worker import Server
from harness.report import runs
from harness.service.errors import BrokenProblem

QUICK = {"device": "cpu", "timing": False, "stress": False}


@pytest.fixture
def waiting(reply, tmp_path, until):
    """Returns a reply that waits while the file `hold` is there, and a function that gives its next process."""
    (tmp_path / "hold").touch()
    text = reply(
        f"folder = pathlib.Path({str(tmp_path)!r})",
        "while not x.is_meta and (folder / 'hold').exists():",
        "    (folder / f'{os.getpid()}.pid').touch(), time.sleep(0.05)",
        "return x + x",
    )
    seen = set()

    def reached():
        (pid,) = until(lambda: {int(path.stem) for path in tmp_path.glob("*.pid")} - seen)
        seen.add(pid)
        return psutil.Process(pid)

    return text, reached


def test_replies_are_confined_text_and_a_report_reads_their_verdicts(reference, reply, write, tmp_path):
    path = write("right.py", reference, "ModelNew = Model")
    replies = [reply("return x + x"), reply(f"open({str(tmp_path / 'mark')!r}, 'w')", "return x + x"), str(path)]

    async def awaited():
        return await grader.submit(reference, {"solution.py": "from helper import *", "helper.py": path.read_text()})

    with Grader(write("double.py", reference), out=tmp_path / "out", **QUICK) as grader:
        reasons = [record.reason for (record,) in grader.map("double", replies, model="m")]
        assert reasons[:2] == ["ok", "exception"] and reasons[2] != "ok" and not (tmp_path / "mark").exists()
        assert [record.status for record in asyncio.run(awaited())] == ["correct"]
    assert sorted(each.extra.get("model", "") for each in runs.read(tmp_path / "out", None)) == ["", "m", "m", "m"]
    with pytest.raises(UsageError, match="closed"):
        grader.submit("double", "")


def test_baselines_are_timed_once_and_again_when_the_problem_changes(reference, reply, write):
    with Grader(device="cpu", stress=False, timing_seconds=0.05) as grader:
        first, second = (grader.submit(reference, reply("return x + x")).result()[0] for _ in range(2))
        (third,) = grader.submit(f"{reference}# edited", reply("return x + x")).result()
    assert first.eager_ms == second.eager_ms and "shared_baselines" in second.flags
    assert "shared_baselines" not in first.flags + third.flags


def test_a_reply_with_no_code_gets_the_judges_records_without_a_judge(reference, monkeypatch):
    with Grader(kernelbench=True, backward=True, seed=1, **QUICK) as grader:
        judged = grader.submit(reference, "I cannot.", id="a").result()
        monkeypatch.setattr(work, "judge", None)
        again, other = (grader.submit(reference, text, id="a") for text in ("I cannot.", "Nor can I."))
    assert [record.reason for record in judged] == ["no_code"] * 2
    assert [replace(each, date=None) for each in again.result()] == [replace(each, date=None) for each in judged]
    assert other.result()[0].source_hash != judged[0].source_hash


def test_cancelling_ends_a_running_solution_and_frees_its_place(reference, reply, waiting, tmp_path, monkeypatch):
    text, reached = waiting
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    with Grader(jobs=1, sandbox=False, out=tmp_path / "out", **QUICK) as grader:
        running = grader.submit(reference, text)
        runner = reached()
        others = [grader.submit(reference, text) for _ in range(5)]
        last = grader.submit(reference, reply("return x"))
        assert all(job.cancel() for job in (*others, running))
        assert len(concurrent.futures.wait([running, *others], timeout=0).done) == 6
        assert last.result(timeout=240)[0].reason == "mismatch" and not last.cancel()
        assert not psutil.wait_procs([runner], timeout=240)[1]
        assert not [folder for folder, _, names in os.walk(temporary) if "solution.py" in names]
        unfinished = grader.submit(reference, text)
        runner = reached()
    assert unfinished.cancelled() and not psutil.wait_procs([runner], timeout=240)[1]
    assert len(runs.read(tmp_path / "out", None)) == 1 and not list(temporary.glob("kernelgauge*"))


def test_a_worker_that_is_killed_is_not_the_solutions_fault_unless_it_always_is(reference, reply, waiting, tmp_path):
    text, reached = waiting
    with Grader(sandbox=False, **QUICK) as grader:
        job = grader.submit(reference, text)
        reached().kill()
        keeper = (runner := reached()).parent()
        keepers = [each for each in keeper.parent().children() if each != keeper]
        judges = [judge for each in keepers for judge in each.children()]
        assert judges
        for judge in judges:
            judge.kill()
        assert reached() != runner
        (tmp_path / "hold").unlink()
        assert job.result()[0].status == "correct"
        assert grader.submit(reference, reply("os.kill(os.getpid(), 9)")).result()[0].reason == "crashed"


def test_a_server_that_dies_at_each_start_is_the_machines_fault_and_not_the_problems(reference, monkeypatch):
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)

    def drop_requests():
        while descriptors := socket.recv_fds(theirs, 16, 4)[1]:
            for number in descriptors:
                os.close(number)

    (dropping := threading.Thread(target=drop_requests)).start()
    with Grader(**QUICK) as grader, theirs:
        with ours, monkeypatch.context() as patched:
            patched.setattr(Server, "connection", lambda: ours)
            for _ in range(4):
                with pytest.raises(MachineFault, match="was killed or could not start"):
                    grader.submit(reference, "I cannot.").result()
        dropping.join()
        assert grader.submit(reference, "I cannot.").result()[0].reason == "no_code"


def test_a_solution_that_hangs_or_crashes_costs_only_itself(reference, reply):
    hangs, crashes = reply("while not x.is_meta: time.sleep(1)"), reply("__import__('ctypes').string_at(0)")
    with Grader(jobs=2, **QUICK) as grader:
        hanging = grader.submit(reference, hangs)
        reasons = [record.reason for (record,) in grader.map(reference, [crashes, reply("return x + x")])]
        assert reasons == ["crashed", "ok"] and not hanging.done()


def test_a_broken_problem_raises_and_works_once_it_is_mended(reference, write, tmp_path):
    with Grader(out=tmp_path / "out", **QUICK) as grader:
        for _ in range(4):
            with pytest.raises(BrokenProblem, match="ZeroDivisionError"):
                grader.submit(write("p.py", "1 / 0"), "I cannot.", id="a").result()
        assert not (tmp_path / "out").read_text()
        assert grader.submit(write("p.py", reference), "I cannot.", id="a").result()[0].reason == "no_code"


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda grader, path: grader.submit("double", path), "a reply must be text"),
        (lambda grader, path: grader.submit("triple", ""), "'triple' is not among those given"),
        (lambda grader, path: grader.submit(7, ""), "must be a name, a path or source text"),
        (lambda grader, path: grader.submit("double", "", when=path), "must fit in JSON"),
        (lambda grader, path: grader.submit("double", {"../a.py": ""}), "inside the solution's folder"),
        (lambda grader, path: grader.submit("double", " " * (16 << 20)), "which is the limit"),
        (lambda grader, path: grader.map(["double"], ["", ""]), "1 problem.* for 2 replies"),
        (lambda grader, path: grader.map("double", "text"), "a list of replies"),
        (lambda grader, path: Grader(jobs=0), "at least 1"),
        (lambda grader, path: Grader(ncu=True), "outside the sandbox"),
        (lambda grader, path: Grader(url="localhost:1"), "must start with http|needs aiohttp"),
        (lambda grader, path: Grader(colour=1), "unknown option"),
        (lambda grader, path: Grader(url="http://localhost", timing=False), "timing cannot go with url"),
    ],
)
def test_a_bad_request_is_refused_at_once(call, words, reference, write):
    with Grader(path := write("double.py", reference), **QUICK) as grader, pytest.raises(UsageError, match=words):
        call(grader, path)
