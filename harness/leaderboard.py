"""Renders LEADERBOARD.md from results/. It needs no GPU."""

import argparse
import functools
import sys
from collections.abc import Sequence
from pathlib import Path

from harness import page, results
from harness.errors import UsageError
from harness.record import Record
from harness.source import source_hash


def render(root: Path) -> str:
    @functools.cache
    def current_hash(problem: str, file: str) -> str | None:
        path = root / "problems" / problem / file
        return source_hash(path) if path.is_file() else None

    def is_stale(record: Record) -> bool:
        """A file that lies elsewhere cannot be compared."""
        files = (record.solution, record.source_hash), ("reference.py", record.reference_hash)
        return any(current_hash(record.problem, file) not in (None, measured) for file, measured in files)

    return page.render(results.load(root / "results"), is_stale)


def _run(root: Path, additions: list[str], check: bool) -> int:
    new = [
        record
        for name in additions
        for record in (results.parse(sys.stdin.read(), "the input") if name == "-" else results.read(Path(name)))
    ]
    if additions and not new:
        raise UsageError(f"there is no record in {', '.join(additions)}")
    if not new and not (root / "results").is_dir():
        raise UsageError(f"{root.absolute()} has no results folder: run this in a checkout, or name one with --root")
    results.store(new, root / "results")
    text, path = render(root), root / "LEADERBOARD.md"
    if not check:
        path.write_text(text, encoding="utf-8")
    elif not path.exists() or path.read_text(encoding="utf-8") != text:
        print(f"{path} does not agree with results/: run `python -m harness.leaderboard`", file=sys.stderr)
        return 1
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m harness.leaderboard", description=__doc__)
    parser.add_argument("--root", type=Path, default=Path(), help="the folder of results/ (default: the current one)")
    action = parser.add_mutually_exclusive_group().add_argument
    action("--add", action="append", default=[], metavar="FILE|-", help="first store the output of `eval --json`")
    action("--check", action="store_true", help="write nothing, and fail if the page is out of date")
    arguments = parser.parse_args(argv)
    try:
        return _run(arguments.root, arguments.add, arguments.check)
    except (UsageError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
