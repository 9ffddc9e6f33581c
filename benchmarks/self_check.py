"""Tries the harness on a folder of KernelBench-format problems.

Each is judged with its own Model as ModelNew, which must be accepted, and with zeros, which must be rejected.
Results are appended to a file, and a second run does what is missing, and then what was wrong.

python -m benchmarks.self_check FOLDER RESULTS.jsonl [--jobs N] [--seconds S] [--match REGEX] [--time]
"""

import argparse
import contextlib
import json
import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from harness.cli.text import printable
from harness.errors import UsageError
from harness.evaluation import evaluate

ENDINGS = {
    "same.py": "ModelNew = Model",
    "zeros.py": "import torch\n"
    "from torch.utils._pytree import tree_map_only\n"
    "class ModelNew(Model):\n"
    "    def forward(self, *arguments):\n"
    "        return tree_map_only(torch.Tensor, torch.zeros_like, super().forward(*arguments))",
}


def attempt(problem: Path, timing: bool) -> dict[str, Any]:
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        for name, ending in ENDINGS.items():
            Path(folder, name).write_bytes(problem.read_bytes() + f"\n\n{ending}\n".encode())
        try:
            same, zeros = evaluate(problem, [Path(folder, name) for name in ENDINGS], timing=timing, baselines="eager")
        except UsageError as error:
            return {"problem": problem.stem, "right": False, "summary": str(error)}
    right = same.status == "correct" and zeros.status == "incorrect"
    summary = f"{time.monotonic() - began:.1f} s, {same.oracle} oracle, {same.stress_draws} stressed draws"
    summary += f", {same.speedup:.3f}x" if same.speedup else ""
    summary += f", {same.excused_elements:,} elements excused" if same.excused_elements else ""
    for name, record, wanted in (("same", same, "correct"), ("zeros", zeros, "incorrect")):
        summary += f"; {name}: {record.status} ({record.reason}) {record.message}" * (record.status != wanted)
    return {"problem": problem.stem, "right": right, "summary": summary, "records": [same.to_dict(), zeros.to_dict()]}


def last_rows(results: Path) -> dict[str, dict[str, Any]]:
    """Returns the newest row of each problem. A line that a killed run has cut short is left out."""
    rows = {}
    for line in results.read_text().splitlines() if results.exists() else []:
        with contextlib.suppress(ValueError):
            row = json.loads(line)
            rows[row["problem"]] = row
    return rows


def append(row: dict[str, Any], results: Path) -> None:
    with results.open("a") as file:
        file.write(f"{json.dumps(row)}\n")


def summarise(problems: list[Path], results: Path) -> int:
    """Prints each exception with its cause, and then the counts. Returns how many problems are not judged rightly."""
    stored = last_rows(results)
    rows = [stored[problem.stem] for problem in problems if problem.stem in stored]
    for row in rows:
        if not row["right"]:
            print("exception:", printable(row["problem"]), printable(row["summary"][:400]))
    right = sum(row["right"] for row in rows)
    print(f"{right} of {len(problems)} problems are judged rightly, and {len(problems) - len(rows)} were not run")
    return len(problems) - right


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--jobs", type=int, default=1, help="problems at once; they must fit in memory together")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no problem after this long")
    parser.add_argument("--match", default="", help="only the files whose names match")
    parser.add_argument("--time", action="store_true", help="also time each Model against itself (use one job)")
    arguments = parser.parse_args()
    problems = [path for path in sorted(arguments.folder.glob("*.py")) if re.search(arguments.match, path.name)]
    rows, deadline = last_rows(arguments.results), time.monotonic() + arguments.seconds
    left = [problem for problem in problems if not rows.get(problem.stem, {}).get("right")]

    def work(problem: Path) -> None:
        if time.monotonic() < deadline:
            append(row := attempt(problem, arguments.time), arguments.results)
            print(
                "right" if row["right"] else "WRONG",
                printable(f"{problem.stem[:32]} {row['summary'][:600]}"),
                flush=True,
            )

    with ThreadPoolExecutor(arguments.jobs) as pool:
        list(pool.map(work, sorted(left, key=lambda problem: problem.stem in rows)))
    return 1 if summarise(problems, arguments.results) or not problems else 0


if __name__ == "__main__":
    sys.exit(main())
