"""The leaderboard's chart for one device: every row's speed-up over tuned PyTorch."""

import io
import math
from collections.abc import Sequence
from typing import Any

from harness.build.cache import digest
from harness.record import Record
from harness.scoring.scores import geometric_mean

# By layout and pass: the label, the colour, the marker, and the offset within a problem's band.
_SERIES = {
    ("channels_first", "forward"): ("channels first, forward", "#0072b2", "o", -0.27),
    ("channels_first", "backward"): ("first, backward", "#56b4e9", "s", -0.09),
    ("channels_last", "forward"): ("channels last, forward", "#d55e00", "o", 0.09),
    ("channels_last", "backward"): ("last, backward", "#e69f00", "s", 0.27),
}
Bands = Sequence[tuple[str, Sequence[Record]]]


def fingerprint(title: str, bands: Bands) -> str:
    """Hashes what is drawn. The file holds this, because its other bytes vary with matplotlib's version."""
    return digest(title, [(name, [(row.layout, row.pass_, row.speedup_tuned) for row in rows]) for name, rows in bands])


def draw(title: str, bands: Bands, file_format: str = "svg") -> bytes:
    import matplotlib
    from matplotlib.figure import Figure

    settings: Any = {"text.parse_math": False, "svg.hashsalt": "kernelgauge", "svg.fonttype": "none", "font.size": 9}
    with matplotlib.rc_context(settings):
        figure = Figure(figsize=(9, 1.1 + 0.42 * len(bands)), layout="constrained")
        axes = figure.subplots()
        for series, (label, colour, marker, offset) in _SERIES.items():
            points = [
                (row.speedup_tuned, index + offset)
                for index, (_, rows) in enumerate(bands)
                for row in rows
                if row.speedup_tuned and (row.layout, row.pass_) == series
            ]
            if points:
                axes.plot(*zip(*points, strict=True), marker, color=colour, markersize=3.5, alpha=0.85, label=label)
        means = [geometric_mean(row.speedup_tuned for row in rows) or float("nan") for _, rows in bands]
        axes.plot(means, range(len(bands)), "k|", markersize=24, markeredgewidth=2)
        for index in range(0, len(bands), 2):
            axes.axhspan(index - 0.5, index + 0.5, color="#f3f3f3", zorder=0)
        axes.axvline(1, color="#666666", linewidth=1)
        axes.set_xscale("log", base=2)
        low, high = (math.log2(end) for end in axes.get_xlim())
        step = math.ceil((high - low) / 10)  # Ticks start from 1x, however wide the range.
        axes.set_xticks([2.0**power for power in range(math.ceil(low), math.floor(high) + 1) if power % step == 0])
        axes.xaxis.set_major_formatter(lambda value, _: f"{value:g}x" if value >= 1 else f"1/{1 / value:g}x")
        axes.set_yticks(range(len(bands)), [name for name, _ in bands])
        axes.set_ylim(len(bands) - 0.5, -0.5)
        axes.set_xlabel(f"Speed-up over tuned PyTorch on {title}. A bar is a geometric mean, and left of 1x is a loss.")
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.tick_params(axis="y", length=0)
        if axes.get_legend_handles_labels()[0]:
            figure.legend(loc="outside upper right", ncols=4, frameon=False, handletextpad=0)
        stream = io.BytesIO()
        metadata = {"Description": fingerprint(title, bands), "Date": None, "Creator": None}
        figure.savefig(stream, format=file_format, metadata=metadata if file_format == "svg" else None)
    return stream.getvalue()
