"""Runs a benchmark on each problem of a folder, and keeps a row for each in a file, so that a second run resumes."""

import argparse
import contextlib
import json
import re
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from harness.cli.text import printable

Row = dict[str, Any]  # Each has the keys "problem", "right" and "summary".


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", type=Path, help="a JSON Lines file, to which each problem's row is appended")
    parser.add_argument("--jobs", type=int, default=1, help="the most problems at once")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no problem after this long")
    parser.add_argument("--match", default="", type=re.compile, help="only the files whose names match")


def last_rows(results: Path) -> dict[str, Row]:
    """Returns the newest row of each problem. A line that a killed run has cut short is left out."""
    rows = {}
    for line in results.read_text().splitlines() if results.exists() else []:
        with contextlib.suppress(ValueError):
            row = json.loads(line)
            rows[row["problem"]] = row
    return rows


def matching(files: Iterable[Path], arguments: argparse.Namespace) -> list[Path]:
    """Returns the files that `--match` selects, in the order of their numbers."""
    selected = (file for file in files if arguments.match.search(file.name))
    return sorted(selected, key=lambda file: (len(file.name.partition("_")[0]), file.name))


def run(problems: Sequence[Path], attempt: Callable[[Path], Row], arguments: argparse.Namespace) -> list[Row]:
    """Attempts the problems that have no row, and then those that were wrong. Returns all their rows."""
    rows, deadline = last_rows(arguments.results), time.monotonic() + arguments.seconds
    left = [problem for problem in problems if not rows.get(problem.stem, {}).get("right")]

    def work(problem: Path) -> None:
        if time.monotonic() < deadline:
            rows[problem.stem] = row = {"problem": problem.stem, **attempt(problem)}
            print(json.dumps(row), file=file, flush=True)
            verdict = "right" if row["right"] else "WRONG"
            print(verdict, printable(f"{problem.stem[:32]} {row['summary'][:600]}"), flush=True)

    with arguments.results.open("a") as file, ThreadPoolExecutor(arguments.jobs) as pool:
        print(file=file, end="\n" * bool(file.tell()))  # It ends a line that was cut short.
        list(pool.map(work, sorted(left, key=lambda problem: problem.stem in rows)))
    return [rows[problem.stem] for problem in problems if problem.stem in rows]
