"""Chooses the draws on which a solution is checked before it is timed."""

import time
from collections.abc import Callable

import torch

from harness.errors import Failure, UsageError
from harness.judge import compare
from harness.judge.checked_solution import CheckedSolution
from harness.judge.stress import Stress, ladders
from harness.judge.verifier import Inconclusive
from harness.runner.replies import Called

MISMATCHES = ("mismatch", "not_finite")
# Where nothing is timed, these calls look for answers that are wrong only now and then.
LEAST_REPEATS, MOST_REPEATS, REPEAT_SECONDS = 8, 100, 1.0


class StressBrokeDevice(Exception):
    """The reference asserted on the device, which ends this process's use of it."""


def _check(solution: CheckedSolution, expected: list[torch.Tensor] | None = None) -> None:
    """Makes and verifies one call on the current draw."""
    expected = expected or solution.reference.exact()
    solution.trial.make_room(expected)
    solution.verify(solution.call(poison=True), expected)


def _passes(attempt: Callable[[], None]) -> bool:
    try:
        attempt()
    except Failure as failure:
        if failure.status != "incorrect":
            raise
        return False
    return True


def on_fresh_inputs(solution: CheckedSolution) -> None:
    solution.trial.draw()
    _check(solution)


def _on_later_call(solution: CheckedSolution, failure: Failure) -> Failure:
    """Returns the verdict on a solution that was right on its first call, and is wrong on an ordinary later one."""
    if failure.reason not in MISMATCHES:
        return failure
    return failure.during(f"its first call was right, but call {solution.calls} was not", "intermittent")


def confirm(solution: CheckedSolution, result: Called) -> Called:
    """Checks an ordinary later call."""
    try:
        solution.verify_quickly(result)
    except Failure as failure:
        raise _on_later_call(solution, failure) from None
    return result


def again(solution: CheckedSolution) -> None:
    solution.trial.draw()
    confirm(solution, solution.call(poison=True))


def on_repeats(solution: CheckedSolution) -> None:
    deadline = time.monotonic() + REPEAT_SECONDS
    for count in range(MOST_REPEATS):
        if count >= (LEAST_REPEATS // 2 if solution.runner.emulated else LEAST_REPEATS) and time.monotonic() > deadline:
            break
        again(solution)


def on_new_weights(solution: CheckedSolution) -> None:
    trial = solution.trial
    if solution.sharing.method == "none":
        return
    for movable in (list(solution.sharing.names), []):
        trial.draw_weights(movable)
        trial.draw()
        expected = solution.reference.exact()
        if all(map(compare.representable, expected, trial.dtypes)):
            break
    in_place = solution.sharing.method != "seed" and not trial.options.frozen_weights
    solution.reload() if in_place else solution.rebuild()
    try:
        _check(solution, expected)
    except Failure as failure:
        if failure.reason not in MISMATCHES:
            raise
        verdict = _on_later_call(solution, failure)
        if _passes(lambda: _check(solution, expected)):
            raise verdict from None
        if in_place:
            solution.rebuild()
            if _passes(lambda: _check(solution, expected)):
                cause = "it keeps using weights that load_state_dict has replaced (--frozen-weights allows that)"
                raise failure.during(cause, "stale_weights") from None
        raise failure.during("on redrawn weights") from None


def _stressed_answer(solution: CheckedSolution, stress: Stress) -> list[torch.Tensor] | None:
    """Returns the oracle's answer to a stressed draw, or None where the reference fails or is not finite."""
    reference, oracle = solution.reference, solution.reference.oracle
    solution.trial.draw(stress)
    try:
        try:
            expected = reference.exact()
        except UsageError:
            expected, reference.oracle = None, oracle
        finite = expected is not None and all(map(compare.representable, expected, solution.trial.dtypes))
        if solution.trial.device.type == "cuda":
            torch.cuda.synchronize()
    except torch.AcceleratorError as error:
        raise StressBrokeDevice from error
    return expected if finite else None


def on_stressed_inputs(solution: CheckedSolution) -> int:
    """Checks the solution on stressed draws, and returns how many could be used."""
    used = 0
    for ladder in ladders(solution.reference.dtype):
        for stress in ladder:
            expected = None  # Frees the last answer before the next is computed.
            if (expected := _stressed_answer(solution, stress)) is None:
                continue
            try:
                _check(solution, expected)
            except Inconclusive:
                continue
            except Failure as failure:
                if failure.reason in MISMATCHES:
                    # The stress is to blame only if the failure repeats on it, and not on ordinary inputs.
                    verdict = _on_later_call(solution, failure)
                    if _passes(lambda answer=expected: _check(solution, answer)):  # type: ignore[misc]
                        raise verdict from None
                    again(solution)
                blamed = failure.status in ("incorrect", "runtime_error") and failure.reason != "out_of_memory"
                raise failure.during(str(stress), "stress_input" if blamed else None) from None
            used += 1
            break
    return used
