"""Renders LEADERBOARD.md from results/. It needs no GPU."""

import functools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from harness import chart, command, page, results, spreadsheet
from harness.errors import UsageError
from harness.record import Record
from harness.source import source_hash


def _staleness(root: Path) -> page.IsStale:
    @functools.cache
    def current_hash(problem: str, file: str) -> str | None:
        path = root / "problems" / problem / file
        return source_hash(path) if path.is_file() else None

    def is_stale(record: Record) -> bool:
        """A file that lies elsewhere cannot be compared."""
        files = (record.solution, record.source_hash), ("reference.py", record.reference_hash)
        return any(current_hash(record.problem, file) not in (None, measured) for file, measured in files)

    return is_stale


def _outdated(root: Path) -> dict[Path, Callable[[], bytes]]:
    """Each file that does not agree with results/, and what makes its content."""
    records = results.load(root / "results")
    text, path = page.render(records, _staleness(root)), root / "LEADERBOARD.md"
    files: dict[Path, Callable[[], bytes]] = {}
    if not path.exists() or path.read_text(encoding="utf-8", errors="replace") != text:
        files[path] = lambda: text.encode(errors="replace")
    for name, drawn in page.charts(records).items():
        if not (root / name).exists() or chart.fingerprint(*drawn).encode() not in (root / name).read_bytes():
            files[root / name] = functools.partial(chart.draw, *drawn)
    return files


def write(root: Path) -> None:
    for path, content in _outdated(root).items():
        path.write_bytes(content())


def _run(argv: Sequence[str] | None) -> int:
    parser = command.Parser("leaderboard", __doc__)
    parser.add_argument("--root", type=Path, default=Path(), help="the folder of results/ (default: the current one)")
    action = parser.add_mutually_exclusive_group().add_argument
    action("--add", action="append", default=[], metavar="FILE|-", help="first store the output of `eval --json`")
    action("--check", action="store_true", help="write nothing, and fail if the page is out of date")
    action("--csv", action="store_true", help="write nothing, and print every stored record as CSV")
    arguments = parser.parse_args(argv)
    root: Path = arguments.root
    new = [
        record
        for name in arguments.add
        for record in (results.parse(sys.stdin.read(), "the input") if name == "-" else results.read(Path(name)))
    ]
    if arguments.add and not new:
        raise UsageError(f"there is no record in {', '.join(arguments.add)}")
    if not new and not (root / "results").is_dir():
        raise UsageError(f"{root.absolute()} has no results folder: run this in a checkout, or name one with --root")
    if arguments.csv:
        sys.stdout.write(spreadsheet.render(results.load(root / "results"), _staleness(root)))
    elif not arguments.check:
        results.store(new, root / "results")
        write(root)
    elif outdated := _outdated(root):
        print(f"{min(outdated)} does not agree with results/: run `python -m harness.leaderboard`", file=sys.stderr)
        return 1
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    return command.run(lambda: _run(argv))


if __name__ == "__main__":
    sys.exit(main())
