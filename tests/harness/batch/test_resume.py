import contextlib
import json

from harness.batch import resume
from harness.batch.lines import in_lines
from harness.batch.log import Log
from harness.options import Options
from harness.record import Record
from harness.report import runs


def test_a_report_reads_what_the_last_batch_counted(write, tmp_path):
    problems, out = {"p": write("p.py", "")}, tmp_path / "out.jsonl"

    def batch(code, **extra):
        """Says whether the line had to be graded. Its record has its code as the message."""
        (task,) = in_lines(write("in.jsonl", json.dumps({"solution": code, **extra})), problems, tmp_path / "spool")
        (key,) = resume.keys_of([task], Options(), on_gpu=False).values()
        with contextlib.closing(Log(out)) as log:
            if fresh := key not in resume.graded(log, {key: task}):
                log.append(key, task.labelled([Record(*"pscdlpd", message=code)]))
        (solution,) = runs.read(out, level=None)
        assert (solution.records[0].message, solution.extra) == (code, extra)
        return fresh

    assert [batch("a"), batch("b"), batch("a"), batch("a", turn=1), batch("a", turn=1)] == [True, True, *[False] * 3]
    assert len(out.read_text().splitlines()) == 4
