"""Checks solutions against a problem's reference, and times them against PyTorch.

Exit status: 0 all correct; 1 a solution failed; 2 bad usage, a broken problem or a fault of the machine; 3 something
was not judged.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

from harness.cli import command, table
from harness.errors import UsageError
from harness.evaluation import stream
from harness.judge.messages import Progress
from harness.problem.submission import locate
from harness.process.scratch import scratch_folder
from harness.record import Record


def _parser() -> command.Parser:
    parser = command.Parser("eval", __doc__)
    add = parser.add_argument
    add("problems", nargs="+", metavar="PROBLEM", help="a folder with reference.py, or one such file")
    forms = "a file, a raw reply or a folder; can repeat (default: solution*.py)"
    add("--solution", action="append", default=[], metavar="PATH", help=forms)
    add("--json", action="store_true", help="write one record a line, and nothing else, to stdout")
    command.add_options(parser)
    return parser


def exit_status(records: Sequence[Record]) -> int:
    statuses = {record.status for record in records} - {"correct"}
    return 0 if not statuses else 3 if statuses == {"not_judged"} else 1


def _run(argv: Sequence[str] | None, spare: Path) -> int:
    arguments = _parser().parse_args(argv)
    options = command.options_of(arguments)
    jobs = [locate(each, arguments.solution, spare) for each in arguments.problems]
    records: list[Record] = []
    errors, progress = command.Errors(), command.ProgressLine()
    try:
        for item in (item for job in jobs for item in stream(job, options)):
            if isinstance(item, Progress):
                progress.show(f"{item.done + 1}/{item.total} {item.doing}")
            elif isinstance(item, UsageError):
                errors.report(item)
            elif item.record.reason == "missing_class":  # That is more likely the wrong file than a wrong solution.
                errors.report(f"the solution {item.record.message}")
            else:
                records.append(item.record)
                if arguments.json:
                    progress.write(item.record.to_json())
    finally:
        progress.close()
        if records and not arguments.json:
            print(table.render(records))
    return 2 if errors else exit_status(records)


def main(argv: Sequence[str] | None = None) -> int:
    def work() -> int:
        with scratch_folder() as spare:
            return _run(argv, spare)

    return command.run(work)


if __name__ == "__main__":
    sys.exit(main())
