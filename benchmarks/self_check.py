"""Tries the harness on a folder of KernelBench-format problems.

Each is judged with its own Model as ModelNew, which must be accepted, and with zeros, which must be rejected.
Results are appended to a file, and a second run does only what is missing or was wrong.

python -m benchmarks.self_check FOLDER RESULTS.jsonl [--jobs N] [--seconds S] [--match REGEX] [--time]
"""

import argparse
import json
import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from harness.errors import UsageError
from harness.evaluation import evaluate

ENDINGS = {
    "same.py": "ModelNew = Model",
    "zeros.py": "import torch\n"
    "class ModelNew(Model):\n"
    "    def forward(self, *arguments):\n"
    "        return torch.zeros_like(super().forward(*arguments))",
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
    summary += "" if right else f"; same: {same.status} {same.message}; zeros: {zeros.status} {zeros.message}"
    return {"problem": problem.stem, "right": right, "summary": summary, "records": [same.to_dict(), zeros.to_dict()]}


def settled(results: Path) -> set[str]:
    lines = results.read_text().splitlines() if results.exists() else []
    return {row["problem"] for line in lines if line.endswith("}") and (row := json.loads(line))["right"]}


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
    done, deadline = settled(arguments.results), time.monotonic() + arguments.seconds

    def work(problem: Path) -> None:
        if problem.stem not in done and time.monotonic() < deadline:
            row = attempt(problem, arguments.time)
            with arguments.results.open("a") as results:
                results.write(json.dumps(row) + "\n")
            print("right" if row["right"] else "WRONG", problem.stem[:32], row["summary"][:600], flush=True)

    with ThreadPoolExecutor(arguments.jobs) as pool:
        list(pool.map(work, problems))
    left = {problem.stem for problem in problems} - settled(arguments.results)
    print(f"{len(problems) - len(left)} of {len(problems)} problems are judged rightly")
    return 1 if left or not problems else 0


if __name__ == "__main__":
    sys.exit(main())
