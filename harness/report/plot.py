"""Draws fast_p against p."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.cli.text import printable
from harness.errors import UsageError
from harness.scoring.grades import Grade
from harness.scoring.summary import BASELINES, by_problem

FORMATS = ("png", "svg", "pdf")


def curve(grades: Sequence[Grade], baseline: str) -> list[tuple[float, float]]:
    """Returns each speed-up in rising order, with the fast_p that holds just below it."""
    problems = by_problem(grade for grade in grades if grade.status != "not_judged")
    weighted = [(getattr(each, baseline), 1 / len(one) / len(problems)) for one in problems for each in one]
    points, share = [], 0.0
    for speedup, weight in sorted((pair for pair in weighted if pair[0]), reverse=True):
        points.append((speedup, share := share + weight))
    return points[::-1]


def draw(lines: Mapping[str, Sequence[Grade]], path: Path) -> bytes:
    """Draws a line for each name and baseline, in the format of the path's suffix."""
    if (file_format := path.suffix[1:].lower()) not in FORMATS:
        raise UsageError(f"--plot {path} must end in one of: {', '.join(f'.{each}' for each in FORMATS)}")
    import matplotlib
    from matplotlib.figure import Figure

    curves = {(name, baseline): curve(grades, baseline) for name, grades in lines.items() for baseline in BASELINES}
    speedups = [speedup for points in curves.values() for speedup, _ in points]
    low, high = min([0.5, *speedups]) / 1.2, max([2, *speedups]) * 1.2
    settings: Any = {"text.parse_math": False, "font.size": 9}
    with matplotlib.rc_context(settings):
        figure = Figure(figsize=(7, 4.2), dpi=150, layout="constrained")
        axes = figure.subplots()
        for index, name in enumerate(lines):
            for baseline, style in zip(BASELINES, ("-", "--"), strict=True):
                if points := curves[name, baseline]:
                    steps = zip((low, points[0][1]), *points, (high, 0), strict=True)
                    label = f" {printable(name)}, over {baseline} PyTorch"  # A leading underscore would hide it.
                    axes.step(*steps, style, where="pre", color=f"C{index}", label=label)
        axes.axvline(1, color="#666666", linewidth=1)
        axes.set_xscale("log", base=2)
        axes.set(xlim=(low, high), ylim=(0, 1.02), xlabel="Speed-up p", ylabel="fast_p: correct, and faster than p")
        axes.xaxis.set_major_formatter(lambda value, _: f"{value:g}x" if value >= 1 else f"1/{1 / value:g}x")
        axes.yaxis.set_major_formatter("{x:.0%}")
        axes.spines[["top", "right"]].set_visible(False)
        if speedups:
            axes.legend(frameon=False)
        else:
            axes.set_title("No solution has a speed-up.")
        figure.savefig(stream := io.BytesIO(), format=file_format)
    return stream.getvalue()
