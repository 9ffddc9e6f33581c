"""A grader that stays up, in this process or behind a URL."""

import atexit
import json
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from harness.batch.tasks import find_problems
from harness.errors import UsageError
from harness.options import Options
from harness.problem import submission
from harness.problem.locate import find_reference, level_of
from harness.record import Record
from harness.service import extra
from harness.service.intake import Intake, Pending

if TYPE_CHECKING:
    from harness.service.client import Client

Problem = str | os.PathLike[str]
Reply = str | Mapping[str, str]


class Grader:
    """Grades replies on every core and visible GPU, on the Ray cluster at `ray`, or by the service at `url`.

    `problems` are files, folders or a clone of KernelBench, whose problems can then be named. `jobs` is the number of
    builds at once, `out` a file for the verdicts, and `options` are those of `evaluate`. A service has its own of all
    these. It is sent `token`, or else $KERNELGAUGE_TOKEN, and may be away for `patience` seconds at a time.
    """

    def __init__(
        self,
        problems: Problem | Sequence[Problem] = (),
        *,
        jobs: int | None = None,
        ray: str | None = None,
        out: str | os.PathLike[str] | None = None,
        url: str | None = None,
        token: str | None = None,
        patience: float = 300.0,
        **options: Any,
    ) -> None:
        own = {"problems": problems or None, "jobs": jobs, "ray": ray, "out": out}
        if url is not None and (given := [*(name for name in own if own[name] is not None), *options]):
            raise UsageError(f"{given[0]} cannot go with url, since the service decides it: see kernelgauge serve")
        paths = [problems] if isinstance(problems, str | os.PathLike) else problems
        self._problems, self._is_remote = find_problems([os.fspath(path) for path in paths]), url is not None
        self._taker: Intake | Client
        if url is None:
            self._taker = Intake(Options.of(options), jobs, ray, Path(out) if out else None)
        else:
            self._taker = extra.load("client:Client")(url, token or os.environ.get(extra.TOKEN), patience)
        atexit.register(self.close)

    def _named(self, problem: Problem) -> tuple[dict[str, Any], dict[str, Path]]:
        """Returns the keys by which a line names the problem, and the problems among which that is."""
        if not isinstance(problem, str | os.PathLike):
            raise UsageError(f"the problem must be a name, a path or source text, but is {problem!r:.100}")
        if isinstance(problem, str) and "\n" in problem:
            return {"reference": problem}, {}
        if isinstance(problem, str) and (self._problems or self._is_remote):
            return {"problem": problem}, self._problems
        name, reference = find_reference(Path(problem))
        if self._is_remote:
            return {"problem": name, "reference": submission.read_text(reference), "level": level_of(reference)}, {}
        return {"problem": name}, {name: reference}

    def submit(self, problem: Problem, reply: Reply, **keys: Any) -> Pending:
        """Returns a future of the reply's records, which can be awaited, and cancelled even while it is judged.

        The reply is text, or a mapping of file names to text, and never a path. `keys` are further keys of a batch's
        line, such as `id` or `model`. The future raises UsageError if the problem or the machine is at fault.
        """
        if not isinstance(reply, str | Mapping):
            raise UsageError(f"a reply must be text, or a mapping of file names to text, but is {reply!r:.100}")
        named, problems = self._named(problem)
        entry = {name: value for name, value in named.items() if value is not None} | keys
        entry["id"] = uuid.uuid4().hex if keys.get("id") is None else keys["id"]
        try:
            line = json.dumps(entry | {"solution": reply if isinstance(reply, str) else dict(reply)})
        except (TypeError, ValueError, RecursionError) as error:
            raise UsageError(f"the reply and its keys must fit in JSON: {error}") from None
        return self._taker.submit(line, problems)[1] if isinstance(self._taker, Intake) else self._taker.submit(line)

    def map(
        self, problems: Problem | Iterable[Problem], replies: Iterable[Reply], **keys: Any
    ) -> Iterator[list[Record]]:
        """Submits all the replies, to one problem or each to its own, and yields their records in order.

        If one raises, or the loop over them is left early, the rest are cancelled.
        """
        if isinstance(replies, str | Mapping):
            raise UsageError("map takes a list of replies, and submit takes one")
        replies = list(replies)
        each = [problems] * len(replies) if isinstance(problems, str | os.PathLike) else list(problems)
        if len(each) != len(replies):
            raise UsageError(f"there are {len(each)} problem(s) for {len(replies)} replies")
        return _in_order(submit_all(self, [(*pair, keys) for pair in zip(each, replies, strict=True)]))

    def close(self) -> None:
        """Cancels the jobs that have no verdict yet."""
        atexit.unregister(self.close)
        self._taker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def cancel_all(jobs: Sequence[Pending]) -> None:
    """Starts from the back, so that no waiting job takes the place of a running one."""
    for job in reversed(jobs):
        job.cancel()


def submit_all(grader: Grader, requests: Iterable[tuple[Problem, Reply, dict[str, Any]]]) -> list[Pending]:
    """Submits all or none."""
    jobs: list[Pending] = []
    try:
        for problem, reply, keys in requests:
            jobs.append(grader.submit(problem, reply, **keys))
    except BaseException:
        cancel_all(jobs)
        raise
    return jobs


def _in_order(jobs: Sequence[Pending]) -> Iterator[list[Record]]:
    try:
        for job in jobs:
            yield job.result()
    finally:
        cancel_all(jobs)
