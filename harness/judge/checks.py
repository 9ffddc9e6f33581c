"""The draws on which a solution is checked before it is timed."""

import time
from collections.abc import Callable

import torch

from harness.errors import Failure, UsageError
from harness.judge import compare
from harness.judge.bout import Bout, Result
from harness.judge.referee import Inconclusive
from harness.judge.stress import Stress, ladders

MISMATCHES = ("mismatch", "not_finite")
# Where nothing is timed, these calls look for answers that are wrong only now and then.
LEAST_REPEATS, MOST_REPEATS, REPEAT_SECONDS = 8, 100, 1.0


class StressBrokeDevice(Exception):
    """The reference asserted on the device, which ends this process's use of it."""


def _check(bout: Bout, expected: list[torch.Tensor] | None = None) -> None:
    """One call on the current draw."""
    expected = expected or bout.reference.exact()
    bout.trial.make_room(expected)
    bout.verify(bout.call(poison=True), expected)


def _passes(attempt: Callable[[], None]) -> bool:
    try:
        attempt()
    except Failure as failure:
        if failure.status != "incorrect":
            raise
        return False
    return True


def on_fresh_inputs(bout: Bout) -> None:
    bout.trial.draw()
    _check(bout)


def _on_later_call(bout: Bout, failure: Failure) -> Failure:
    """The verdict on a solution that was right on its first call, and is wrong on an ordinary later one."""
    if failure.reason not in MISMATCHES:
        return failure
    return failure.during(f"its first call was right, but call {bout.calls} was not", "intermittent")


def confirm(bout: Bout, result: Result) -> Result:
    """Checks an ordinary later call."""
    try:
        bout.verify_quickly(result)
    except Failure as failure:
        raise _on_later_call(bout, failure) from None
    return result


def again(bout: Bout) -> None:
    bout.trial.draw()
    confirm(bout, bout.call(poison=True))


def on_repeats(bout: Bout) -> None:
    deadline = time.monotonic() + REPEAT_SECONDS
    for count in range(MOST_REPEATS):
        if count >= (LEAST_REPEATS // 2 if bout.solution.emulated else LEAST_REPEATS) and time.monotonic() > deadline:
            break
        again(bout)


def on_new_weights(bout: Bout) -> None:
    trial = bout.trial
    if bout.sharing.method == "none":
        return
    for movable in (list(bout.sharing.names), []):
        trial.draw_weights(movable)
        trial.draw()
        expected = bout.reference.exact()
        if all(map(compare.representable, expected, trial.dtypes)):
            break
    in_place = bout.sharing.method != "seed" and not trial.options.frozen_weights
    bout.reload() if in_place else bout.rebuild()
    try:
        _check(bout, expected)
    except Failure as failure:
        if failure.reason not in MISMATCHES:
            raise
        verdict = _on_later_call(bout, failure)
        if _passes(lambda: _check(bout, expected)):
            raise verdict from None
        if in_place:
            bout.rebuild()
            if _passes(lambda: _check(bout, expected)):
                context = "it keeps using weights that load_state_dict has replaced (--frozen-weights allows that)"
                raise failure.during(context, "stale_weights") from None
        raise failure.during("on redrawn weights") from None


def _stressed_answer(bout: Bout, stress: Stress) -> list[torch.Tensor] | None:
    """The oracle's answer to a stressed draw, or None where the reference fails or is not finite."""
    reference, oracle = bout.reference, bout.reference.oracle
    bout.trial.draw(stress)
    try:
        try:
            expected = reference.exact()
        except UsageError:
            expected, reference.oracle = None, oracle
        finite = expected is not None and all(map(compare.representable, expected, bout.trial.dtypes))
        if bout.trial.device.type == "cuda":
            torch.cuda.synchronize()
    except torch.AcceleratorError as error:
        raise StressBrokeDevice from error
    return expected if finite else None


def on_stressed_inputs(bout: Bout) -> int:
    """Returns how many stressed draws could be used."""
    used = 0
    for ladder in ladders(bout.reference.dtype):
        for stress in ladder:
            expected = None  # Frees the last answer before the next is computed.
            if (expected := _stressed_answer(bout, stress)) is None:
                continue
            try:
                _check(bout, expected)
            except Inconclusive:
                continue
            except Failure as failure:
                if failure.reason in MISMATCHES:
                    # The stress is to blame only if the failure repeats on it, and not on ordinary inputs.
                    verdict = _on_later_call(bout, failure)
                    if _passes(lambda answer=expected: _check(bout, answer)):  # type: ignore[misc]
                        raise verdict from None
                    again(bout)
                blamed = failure.status in ("incorrect", "runtime_error") and failure.reason != "out_of_memory"
                raise failure.during(str(stress), "stress_input" if blamed else None) from None
            used += 1
            break
    return used
