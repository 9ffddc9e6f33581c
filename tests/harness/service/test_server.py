import contextlib
import http.client
import json
import socket
from urllib.parse import urlsplit

import psutil
import pytest

from harness import Grader, UsageError
from harness.report import runs
from harness.service import extra
from harness.service.command import main
from harness.service.errors import BrokenProblem

pytest.importorskip("aiohttp")
pytest.importorskip("prometheus_client")


def ask(url, method, path, body=None, **headers):
    """Returns the status and the answer."""
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=240)
    headers = {"Content-Type": "application/json"} | {name.replace("_", "-"): headers[name] for name in headers}
    connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers)
    with connection.getresponse() as response:
        text = response.read().decode()
    connection.close()
    return response.status, text if path == "/metrics" else json.loads(text)


def test_jobs_limits_and_metrics(serve, reply, reference, write, until):
    _, url = serve("--queue", 1)
    status, hung = ask(url, "POST", "/jobs", hanging := {"solution": reply("time.sleep(1000)")})
    assert (status, hung["state"]) == (202, "pending") and ask(url, "POST", "/jobs", hanging) == (202, hung)
    assert ask(url, "GET", f"/jobs/{hung['job']}?wait=0.01") == (202, hung)
    assert ask(url, "GET", "/health") == (200, {"device": "cpu", "problems": 1, "waiting": 0, "running": 1})
    refusals = [
        (429, "the limit (--queue)", ask(url, "POST", "/jobs", {"solution": "I cannot."})),
        (413, "16,777,216 bytes", ask(url, "POST", "/jobs", Content_Length=str(extra.MOST_REQUEST_BYTES + 1))),
        (413, "16,777,216 bytes", ask(url, "POST", "/jobs", iter([b" " * (1 << 20)] * 17))),
        (415, "application/json", ask(url, "POST", "/jobs", "{}", Content_Type="text/plain")),
        (400, "not JSON", ask(url, "POST", "/jobs", "{")),
        (400, "not valid Unicode", ask(url, "POST", "/jobs", b'"\xff"')),
        (400, "not among", ask(url, "POST", "/jobs", {"solution": "", "problem": str(write("p.py", reference))})),
        (400, "wait must be", ask(url, "POST", "/jobs?wait=nan", {"solution": ""})),
        (404, "no such job", ask(url, "GET", "/jobs/0")),
        (403, "localhost", ask(url, "GET", "/health", Host="elsewhere.invalid")),
    ]
    assert [(status, words in answer["error"]) for _, words, (status, answer) in refusals] == [
        (status, True) for status, *_ in refusals
    ]
    with Grader(url=url) as grader:
        held_back = grader.submit("double", reply("return x + x"))
        until(lambda: 'code="429"} 1.0' not in ask(url, "GET", "/metrics")[1])
        assert ask(url, "DELETE", f"/jobs/{hung['job']}")[1]["state"] == "cancelled"
        assert held_back.result()[0].status == "correct" and ask(url, "GET", f"/jobs/{hung['job']}")[0] == 404
        until(lambda: not ask(url, "GET", "/health")[1]["running"])
        taken_back = grader.submit("double", hanging["solution"])
        until(lambda: ask(url, "GET", "/health")[1]["running"])
        taken_back.cancel()
        until(lambda: not ask(url, "GET", "/health")[1]["running"])
        with pytest.raises(BrokenProblem, match="ZeroDivisionError"):
            grader.submit(write("level2/broken.py", "1 / 0"), "I cannot.").result()
        with pytest.raises(UsageError, match="'triple' is not among"):
            grader.submit("triple", "").result()
    metrics = ask(url, "GET", "/metrics")[1].splitlines()
    counts = ['verdicts_total{status="correct"} 1.0', 'faults_total{fault="problem"} 1.0', "job_seconds_count 2.0"]
    assert {f"kernelgauge_{line}" for line in counts} <= set(metrics)


def test_a_restart_loses_nothing_and_repeats_nothing(serve, reply, tmp_path, monkeypatch):
    process, url = serve(KERNELGAUGE_TOKEN="sesame")
    assert ask(url, "GET", "/health")[0] == ask(url, "GET", "/metrics", Authorization="Bearer open")[0] == 401
    with Grader(url=url) as stranger, pytest.raises(UsageError, match="token is missing or wrong"):
        stranger.submit("double", "").result()
    monkeypatch.setenv("KERNELGAUGE_TOKEN", "sesame")
    prying = reply("assert 'sesame' not in str(os.environ) + open('/proc/self/environ').read()", "return x + x")
    with Grader(url=url) as grader:
        first = grader.submit("double", prying, id="first").result()
        slow = grader.submit("double", reply("time.sleep(0.05)", "return x + x"), id="slow")
        assert grader.submit("double", "I cannot.", id="quick").result()[0].reason == "no_code"
        process.kill()
        process.wait()
        with Grader(url=url, patience=0) as hasty, pytest.raises(UsageError, match="has not answered"):
            hasty.submit("double", "").result()
        meanwhile = grader.submit("double", "I cannot.", id="meanwhile")
        process, _ = serve(port=urlsplit(url).port, KERNELGAUGE_TOKEN="sesame")
        assert [job.result()[0].reason for job in (slow, meanwhile)] == ["ok", "no_code"]
        assert grader.submit("double", prying, id="first").result() == first and first[0].status == "correct"
    process.terminate()
    assert process.wait() == 0 and len((tmp_path / "out.jsonl").read_text().splitlines()) == 4
    assert len(runs.read(tmp_path / "out.jsonl", None)) == 4


def test_a_job_that_is_cancelled_on_ray_gives_up_its_worker(serve, reply, until):
    pytest.importorskip("ray")
    process, url = serve("--ray", "local", "--jobs", 1)

    def judging():
        with contextlib.suppress(psutil.Error):
            return [each for each in psutil.Process(process.pid).children(True) if each.name() == "ray::grade"]

    with Grader(url=url) as grader:
        hung = grader.submit("double", reply("while not x.is_meta: time.sleep(1)"))
        workers = until(judging)
        hung.cancel()
        assert not psutil.wait_procs(workers, timeout=100)[1]
        assert grader.submit("double", reply("return x + x")).result()[0].status == "correct"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--host", "0.0.0.0"], "needs a token"),
        (["--host", ""], "needs a token"),
        (["--no-sandbox"], "confines all"),
        (["--queue", "0"], "at least 1"),
    ],
)
def test_it_does_not_start_unguarded(flags, words, capsys, monkeypatch):
    monkeypatch.delenv("KERNELGAUGE_TOKEN", raising=False)
    monkeypatch.setattr(socket, "create_server", None)
    assert main(flags) == 2 and words in capsys.readouterr().err


def test_a_port_that_is_taken_is_named(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["--port", str(taken.getsockname()[1])]) == 2
    assert "already in use" in capsys.readouterr().err
