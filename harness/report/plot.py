"""Draws a ranking, and fast_p against p."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.cli.text import printable
from harness.errors import UsageError
from harness.report.ranking import ONLY_PYTORCH, Ranking
from harness.scoring.grades import Grade
from harness.scoring.summary import BASELINES, by_problem

FORMATS = ("png", "svg", "pdf")
MOST_NAMED = 40  # Beyond so many entrants, a plot shows the best ones.
NAME_LENGTH = 48


def curve(grades: Sequence[Grade], baseline: str) -> list[tuple[float, float]]:
    """Returns each speed-up in rising order, with the fast_p that holds just below it."""
    problems = by_problem(grade for grade in grades if grade.status != "not_judged")
    weighted = [(getattr(each, baseline), 1 / len(one) / len(problems)) for one in problems for each in one]
    points, share = [], 0.0
    for speedup, weight in sorted((pair for pair in weighted if pair[0]), reverse=True):
        points.append((speedup, share := share + weight))
    return points[::-1]


def _label(name: str) -> str:
    """Keeps the end of a long name, where paths differ. A leading underscore would hide it from a legend."""
    text = printable(name)
    return f" {text}" if len(text) <= NAME_LENGTH else f" ...{text[3 - NAME_LENGTH :]}"


def _draw_curves(axes: Any, lines: Mapping[str, Sequence[Grade]], colors: Mapping[str, Any], named: bool) -> None:
    """Draws a line for each name and baseline. The legend has the names only if they are not `named` elsewhere."""
    curves = {(name, baseline): curve(lines[name], baseline) for name in colors for baseline in BASELINES}
    speedups = [speedup for points in curves.values() for speedup, _ in points]
    low, high = min([0.5, *speedups]) / 1.2, max([2, *speedups]) * 1.2
    for baseline, style in zip(BASELINES, ("-", "--"), strict=True):
        drawn = {name: points for name in colors if (points := curves[name, baseline])}
        for name, points in drawn.items():
            steps = zip((low, points[0][1]), *points, (high, 0), strict=True)
            label = None if named else f"{_label(name)}, over {baseline} PyTorch"
            axes.step(*steps, style, where="pre", color=colors[name], label=label)
        if drawn and named:
            axes.plot([], [], style, color="#666666", label=f"over {baseline} PyTorch")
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


def _draw_ranking(figure: Any, ranking: Ranking, colors: Mapping[str, Any]) -> None:
    """Gives each figure a panel, in which an entrant has a dot and its interval."""
    entries = ranking.entries[: len(colors)]
    titles = [*ranking.ranked_by, ONLY_PYTORCH]
    for title, axes in zip(titles, figure.subplots(1, len(titles), sharey=True), strict=True):
        for row, entry in enumerate(entries):
            if rate := entry.rates.get(title):
                axes.plot(rate.share, row, "o", color=colors[entry.name], clip_on=False)
                if rate.interval:
                    axes.hlines(row, *rate.interval, color=colors[entry.name])
        axes.set(xlim=(0, 1), ylim=(len(entries) - 0.5, -0.5), title=title)
        axes.set_yticks(range(len(entries)), [f"{entry.rank}.{_label(entry.name)}" for entry in entries])
        axes.xaxis.set_major_formatter("{x:.0%}")
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(f"On the {ranking.problems} problem(s) that all have, with 95% intervals", fontsize="medium")


def draw(lines: Mapping[str, Sequence[Grade]], ranking: Ranking, path: Path) -> bytes:
    """Draws in the format of the path's suffix. Two or more entrants have their ranking above their curves."""
    if (file_format := path.suffix[1:].lower()) not in FORMATS:
        raise UsageError(f"--plot {path} must end in one of: {', '.join(f'.{each}' for each in FORMATS)}")
    import matplotlib
    from matplotlib.figure import Figure

    names = ([entry.name for entry in ranking.entries] or list(lines))[:MOST_NAMED]
    palette = matplotlib.colormaps["tab10"] if len(names) <= 10 else matplotlib.colormaps["turbo"].resampled(len(names))
    colors, is_ranked = {name: palette(index) for index, name in enumerate(names)}, len(ranking.entries) > 1
    settings: Any = {"text.parse_math": False, "font.size": 9}
    with matplotlib.rc_context(settings):
        heights = [0.9 + 0.22 * len(names), 4.2] if is_ranked else [4.2]
        figure = Figure(figsize=(9 if is_ranked else 7, sum(heights)), dpi=150, layout="constrained")
        parts: Any = figure.subfigures(len(heights), 1, squeeze=False, height_ratios=heights)
        if is_ranked:
            _draw_ranking(parts[0, 0], ranking, colors)
        _draw_curves(parts[-1, 0].subplots(), lines, colors, is_ranked)
        figure.savefig(stream := io.BytesIO(), format=file_format)
    return stream.getvalue()
