"""Tries the harness on a folder of KernelBench-format problems.

Each is judged with its own Model as ModelNew, which must be accepted, and with zeros, which must be rejected.
Results are appended to a file, and a second run does what is missing, and then what was wrong.

python -m benchmarks.self_check FOLDER RESULTS.jsonl [--jobs N] [--seconds S] [--match REGEX] [--time] [--shrink]

With --jobs, that many problems must fit in memory together.
"""

import argparse
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks import sweep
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


def attempt(problem: Path, timing: bool, shrink: bool) -> sweep.Row:
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        for name, ending in ENDINGS.items():
            Path(folder, name).write_bytes(problem.read_bytes() + f"\n\n{ending}\n".encode())
        try:
            solutions = [Path(folder, name) for name in ENDINGS]
            same, zeros = evaluate(problem, solutions, timing=timing, baselines="eager", shrink=shrink)
        except UsageError as error:
            return {"right": False, "summary": str(error)}
    right = same.status == "correct" and zeros.status == "incorrect"
    summary = f"{time.monotonic() - began:.1f} s, {same.oracle} oracle, {same.stress_draws} stressed draws"
    summary += f", {same.speedup:.3f}x" if same.speedup else ""
    summary += f", {same.excused_elements:,} elements excused" if same.excused_elements else ""
    for name, record, wanted in (("same", same, "correct"), ("zeros", zeros, "incorrect")):
        summary += f"; {name}: {record.status} ({record.reason}) {record.message}" * (record.status != wanted)
    return {"right": right, "summary": summary, "records": [same.to_dict(), zeros.to_dict()]}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--time", action="store_true", help="also time each Model against itself (use one job)")
    parser.add_argument("--shrink", action="store_true", help="with no GPU, judge at smaller sizes")
    sweep.add_arguments(parser)
    arguments = parser.parse_args()
    problems = sweep.matching(arguments.folder.glob("*.py"), arguments)
    rows = sweep.run(problems, partial(attempt, timing=arguments.time, shrink=arguments.shrink), arguments)
    for row in rows:
        if not row["right"]:
            print("exception:", printable(row["problem"]), printable(row["summary"][:400]))
    right = sum(row["right"] for row in rows)
    print(f"{right} of {len(problems)} problems are judged rightly, and {len(problems) - len(rows)} were not run")
    return int(not 0 < right == len(problems))


if __name__ == "__main__":
    sys.exit(main())
