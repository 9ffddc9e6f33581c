"""Renders LEADERBOARD.md and its charts from results/. It needs no GPU."""

import functools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from harness.cli import command, spreadsheet
from harness.errors import UsageError
from harness.leaderboard import chart, page
from harness.leaderboard.ledger import Checkout
from harness.leaderboard.revalidation import revalidate
from harness.record import Record
from harness.scoring import results


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace")


def _outdated(root: Path) -> dict[Path, Callable[[], bytes]]:
    """Maps each file that does not agree with results/ to a function that makes its content."""
    records, checkout = results.load(root / "results"), Checkout(root)
    texts = {root / "LEADERBOARD.md": page.render(records, checkout.is_stale, checkout.level)}
    files: dict[Path, Callable[[], bytes]] = {
        path: functools.partial(text.encode, errors="replace")
        for path, text in texts.items()
        if not path.exists() or _read(path) != text
    }
    for name, drawn in page.charts(records).items():
        if not (root / name).exists() or chart.fingerprint(*drawn).encode() not in (root / name).read_bytes():
            files[root / name] = functools.partial(chart.draw, *drawn)
    return files


def write(root: Path) -> None:
    for path, content in _outdated(root).items():
        path.write_bytes(content())


def _print_revalidation(rows: Sequence[tuple[Record, str]]) -> None:
    stale = [(record, doubt) for record, doubt in rows if doubt]
    for record, doubt in stale:
        print(f"{' '.join(results.row_of(record))}: {doubt}")
    remedy = f" Measure the other {len(stale)}: pytest tests/leaderboard --benchmark-only --only-stale --store"
    print(f"{len(rows) - len(stale)} of {len(rows)} rows are kept.{remedy * bool(stale)}")


def _run(argv: Sequence[str] | None) -> int:
    parser = command.Parser("leaderboard", __doc__)
    parser.add_argument("--root", type=Path, default=Path(), help="the folder of results/ (default: the current one)")
    action = parser.add_mutually_exclusive_group().add_argument
    action("--add", action="append", default=[], metavar="FILE|-", help="first store the output of `eval --json`")
    action("--check", action="store_true", help="write nothing, and fail if the page is out of date")
    action("--csv", action="store_true", help="write nothing, and print every stored record as CSV")
    action("--revalidate", action="store_true", help="first keep the rows whose work has outlived a change of source")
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
        records, is_stale = results.load(root / "results"), Checkout(root).is_stale
        sys.stdout.write(spreadsheet.render([record.to_dict() | {"stale": is_stale(record)} for record in records]))
    elif arguments.revalidate:
        _print_revalidation(revalidate(root))
        write(root)
    elif not arguments.check:
        results.store(new, root / "results")
        write(root)
    elif outdated := _outdated(root):
        remedy = "run `python -m harness.leaderboard`, with --revalidate if the source has changed"
        print(f"{min(outdated)} does not agree with results/: {remedy}", file=sys.stderr)
        return 1
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    return command.run(lambda: _run(argv))
