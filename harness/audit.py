"""Says whether a problem can tell right from wrong.

It tries zeros, a constant, another input's answer and a damaged border. It warns when the output ignores an input, half
of one or a parameter, when most of it underflows, and when a run is too short to time. Without a GPU, the check cases
stand in for the scored ones.

Exit status: 0 sound, warnings or not; 1 a wrong answer is accepted; 2 bad usage or a broken problem; 3 no case ran.
"""

import sys
from collections.abc import Sequence
from dataclasses import replace

from harness.cli import command
from harness.cli.text import printable
from harness.errors import UsageError
from harness.evaluation import messages, reference_ended, seeded
from harness.judge.messages import Audited, Error, Finding, Progress, Request
from harness.options import Options
from harness.problem.locate import Job, find_reference
from harness.process.channel import Ended

FLAGS = ("--case", "--dtype", "--mode", "--device", "--seed", "--atol", "--rtol", "--no-tf32")


def _audit(job: Job, options: Options, progress: command.ProgressLine) -> tuple[int, str]:
    """Audits one problem, and returns the exit status and the report."""
    cases: dict[str, list[Finding]] = {}
    audited = 0
    try:
        for message in messages("auditor", Request(job, options), Audited | Progress | Error):
            if isinstance(message, Error):
                raise UsageError(message.message)
            if isinstance(message, Progress):
                progress.show(message.doing)
                continue
            cases.setdefault(" ".join(filter(None, (message.case, message.dtype))), []).extend(message.findings)
            audited += message.ran
    except Ended as ended:
        raise reference_ended(ended, job) from None
    levels = [finding.level for findings in cases.values() for finding in findings]
    status = 1 if "fail" in levels else 0 if audited else 3
    verdict = {0: "can tell right from wrong", 1: "cannot tell right from wrong", 3: "was not audited"}[status]
    warnings = f", with {levels.count('warning')} warning(s)" * ("warning" in levels)
    lines = [f"{job.name} {verdict}{warnings} (seed {options.seed})"]
    for label, findings in cases.items():
        lines += [f"  {label}: {each.level}: {each.text}" for each in findings] or [f"  {label}: ok"]
    return status, "\n".join(map(printable, lines))


def _run(argv: Sequence[str] | None) -> int:
    parser = command.Parser("audit", __doc__)
    parser.add_argument("problems", nargs="+", metavar="PROBLEM", help="a folder with reference.py, or one such file")
    command.add_options(parser, FLAGS)
    parser.set_defaults(cases=[])
    arguments = parser.parse_args(argv)
    options = seeded(replace(command.options_of(arguments), cases=arguments.cases or ["all"]))
    jobs = [Job(*find_reference(problem), solutions=()) for problem in arguments.problems]
    statuses, progress = set(), command.ProgressLine()
    try:
        for job in jobs:
            try:
                status, report = _audit(job, options, progress)
                progress.write(report)
            except UsageError as error:
                status = 2
                command.report(error)
            statuses.add(status)
    finally:
        progress.close()
    return next((status for status in (2, 1, 3) if status in statuses), 0)


def main(argv: Sequence[str] | None = None) -> int:
    return command.run(lambda: _run(argv))


if __name__ == "__main__":
    sys.exit(main())
