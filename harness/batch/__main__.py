"""Grades many solutions, and ends with pass@k, fast_p and the geometric mean. A rerun resumes.

Exit status: 0 every solution got a verdict, good or bad; 2 bad usage, a bad line, a broken problem or a fault of
the machine.
"""

import contextlib
import json
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from tqdm import tqdm

from harness.batch import missing, resume, tasks
from harness.batch.folder import in_folder
from harness.batch.lines import in_lines
from harness.batch.log import Log
from harness.batch.scheduler import Scheduler
from harness.batch.tasks import Task
from harness.cli import command
from harness.cli.text import printable
from harness.errors import UsageError
from harness.process.scratch import scratch_folder
from harness.scoring.grades import Grade
from harness.scoring.results import identity_of
from harness.scoring.summary import Summary


def _parser() -> command.Parser:
    parser = command.Parser("batch", __doc__)
    add = parser.add_argument
    add("problems", nargs="*", metavar="PROBLEM", help="a problem, a folder of them, or a clone of KernelBench")
    add("--solutions", type=Path, metavar="FOLDER|FILE", help="a folder, or JSON Lines (default: the problems' own)")
    add("--out", type=Path, default=Path("batch.jsonl"), metavar="FILE", help="the records (default: batch.jsonl)")
    command.add_machines(parser)
    add("--json", action="store_true", help="print the summary as JSON")
    command.add_options(parser)
    return parser


def _find(source: Path | None, problems: dict[str, Path], spool: Path, report: Callable[[object], None]) -> list[Task]:
    if not problems and (source is None or source.is_dir()):
        raise UsageError("name the problems, or give --solutions a JSON Lines file that holds their references")
    if source is None:
        found = tasks.own_solutions(problems)
    elif source.is_dir():
        found, strays = in_folder(source, problems, spool, report)
        if strays:
            command.note(f"note: {len(strays)} file(s) match none of the problems given, such as {strays[0]}")
    elif not source.exists() or source.suffix.lower() == ".py":
        raise UsageError(
            f"--solutions {source} " + ("is not a folder or JSON Lines" if source.exists() else "does not exist")
        )
    else:
        found = []
        for item in in_lines(source, problems, spool):
            found.append(item) if isinstance(item, Task) else report(item)
    if not found:
        raise UsageError("there is no solution to grade" + " (--solutions names them)" * (source is None))
    return sorted(tasks.told_apart(found), key=lambda task: task.reference)


def _run(argv: Sequence[str] | None, stack: contextlib.ExitStack) -> int:
    arguments = _parser().parse_args(argv)
    options, errors = command.options_of(arguments), command.Errors()
    scratch = stack.enter_context(scratch_folder())
    progress = stack.enter_context(contextlib.closing(command.ProgressLine()))
    problems = tasks.find_problems(arguments.problems)
    found = _find(arguments.solutions, problems, scratch / "sources", errors.report)
    log = stack.enter_context(contextlib.closing(Log(arguments.out)))
    stdout = sys.stdout
    stack.enter_context(contextlib.redirect_stdout(sys.stderr))  # Ray prints its warnings.
    confined = replace(options, sandbox=True) if arguments.solutions and options.sandbox is None else options
    grader = stack.enter_context(contextlib.closing(Scheduler(confined, arguments.jobs, arguments.ray, scratch)))

    keys = resume.keys_of(found, confined, grader.on_gpu)
    # Unless a flag says whether to confine them, a verdict holds from a run that did or from one that did not.
    known = {key: task for each in (keys, resume.keys_of(found, options, grader.on_gpu)) for task, key in each.items()}
    grades = {known[key]: grade for key, grade in resume.graded(log, known).items()}
    unattempted = missing.enter(problems, found, log) if options.kernelbench else []
    covers = resume.covering(problems, found)

    def count_only(counted: Iterable[Task]) -> tuple[int, int]:
        return resume.withdraw(log, {*(task.identity for task in counted), *map(identity_of, unattempted)}, covers)

    gone, others = count_only(found)
    if gone:
        command.note(f"note: {gone} verdict(s) in {arguments.out} are for solutions that are gone, and count no more")
    if others:
        command.note(f"note: {arguments.out} also has {others} verdict(s) on other problems, which a report includes")
    resumed, correct, began = len(grades), sum(grade.correct for grade in grades.values()), time.monotonic()
    if resumed:
        command.note(f"{resumed} of {len(keys)} solution(s) are in {arguments.out} already")
    progress.show(f"{resumed}/{len(keys)} graded")
    ungraded = 0
    try:
        for task, outcome in grader.grade([task for task in keys if task not in grades]):
            if outcome.error:
                ungraded += 1
                errors.report(f"{task.problem}{'' if outcome.broken else f', {task.name}'}: {outcome.error}")
                continue
            log.append(keys[task], records := task.labelled(outcome.records))
            grades[task] = Grade.of(records)
            correct += grades[task].correct
            rate = (len(grades) - resumed) / (time.monotonic() - began) * 60
            progress.show(f"{len(grades)}/{len(keys)} graded, {correct} correct, {rate:.1f} a minute")
    except KeyboardInterrupt:
        command.note(f"stopped: {arguments.out} keeps what was graded, and the same command resumes")
        raise
    if ungraded:
        count_only(grades)
    summary = Summary.of([*grades.values(), *(Grade.of([record]) for record in unattempted)])
    if arguments.json:
        tqdm.write(json.dumps(asdict(summary) | {"ungraded": ungraded}), stdout)
    else:
        rest = f"\n{ungraded} more could not be graded, and a rerun tries them again." * bool(ungraded)
        tqdm.write(f"{summary.text()}{rest}\nThe records are in {printable(arguments.out)}.", stdout)
    return 2 if errors else 0


def main(argv: Sequence[str] | None = None) -> int:
    with contextlib.ExitStack() as stack:
        return command.run(lambda: _run(argv, stack))


if __name__ == "__main__":
    sys.exit(main())
