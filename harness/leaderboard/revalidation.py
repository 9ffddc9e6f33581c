"""Keeps the stored rows whose work is the same under today's source. It needs no GPU.

Each row gets the cheapest comparison that settles it: of the source without its comments, of its trace as text, and
of its trace as machine code. Where the tools have changed, the earlier source is traced again from git.
"""

import os
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from tqdm import tqdm

from harness.build import BuildError, ToolchainError, toolchain
from harness.build.dry_run import Gpu, Unit
from harness.errors import UsageError
from harness.leaderboard.history import History
from harness.leaderboard.ledger import Checkout, Source, Work, measurement_of
from harness.leaderboard.trace import Row, Trace, Unplannable, traces
from harness.problem.source import hash_without_comments, used_files
from harness.record import TIMING_METHOD, Record
from harness.scoring import results


@dataclass(eq=False)
class Review:
    """One row on its way through the comparisons."""

    record: Record
    work: Work | None
    gpu: Gpu | None
    doubt: str = ""  # Why the row is stale, if it is.


def _build(found: Iterable[Trace], pool: ThreadPoolExecutor) -> None:
    units = {unit.text_digest: unit for trace in found for unit in trace.units()}
    list(tqdm(pool.map(Unit.build, units.values()), "building kernels", len(units), leave=False, disable=None))


def _trace(reviews: Iterable[tuple[Review, Checkout]], pool: ThreadPoolExecutor) -> dict[Review, Trace]:
    """A row that cannot be traced is left out."""
    groups: dict[tuple[Checkout, str, str, Gpu | None], list[Review]] = defaultdict(list)
    for review, checkout in reviews:
        groups[checkout, review.record.problem, review.record.solution, review.gpu].append(review)

    def trace_group(key: tuple[Checkout, str, str, Gpu | None]) -> list[tuple[Review, Trace]]:
        (checkout, *_, gpu), records = key, [review.record for review in groups[key]]
        solution = checkout.files(records[0])[0]
        # A solution of another kind could act on a GPU in ways that a trace would not show.
        if not gpu or not any(path.is_relative_to(checkout.library) for path in used_files(solution, checkout.library)):
            return []
        try:
            return list(zip(groups[key], traces(solution, checkout.library, gpu, [*map(Row.of, records)]), strict=True))
        except Unplannable:
            return []

    found = tqdm(pool.map(trace_group, groups), "planning solutions", len(groups), leave=False, disable=None)
    return {review: trace for group in found for review, trace in group}


def _work(review: Review, trace: Trace) -> Work:
    tools = (
        f"nvcc {toolchain.find_toolkit().version}, " * bool(trace.units()) + f"torch {trace.torch.partition('+')[0]}"
    )
    return Work(measurement_of(review.record), trace.text_digest(), trace.code_digest(), tools)


def _compare_traces(reviews: Sequence[Review], checkout: Checkout, history: History, pool: ThreadPoolExecutor) -> None:
    found = _trace([(review, checkout) for review in reviews], pool)
    for review in reviews:
        if review not in found and not checkout.is_unedited(review.record):
            review.doubt = "its source has changed, and only a bundled solution on a GPU can be planned"
        elif review in found and not found[review].steps:
            review.doubt = "its reference no longer has this case"
    undecided = [r for r in found if not r.doubt and not (r.work and r.work.text == found[r].text_digest())]
    _build((found[review] for review in undecided), pool)
    now = {review: _work(review, found[review]) for review in undecided}

    def is_comparable(review: Review) -> bool:
        return review.work is not None and (
            review.work.tools == now[review].tools or review.work.code == now[review].code
        )

    for review in undecided:
        if checkout.is_unedited(review.record):
            review.work = now[review]
    earlier = [(review, history.valid_checkout(review.record)) for review in undecided if not is_comparable(review)]
    before = _trace([(review, old) for review, old in earlier if old], pool)
    _build(before.values(), pool)
    for review in undecided:
        review.work = _work(review, before[review]) if review in before else review.work
        if not is_comparable(review):
            known = f"is known only by {review.work.tools}" if review.work else "was never worked out"
            review.doubt = f"its work {known}, and git does not hold the source that it was valid for"
        elif review.work and review.work.code != now[review].code:
            review.doubt = "its work has changed"
        else:
            review.work = now[review]


def _review(record: Record, checkout: Checkout) -> Review:
    ledger = checkout.ledger(record)
    gpu = record.gpu or ledger.gpu
    return Review(record, ledger.work_of(record), Gpu.from_dict(gpu) if gpu else None)


def revalidate(root: Path) -> list[tuple[Record, str]]:
    """Brings the ledgers up to date. Returns each stored row with the reason why it is stale, or "" if it is not."""
    checkout = Checkout(root)
    reviews = [_review(record, checkout) for record in results.load(root / "results")]
    sources: dict[tuple[Path, ...], Source] = {}
    local, unsettled = [], []
    for review in reviews:
        record, files = review.record, tuple(checkout.files(review.record))
        if record.timing_method != TIMING_METHOD:
            review.doubt = "it was timed by another method"
        elif not all(path.is_file() for path in files) or record.status != "correct":
            review.doubt = "its source has changed" * checkout.is_stale(record)
        else:
            if files not in sources:
                sources[files] = Source(checkout.hashes(record), hash_without_comments(files, checkout.library))
            local.append(review)
            last = checkout.ledger(record).sources.get(record.solution)
            if not (
                review.work and review.work.same and last and last.without_comments == sources[files].without_comments
            ):
                unsettled.append(review)
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        with tempfile.TemporaryDirectory(prefix="kernelgauge-") as scratch:
            _compare_traces(unsettled, checkout, History(checkout, Path(scratch)), pool)
    except (BuildError, ToolchainError) as error:
        raise UsageError(f"the kernels cannot be built, so nothing was revalidated: {error}") from None
    finally:
        pool.shutdown(cancel_futures=True)
    changed = {}
    for review in local:
        if review.work:
            ledger = checkout.ledger(review.record)
            ledger.enter(review.record, replace(review.work, same=not review.doubt))
            ledger.sources[review.record.solution] = sources[tuple(checkout.files(review.record))]
            changed[ledger.path] = ledger
    for ledger in changed.values():
        ledger.write()
    return [(review.record, review.doubt) for review in reviews]
