"""Renders the README's table and chart, and the docs' tables of runs, from the stored runs. It needs no GPU.

python -m benchmarks.headline
"""

import io
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import kernelbench
from benchmarks.networks import tables
from benchmarks.sweep import Row, last_rows
from harness.build.cache import digest
from harness.cli.markdown import table
from harness.leaderboard.ledger import Checkout
from harness.problem.locate import ROOT
from harness.record import Record
from harness.scoring import results

MARK = "<!-- python -m benchmarks.headline writes this -->\n"  # One stands before it, and one after.
CHART = Path("docs", "headline.svg")
STEPS = {
    "training": ("training of networks", "docs/training.md"),
    "training_blocks": ("training of blocks", "docs/training.md"),
    "inference": ("inference of networks", "docs/fusion.md"),
}
# Each has a level and a mode.
FUSED_PROBLEMS = {
    "the suite's blocks": (2, "eval"),
    "the suite's blocks in training, each pass": (2, "train"),
    "the suite's networks": (3, "eval"),
}
TABLES = {
    "docs/training.md": ("training", "training_blocks", "training_others"),
    "docs/fusion.md": ("inference", "inference_decode", "inference_autotuned", "inference_mma_sync"),
}
KERNELBENCH_RUNS = "level2_fused", "level3_fused", "level1", "level1_fused", "level2_convolutions"


class Line(NamedTuple):
    work: str
    page: str
    devices: list[str]
    speedups: list[float]


def _of_records(work: str, page: str, records: Sequence[Record]) -> Line:
    timed = [each for each in records if each.speedup_tuned]
    return Line(work, page, sorted({each.device for each in timed}), [each.speedup_tuned or 0 for each in timed])


def _rows(name: str) -> list[Row]:
    return [*last_rows(tables.RUNS / f"kernelbench_{name}.jsonl").values()]


def _kernelbench(name: str) -> list[Record]:
    return [Record.from_dict(row["record"]) for row in _rows(name)]


def lines() -> Iterator[Line]:
    for name, (work, page) in STEPS.items():
        steps = tables.stored(name)
        for key in (key for key in tables.TIMES if key in steps[0]):
            devices = sorted({each["device"] for each in steps})
            yield Line(f"`fuse`: {work}, {tables.TIMES[key]}", page, devices, tables.speedups(steps, key))
    blocks, page = _kernelbench("level2_fused"), "docs/kernelbench.md"
    yield _of_records("`fuse`: KernelBench's level 2, with convolutions", page, blocks)
    plain = [each for each in blocks if not kernelbench.is_folded(each)]
    yield _of_records("`fuse`: those with no folded average", page, plain)
    yield _of_records("`fuse`: KernelBench's level 3, with convolutions", page, _kernelbench("level3_fused"))
    stored, checkout = results.load(ROOT / "results"), Checkout(ROOT)
    main = [each for each in stored if each.solution == "solution.py"]
    fused = [r for r in main if b"solutions.fuse" in (ROOT / "problems" / r.problem / r.solution).read_bytes()]
    for work, kind in FUSED_PROBLEMS.items():
        yield _of_records(
            f"`fuse`: {work}", "LEADERBOARD.md", [r for r in fused if (checkout.level(r), r.mode) == kind]
        )
    yield _of_records("operators: KernelBench's level 1", page, _kernelbench("level1"))
    yield _of_records("operators: the suite's layers", "LEADERBOARD.md", [r for r in main if checkout.level(r) == 1])


def _row(line: Line) -> dict[str, str]:
    figures = {"Geometric mean": statistics.geometric_mean, "Median": statistics.median, "Worst": min}
    devices = ", ".join(each.split()[1] for each in line.devices)
    row = {"Work": f"[{line.work}]({line.page})", "GPU": devices, "Rows": str(len(line.speedups))}
    return row | {title: f"{figure(line.speedups):.2f}x" for title, figure in figures.items()}  # type: ignore[operator]


def pages(found: Sequence[Line]) -> Iterator[tuple[Path, str]]:
    """Yields each page that has marks, with the text that it should have."""
    made = {page: [*map(tables.table_of, names)] for page, names in TABLES.items()}
    made["docs/kernelbench.md"] = [kernelbench.table(_rows(name)) for name in KERNELBENCH_RUNS]
    made["README.md"] = [f"{table([*map(_row, found)], 2)}\n\n![Each row's speed-up]({CHART})"]
    for page, texts in made.items():
        parts = (ROOT / page).read_text(encoding="utf-8").split(MARK)
        parts[1::2] = (f"\n{text}\n\n" for text in texts)
        yield ROOT / page, MARK.join(parts)


def chart(found: Sequence[Line]) -> bytes:
    """It holds a digest of what is drawn, because its other bytes vary with matplotlib's version."""
    import matplotlib
    from matplotlib.figure import Figure

    settings: Any = {"svg.hashsalt": "kernelgauge", "svg.fonttype": "none", "font.size": 9}
    with matplotlib.rc_context(settings):
        axes = (figure := Figure(figsize=(9, 0.7 + 0.36 * len(found)), layout="constrained")).subplots()
        for place, line in enumerate(found):
            spread = [place + (index * 0.618 % 1 - 0.5) / 2.5 for index in range(len(line.speedups))]
            axes.plot(line.speedups, spread, "o", color="#0072b2", markersize=2.5, alpha=0.55)
            axes.plot(statistics.geometric_mean(line.speedups), place, "k|", markersize=18, markeredgewidth=2)
        axes.axvline(1, color="#666666", linewidth=1)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(lambda value, _: f"{value:g}x")
        axes.set_yticks(range(len(found)), [line.work.replace("`", "") for line in found])
        axes.set_ylim(len(found) - 0.5, -0.5)
        axes.set_xlabel("Speed-up of each row. A bar is a geometric mean, and left of 1x is a loss.")
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.tick_params(axis="y", length=0)
        metadata = {"Description": digest(found), "Date": None, "Creator": None}
        figure.savefig(stream := io.BytesIO(), format="svg", metadata=metadata)
    return stream.getvalue()


def main() -> None:
    found = list(lines())
    for path, text in pages(found):
        path.write_text(text, encoding="utf-8")
    (ROOT / CHART).write_bytes(chart(found))


if __name__ == "__main__":
    main()
