"""Prints the prompt that asks a language model for a solution, or for the next turn."""

import json
from collections.abc import Sequence
from pathlib import Path

from harness.batch.tasks import find_problems
from harness.cli import command
from harness.errors import UsageError
from harness.problem import submission
from harness.problem.languages import LANGUAGES
from harness.problem.locate import level_of, or_bundled
from harness.problem.source import source_hash
from harness.process.scratch import scratch_folder
from harness.prompting import prompt
from harness.record import Record
from harness.report import runs


def _parser() -> command.Parser:
    parser = command.Parser(
        "prompt", f"{__doc__}\n\nGive it the flags that the grading will have, since they set the rules."
    )
    add = parser.add_argument
    add("problems", nargs="+", metavar="PROBLEM", help="a problem, a folder of them, or a clone of KernelBench")
    add("--language", choices=LANGUAGES, default="cuda", help="of the worked example (default: cuda)")
    add("--gpu", metavar="TEXT", help="the GPU to write for (default: this machine's)")
    add("--solution", type=Path, metavar="PATH", help="an earlier solution, for the next turn")
    add("--records", type=Path, metavar="FILE", help="a file that holds that solution's records")
    add("--json", action="store_true", help="print a line for each problem, with its name, level and prompt")
    command.add_options(parser)
    return parser


def _records_of(solution: Path, problem: str, file: Path) -> list[Record]:
    with scratch_folder() as spare:
        wanted = problem, source_hash(submission.of_path(or_bundled(solution), spare).path)
    for each in runs.read(file, level=None):
        if (each.records[0].problem, each.records[0].source_hash) == wanted:
            return each.records
    raise UsageError(f"{file} has no record of {solution}, as it is now, for the problem {problem}")


def _run(argv: Sequence[str] | None) -> int:
    arguments = _parser().parse_args(argv)
    options = command.given_options(arguments)
    problems = find_problems(arguments.problems)
    if len(problems) > 1 and (arguments.solution or not arguments.json):
        remedy = "--solution goes with one" if arguments.solution else "--json prints a line for each"
        raise UsageError(f"there are {len(problems)} problems: {remedy}")
    if bool(arguments.solution) != bool(arguments.records):
        raise UsageError("the prompt for a next turn needs both --solution and --records")
    for name, reference in problems.items():
        records = _records_of(arguments.solution, name, arguments.records) if arguments.solution else None
        text = prompt(reference, arguments.solution, records, language=arguments.language, gpu=arguments.gpu, **options)
        line = {"problem": name, "level": level_of(reference), "prompt": text}
        print(json.dumps(line) if arguments.json else text.rstrip())
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    return command.run(lambda: _run(argv))
