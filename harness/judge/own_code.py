"""Finds out whether a solution's own kernels ran, and how much of the work they did."""

import contextlib
from dataclasses import replace
from pathlib import Path

import torch

from harness.device.turns import Turns
from harness.errors import Failure
from harness.judge import checks
from harness.judge.checked_solution import CheckedSolution
from harness.problem.kernels import GpuCode
from harness.problem.work import WorkCounter
from harness.profiling import ncu
from harness.profiling.target import Target
from harness.record import KernelTime, Record
from harness.runner.profile import profiled
from harness.runner.replies import Work
from harness.scoring.grades import LEAST_CUSTOM_SHARE


def _counted_call(solution: CheckedSolution) -> Work:
    solution.trial.draw()
    return checks.confirm(solution, solution.call(count_work=True)).work or Work(0, False)


def require_more_than_borrowed(code: GpuCode, failure: Failure) -> None:
    """Fails a solution that this machine cannot judge, if its source shows that no GPU would find it custom."""
    if code.borrows_all:
        message = "its only kernels are those of kernelgauge, and --require-custom asks for its own"
        raise Failure("incorrect", "not_custom", message) from failure


def require_kernels_ran(solution: CheckedSolution, code: GpuCode, record: Record) -> None:
    """Without a GPU, raises Failure if a fallback may have done the work of a kernel that a GPU would run."""
    runner = solution.runner
    if not (code.found or runner.emulated) or not solution.trial.elements:
        return
    if not solution.launches:
        state = (
            "built CUDA but launched none in its calls" if runner.emulated else "holds GPU code that was never built"
        )
        refusal = f" (a launch was refused: {runner.builds.refusal})" * bool(runner.builds.refusal)
        raise Failure("not_judged", "needs_gpu", f"it {state}{refusal}, so a GPU may run other code")
    ran = set(runner.builds.kernels)
    # A kernel that ran under a name which the source does not show got that name from a macro or a template.
    if len(idle := sorted(code.kernels - ran)) > len(ran - code.kernels):
        if _counted_call(solution).computes:
            message = f"its kernel {idle[0]} never ran while PyTorch did some of the work, so a GPU may run other code"
            raise Failure("not_judged", "needs_gpu", message)
        record.flags += [f"kernel_not_run:{name}" for name in idle[:10]]


def _counted_share(solution: CheckedSolution) -> float:
    """Returns the share of the reference's work that is not left to PyTorch or to the library.

    The FLOPs of emulated kernels are unknown, so their times divide the rest between its own and the library's.
    """
    left, reference = _counted_call(solution), solution.reference
    forward, both = WorkCounter(), WorkCounter()
    if reference.gradients:  # Only the backward pass counts.
        with forward:
            replace(reference, gradients=None).native()
        with both:
            reference.native()
    else:
        reference.native(mode=both)
    own = left.own_ns / (left.own_ns + left.borrowed_ns) if left.borrowed_ns else 1.0
    return own * max(1 - left.amount / max(both.work - forward.work, 1), 0.0)


def _profiler_works(device: torch.device) -> bool:
    """Says whether the profiler sees a kernel of this process, where no solution can interfere."""
    with profiled(Path(__file__), device, with_resources=False) as kernels:
        torch.ones(1, device=device).item()
    return bool(kernels)


def _profile(solution: CheckedSolution) -> list[KernelTime]:
    solution.trial.draw()
    return checks.confirm(solution, solution.call(profile=True, resources=solution.trial.options.profile)).kernels or []


def _target(solution: CheckedSolution) -> Target:
    trial, reference = solution.trial, solution.reference
    files = trial.problem.path, solution.runner.path
    return Target(
        *files, trial.options, trial.run.case, trial.recipe, reference.tf32, trial.inputs.written, reference.gradients
    )


def enter_share(solution: CheckedSolution, turns: Turns, record: Record) -> None:
    """Finds the share of the solution's own kernels. Call it last, since the profiler slows every later launch."""
    trial, runner = solution.trial, solution.runner
    options, on_gpu = trial.options, trial.device.type == "cuda"
    if not on_gpu and trial.elements and not solution.owns_extension:
        record.custom_share = 0.0
    elif not on_gpu and trial.elements and options.require_custom:
        record.custom_share = _counted_share(solution)
    if (options.profile and not runner.emulated) or (on_gpu and (options.timing or options.require_custom)):
        with turns.alone() if options.profile or options.require_custom else contextlib.nullcontext():
            kernels = _profile(solution)
            if options.require_custom and not kernels:  # The profiler loses its events now and then.
                kernels = _profile(solution)
        record.kernels = kernels if options.profile else None
        if on_gpu and (total := sum(kernel.time_ms for kernel in kernels)):
            record.custom_share = sum(kernel.time_ms for kernel in kernels if kernel.custom) / total
    if options.ncu:
        with turns.alone():
            record.ncu_error = ncu.enter_counters([k for k in record.kernels or () if k.custom], _target(solution))
    if not options.require_custom or not trial.elements:
        return
    if record.custom_share is None:
        if not _profiler_works(trial.device):
            raise Failure(
                "not_judged", "no_profile", "the profiler sees no kernel, so --require-custom cannot be judged"
            )
        record.custom_share = 0.0
    if record.custom_share < LEAST_CUSTOM_SHARE:
        share = f"take {record.custom_share:.0%} of its time" if on_gpu else f"do {record.custom_share:.0%} of the work"
        message = f"its own kernels {share}, and --require-custom asks for half"
        raise Failure("incorrect", "not_custom", f"{message}; those of PyTorch and of kernelgauge do not count")
