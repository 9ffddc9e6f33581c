"""Grades many solutions, and ends with pass@k, fast_p and the geometric mean. A rerun resumes.

Exit status: 0 every solution got a verdict, good or bad; 2 bad usage, a bad line, a broken problem or a fault of
the machine.
"""

import argparse
import contextlib
import functools
import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path

from tqdm import tqdm

from harness.batch import tasks
from harness.batch.cluster import Cluster
from harness.batch.local import Local
from harness.batch.log import Log
from harness.batch.summary import Summary
from harness.batch.tasks import Task
from harness.build.cache import digest
from harness.cli import command
from harness.cli.text import printable
from harness.errors import UsageError
from harness.options import Options
from harness.problem.further_inputs import are_unchanged
from harness.problem.source import source_hash
from harness.process.scratch import scratch_folder


def _parser() -> command.Parser:
    parser = command.Parser("batch", __doc__)
    add = parser.add_argument
    add("problems", nargs="*", metavar="PROBLEM", help="a problem, or a folder of them")
    add("--solutions", type=Path, metavar="FOLDER|FILE", help="a folder, or JSON Lines (default: the problems' own)")
    add("--out", type=Path, default=Path("batch.jsonl"), metavar="FILE", help="the records (default: batch.jsonl)")
    add(
        "--jobs",
        type=int,
        default=len(os.sched_getaffinity(0)),
        metavar="N",
        help="builds at once (default: a core each)",
    )
    add("--ray", metavar="ADDRESS|local", help="run on a Ray cluster")
    add("--json", action="store_true", help="print the summary as JSON")
    command.add_options(parser)
    return parser


def _find(arguments: argparse.Namespace, spool: Path, report: Callable[[object], None]) -> list[Task]:
    problems, source = tasks.find_problems(arguments.problems), arguments.solutions
    if not problems and (source is None or source.is_dir()):
        raise UsageError("name the problems, or give --solutions a JSON Lines file that holds their references")
    if source is None:
        found = tasks.own_solutions(problems)
    elif source.is_dir():
        found, strays = tasks.in_folder(source, problems)
        if strays:
            command.note(f"note: {len(strays)} file(s) match none of the problems given, such as {strays[0]}")
    elif not source.exists() or source.suffix == ".py":
        raise UsageError(
            f"--solutions {source} " + ("is not a folder or JSON Lines" if source.exists() else "does not exist")
        )
    else:
        found = []
        for item in tasks.in_lines(source, problems, spool):
            found.append(item) if isinstance(item, Task) else report(item)
    if not found:
        raise UsageError("there is no solution to grade" + " (--solutions names them)" * (source is None))
    return sorted(found, key=lambda task: task.reference)


def _run(argv: Sequence[str] | None, stack: contextlib.ExitStack) -> int:
    arguments = _parser().parse_args(argv)
    options, errors = command.options_of(arguments), command.Errors()
    if arguments.jobs < 1:
        raise UsageError(f"--jobs must be at least 1, but is {arguments.jobs}")

    scratch = stack.enter_context(scratch_folder())
    progress = stack.enter_context(contextlib.closing(command.ProgressLine()))
    found = _find(arguments, scratch / "sources", errors.report)
    log = stack.enter_context(contextlib.closing(Log(arguments.out)))
    stdout = sys.stdout
    stack.enter_context(contextlib.redirect_stdout(sys.stderr))  # Ray prints its warnings.
    grader: Local | Cluster
    if arguments.ray:
        grader = stack.enter_context(contextlib.closing(Cluster(options, arguments.ray, arguments.jobs, scratch)))
    else:
        grader = Local(options, arguments.jobs, scratch)

    # Defaults are left out, so that a new option does not change old keys.
    changed = {name: value for name, value in asdict(options).items() if value != getattr(Options, name)}
    settings, reference_hash = [changed, grader.on_gpu], functools.cache(source_hash)
    keys = {t: digest(t.problem, t.name, reference_hash(t.reference), source_hash(t.solution), settings) for t in found}
    left, summary = {key: task for task, key in keys.items()}, Summary()
    for key, records in log.finished():
        if key in left and all(are_unchanged(record.batch_inputs, left[key].solution) for record in records):
            summary.add(left.pop(key), records)
    resumed, began, ungraded = summary.statuses.total(), time.monotonic(), 0
    if resumed:
        command.note(f"{resumed} of {len(keys)} solution(s) are in {arguments.out} already")
    progress.show(f"{resumed}/{len(keys)} graded")
    try:
        for task, outcome in grader.grade(list(left.values())):
            if outcome.error:
                ungraded += 1
                errors.report(f"{task.problem}{'' if outcome.broken else f', {task.name}'}: {outcome.error}")
                continue
            log.append(keys[task], outcome.records)
            summary.add(task, outcome.records)
            done, minutes = summary.statuses.total(), (time.monotonic() - began) / 60
            rate = f"{(done - resumed) / minutes:.1f} a minute"
            progress.show(f"{done}/{len(keys)} graded, {summary.statuses['correct']} correct, {rate}")
    except KeyboardInterrupt:
        command.note(f"stopped: {arguments.out} keeps what was graded, and the same command resumes")
        raise
    if arguments.json:
        tqdm.write(json.dumps(summary.figures() | {"ungraded": ungraded}), stdout)
    else:
        missing = f"\n{ungraded} more could not be graded, and a rerun tries them again." * bool(ungraded)
        tqdm.write(f"{summary.text()}{missing}\nThe records are in {printable(arguments.out)}.", stdout)
    return 2 if errors else 0


def main(argv: Sequence[str] | None = None) -> int:
    with contextlib.ExitStack() as stack:
        return command.run(lambda: _run(argv, stack))


if __name__ == "__main__":
    sys.exit(main())
