"""Finds out whether a solution's own kernels ran, and how much of the work they did."""

import contextlib
from dataclasses import replace

from harness.device.turns import Turns
from harness.errors import Failure
from harness.judge import checks
from harness.judge.checked_solution import CheckedSolution
from harness.problem.kernels import GpuCode
from harness.problem.work import WorkCounter
from harness.profiling import ncu
from harness.profiling.target import Target
from harness.record import Record
from harness.runner.replies import Work

LEAST_CUSTOM_SHARE = 0.5


def _work_left_to_pytorch(solution: CheckedSolution) -> Work:
    solution.trial.draw()
    return checks.confirm(solution, solution.call(count_work=True)).work or Work(0, False)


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
        if _work_left_to_pytorch(solution).computes:
            message = f"its kernel {idle[0]} never ran while PyTorch did some of the work, so a GPU may run other code"
            raise Failure("not_judged", "needs_gpu", message)
        record.flags += [f"kernel_not_run:{name}" for name in idle[:10]]


def _counted_share(solution: CheckedSolution) -> float:
    """Returns the share of the reference's work that is not left to PyTorch, since a CPU's times say nothing."""
    left, reference = _work_left_to_pytorch(solution).amount, solution.reference
    forward, both = WorkCounter(), WorkCounter()
    if reference.gradients:  # Only the backward pass counts.
        with forward:
            replace(reference, gradients=None).native()
        with both:
            reference.native()
    else:
        reference.native(mode=both)
    return max(1 - left / max(both.work - forward.work, 1), 0.0)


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
    if not on_gpu and trial.elements and not runner.builds.extensions:
        record.custom_share = 0.0
    elif not on_gpu and trial.elements and options.require_custom:
        record.custom_share = _counted_share(solution)
    if (options.profile and not runner.emulated) or (on_gpu and (options.timing or options.require_custom)):
        trial.draw()
        with turns.alone() if options.profile or options.require_custom else contextlib.nullcontext():
            kernels = checks.confirm(solution, solution.call(profile=True, resources=options.profile)).kernels or []
        record.kernels = kernels if options.profile else None
        if on_gpu and (total := sum(kernel.time_ms for kernel in kernels)):
            record.custom_share = sum(kernel.time_ms for kernel in kernels if kernel.custom) / total
    if options.ncu:
        with turns.alone():
            record.ncu_error = ncu.enter_counters([k for k in record.kernels or () if k.custom], _target(solution))
    if not options.require_custom or not trial.elements:
        return
    if record.custom_share is None:
        raise Failure("not_judged", "no_profile", "the profiler saw no kernel, so --require-custom cannot be judged")
    if record.custom_share < LEAST_CUSTOM_SHARE:
        share = f"take {record.custom_share:.0%} of its time" if on_gpu else f"do {record.custom_share:.0%} of the work"
        raise Failure("incorrect", "not_custom", f"its own kernels {share}, and --require-custom asks for half")
