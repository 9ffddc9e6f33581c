"""Renders a ranking for a terminal, and as a Markdown leaderboard."""

from collections.abc import Callable

from harness.cli import markdown
from harness.cli.table import grid, number
from harness.cli.text import printable
from harness.report.ranking import ONLY_PYTORCH, SHOWN, Ranking, Rate
from harness.scoring.summary import BASELINES

LEGEND = """\
Each problem weighs the same. *pass@1* is the share of solutions that are correct, and *fast_1* the share that are also
faster than eager or tuned PyTorch. *only PyTorch* is the share that give right answers with no kernel of their own.
*mean* is the geometric mean of the speed-ups of the correct solutions. The brackets hold 95% intervals, from resampling
the problems and their solutions."""

Escape = Callable[[str], str]


def _cell(rate: Rate | None, with_interval: bool) -> str:
    if rate is None:
        return "-"
    if with_interval and rate.interval:
        return f"{rate.share:.1%} ({100 * rate.interval[0]:.1f} to {100 * rate.interval[1]:.1f})"
    return f"{rate.share:.1%}"


def _rows(ranking: Ranking, escape: Escape) -> list[dict[str, str]]:
    return [
        {"rank": str(entry.rank), "name": escape(entry.name), "solutions": str(entry.solutions)}
        | {title: _cell(entry.rates.get(title), title in ranking.ranked_by) for title in (*SHOWN, ONLY_PYTORCH)}
        | {f"mean {baseline}": number(entry.means.get(baseline), "{:.2f}x") for baseline in BASELINES}
        for entry in ranking.entries
    ]


def _scope(ranking: Ranking, escape: Escape) -> str:
    if not ranking.entries:
        return "There is no ranking, since no problem has a verdict in every run or group."
    order = " and then ".join(ranking.ranked_by)
    lines = [f"Ranked by {order}, on the {ranking.problems} problem(s) that all have a verdict for."]
    if ranking.left_out:
        lines.append(f"{ranking.left_out} other problem(s) are left out.")
    if ranking.devices:
        lines.append(f"Graded on {escape(', '.join(ranking.devices))}.")
    return " ".join(lines)


def text(ranking: Ranking) -> str:
    rows = _rows(ranking, printable)
    return "\n\n".join([_scope(ranking, printable), *(["\n".join(grid(rows, left=["name"]))] if rows else [])])


def leaderboard(ranking: Ranking) -> str:
    rows = _rows(ranking, markdown.code)
    table = [markdown.table(rows, left=2, dashes=False), LEGEND] if rows else []
    return "\n\n".join(["# Leaderboard", _scope(ranking, markdown.code), *table])
