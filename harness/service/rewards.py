"""Turns records into rewards, and offers these as TRL and verl call for them."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from harness.errors import UsageError
from harness.record import Record
from harness.scoring.grades import LEAST_CUSTOM_SHARE, Grade
from harness.service.errors import FAULTS
from harness.service.grader import Grader, cancel_all, submit_all
from harness.service.intake import Pending

FOR_BEING_CORRECT = 0.5  # The rest, up to 1, is for speed.

Completion = str | Sequence[Mapping[str, Any]]


def reward(records: Sequence[Record]) -> float | None:
    """Returns 0 for any failure or for leaving the work to PyTorch, and from 0.5 to 1 by the speed-up otherwise.

    A solution that this machine or its problem left `not_judged` gets None, which stands for no reward at all.
    """
    grade = Grade.of(records)
    if not grade.correct:
        return None if grade.status == "not_judged" else 0.0
    if grade.custom_share is None:
        warnings.warn(
            "a correct solution gets 0, since the share of its own kernels was not measured: "
            "grade with --require-custom, or require_custom=True",
            stacklevel=2,
        )
    if (grade.custom_share or 0) < LEAST_CUSTOM_SHARE:
        return 0.0
    is_doubted = grade.under_floor or any(record.time_confirmed is False for record in records)
    speedup = 0.0 if is_doubted else grade.eager or 0.0
    return FOR_BEING_CORRECT + (1 - FOR_BEING_CORRECT) * speedup / (1 + speedup)


def _records_of(job: Pending) -> list[Record] | None:
    """A bad request, or a service that stays away, raises: it would leave every other reply without a reward too."""
    try:
        return job.result()
    except tuple(FAULTS.values()) as error:
        warnings.warn(f"a reply gets no reward: {error}", stacklevel=2)
        return None


def _text_of(completion: Completion) -> str:
    """A conversation's answer is the assistant's last message."""
    if isinstance(completion, str):
        return completion
    content = next((each.get("content") for each in reversed(completion) if each["role"] == "assistant"), None) or ""
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)


class TrlReward:
    """A reward function for TRL's trainers. The data set names each row's `problem`, or holds its `reference`."""

    def __init__(self, grader: Grader, score: Callable[[list[Record]], float | None] = reward) -> None:
        self.__name__ = "kernelgauge"  # TRL logs the rewards under this name.
        self._grader, self._score = grader, score

    def __call__(self, completions: Sequence[Completion], **columns: Any) -> list[float | None]:
        names, references = (columns.get(key) or [None] * len(completions) for key in ("problem", "reference"))
        step = {"step": state.global_step} if (state := columns.get("trainer_state")) else {}
        requests = []
        for completion, name, reference in zip(completions, names, references, strict=True):
            if not (name or reference):
                raise UsageError('each row of the data set needs a "problem" or a "reference"')
            keys = {"reference": reference} if name and reference else {}
            requests.append((name or reference, _text_of(completion), step | keys))
        jobs = submit_all(self._grader, requests)
        try:
            return [self._score(records) if records else None for records in map(_records_of, jobs)]
        finally:
            cancel_all(jobs)


@functools.cache
def _grader_at(url: str) -> Grader:
    return Grader(url=url)


async def verl_reward(
    data_source: str, solution_str: str, ground_truth: str, *, url: str, ungraded: float = 0.0, **_: Any
) -> dict[str, float]:
    """A reward function for verl, which asks the service at `url`. `ground_truth` is a problem's name or source.

    verl cannot leave a reply out, so one with no reward has the score `ungraded`, and `graded` is 0.
    """
    job = _grader_at(url).submit(ground_truth, solution_str, data_source=str(data_source))
    with contextlib.suppress(UsageError):  # `_records_of` tells a fault from a refusal.
        await job
    score = reward(records) if (records := _records_of(job)) else None
    is_correct = bool(records and Grade.of(records).correct)
    return {"score": ungraded if score is None else score, "acc": float(is_correct), "graded": float(score is not None)}
