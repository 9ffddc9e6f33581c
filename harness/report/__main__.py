"""Gives the compile rate, pass@k and fast_p of stored records, and ranks and compares runs. It needs no GPU."""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from harness.cli import command
from harness.errors import UsageError
from harness.report import kernelbench, plot, ranking, runs, standings, tables
from harness.report.comparison import compare
from harness.report.runs import Report, Solution
from harness.scoring.files import replace_file

Runs = list[tuple[str, list[Solution]]]


def _parser() -> command.Parser:
    parser = command.Parser("report", __doc__)
    add = parser.add_argument
    add("runs", type=Path, nargs="+", metavar="RUN", help="the records of a batch or a service, or of `eval --json`")
    add("--by", action="append", default=[], metavar="KEY", help="group by a further key of the lines; can repeat")
    add("--level", type=int, metavar="N", help="report on this level alone")
    form = parser.add_mutually_exclusive_group().add_argument
    form("--json", action="store_true", help="print JSON")
    form("--csv", action="store_true", help="print CSV, with a row for each run, level, group and problem")
    form("--markdown", action="store_true", help="print the ranking as a leaderboard")
    add("--plot", type=Path, metavar="FILE", help="draw the ranking and fast_p against p, as .png, .svg or .pdf")
    add("--eval-results", type=Path, metavar="FILE", help="write the first RUN as KernelBench's eval_results.json")
    return parser


def _require_keys(keys: Sequence[str], found: Runs) -> None:
    known = sorted({key for _, solutions in found for solution in solutions for key in solution.extra})
    if unknown := [key for key in keys if key not in known]:
        choice = f"choose from {', '.join(known)}" if known else "they come from the lines of --solutions FILE"
        raise UsageError(f"no record has the further key {unknown[0]!r}: {choice}")


def _entrants(found: Runs, keys: Sequence[str]) -> dict[str, list[Solution]]:
    if not keys:
        return dict(found)
    parts = [(run, name, part) for run, solutions in found for name, part in runs.groups(solutions, keys).items()]
    return {f"{run}, {name}" if len(found) > 1 else name: part for run, name, part in parts}


def _write_files(arguments: argparse.Namespace, found: Runs, ranked: ranking.Ranking) -> None:
    files = {}
    if arguments.plot:
        lines = {name: [each.grade for each in part] for name, part in _entrants(found, arguments.by).items()}
        files[arguments.plot] = plot.draw(lines, ranked, arguments.plot)
    if arguments.eval_results:
        files[arguments.eval_results] = kernelbench.eval_results(found[0][1])
    for path in files:
        if path.exists() and any(path.samefile(run) for run, _ in found):
            raise UsageError(f"{path} holds the run's records, and would be overwritten: choose another file")
    for path, data in files.items():
        replace_file(path, data)


def _run(argv: Sequence[str] | None) -> int:
    arguments = _parser().parse_args(argv)
    found = [(str(path), runs.read(path, arguments.level)) for path in arguments.runs]
    _require_keys(arguments.by, found)
    ranked = ranking.rank(entrants := _entrants(found, arguments.by))
    _write_files(arguments, found, ranked)
    reports = [Report.of(run, solutions, arguments.by) for run, solutions in found]
    comparison = compare(found[0][1], found[1][1]) if len(found) == 2 else None
    if arguments.json:
        parts = {"comparison": comparison and asdict(comparison), "ranking": asdict(ranked)}
        print(json.dumps({"runs": [*map(asdict, reports)], **parts}))
    elif arguments.csv:
        sys.stdout.write(tables.csv(reports))
    elif arguments.markdown:
        print(standings.leaderboard(ranked))
    else:
        blocks = [*map(tables.text, reports)] if len(found) <= 2 else []
        if len(entrants) > 1 or not blocks:
            blocks.append(standings.text(ranked))
        if comparison:
            blocks.append(tables.comparison_text(comparison, found[0][0], found[1][0]))
        print(*blocks, sep="\n\n")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    return command.run(lambda: _run(argv))


if __name__ == "__main__":
    sys.exit(main())
