"""Judges one solution on the runs of one problem."""

import contextlib
import datetime
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from harness.build.journal import BuildEvent
from harness.errors import Failure
from harness.judge import attribution, checks, confirmation, floor, kernelbench, own_code, races, shrinking, timing
from harness.judge.checked_solution import CheckedSolution
from harness.judge.context import JobContext
from harness.judge.precompiler import Precompiler
from harness.judge.problem import Problem
from harness.judge.runner_client import RunnerClient
from harness.judge.size import Size, most_emulated_seconds, require_emulable, size_of
from harness.judge.surroundings import surroundings_of
from harness.judge.trial import Trial
from harness.options import Run
from harness.problem.further_inputs import FurtherInputs
from harness.problem.kernels import GpuCode, gpu_code
from harness.problem.locate import level_of
from harness.problem.sizes import numbers_in
from harness.problem.source import source_hash
from harness.problem.submission import require_code
from harness.record import TIMING_METHOD, Record, Samples, Times
from harness.runner.requests import Drop

# Failures that every other run would only repeat, at the same cost.
FINAL_REASONS = ("timeout", "build_timeout", "emulation_timeout")


class Session:
    def __init__(self, context: JobContext, path: Path, runs: list[Run]) -> None:
        self.context, self.path, self.runs = context, path, runs
        self.options, self.problem, self.device = context.options, context.problem, context.device
        self._final: Failure | None = None
        self._fails_on_import = False
        self._calls: dict[Run, int] = {}  # Those that the present runner has finished, by case.
        self.samples: Samples | None = None  # Behind the last record.
        self._passed: set[Run] = set()
        self._next: RunnerClient | None = None  # The process for the run after this one.
        self._precompiler = Precompiler(context.server, self.problem, self.options, self.device)
        self._precompiling = False
        self._gpu_code = gpu_code(path) if self.device.type == "cpu" else GpuCode(False, frozenset())
        self._files = FurtherInputs(path) if context.job.tracks_inputs else None
        self._surroundings = surroundings_of(context.job, path, self.options)

    def judge(self, run: Run) -> Record:
        options, self.samples = self.options, None
        record = Record(
            problem=self.problem.name,
            solution=self.context.job.names.get(self.path, self.path.name),
            case=run.case,
            dtype=run.dtype or "float32",
            layout=run.layout,
            pass_="backward" if run.backward else "forward",
            device=torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "cpu",
            mode=self.problem.mode(options),
            frozen_weights=options.frozen_weights,
            only_case=options.only_case,
            seed=options.seed,
            source_hash=source_hash(self.path),
            reference_hash=source_hash(self.problem.path),
            timing_method=TIMING_METHOD,
            gpu=self.context.gpu,
            level=level_of(self.problem.path),
            date=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        )
        try:
            if self._final:
                raise self._final
            require_code(self.path)
            if self.device.type == "cuda":
                attribution.require_languages(self.path)
            self._judge_at_a_size(run, record)
        except Failure as failure:
            record.status, record.reason, record.message = failure.status, failure.reason, failure.message
            if self._fails_on_import:
                self._final = failure
            elif failure.reason in FINAL_REASONS and not self._final:
                self._final = failure.during(f"not run, since on the case {run.case}")
        if record.shrunk:
            record.message = ": ".join(filter(None, (shrinking.described(self.problem), record.message)))
        if options.kernelbench and not run.backward:
            record.kernelbench = kernelbench.verdict(record, self._start, self.context, self.path)
        record.versions = self.context.versions()
        record.batch_inputs = self._files.digests() if self._files else None
        return record

    def close(self) -> None:
        if self._next:
            self._next.close()
        self._next = None

    def _start(self) -> RunnerClient:
        given = self._gpu_code.found, self._files, self._surroundings
        return RunnerClient(self.context.server, self.path, None, self.options, None, *given)

    def _judge_at_a_size(self, run: Run, record: Record) -> None:
        full, options = self.context.problem, self.options

        def attempt(problem: Problem) -> None:
            self.problem = problem
            record.shrunk = {str(old): new for old, new in sorted(problem.sizes.items())} or None
            attribution.attributed(lambda: self._attempt(run, record), self.context, self.path)

        try:
            attempt(self.context.stand_in(run) if options.shrink and self.device.type == "cpu" else full)
        except Failure as failure:
            if not record.shrunk or self._fails_on_import or not shrinking.may_come_from_sizes(failure):
                raise
            numbers = numbers_in(self.path, *[full.path] * options.kernelbench)
            attempt(shrinking.suited(full, run, options, numbers, failure))

    def _attempt(self, run: Run, record: Record) -> None:
        record.flags, self._fails_on_import, self._calls = [], False, {}
        try:
            with attribution.within_memory(), contextlib.ExitStack() as stack:
                self._evaluate(run, record, stack)
        except Failure as failure:
            if failure.reason == "emulation_timeout" and not self._may_be_slow_by_emulation():
                limit = f"it ran for more than the time limit of {self.options.timeout:g} s (--timeout)"
                raise Failure("timeout", "timeout", f"{limit}, which emulation does not explain") from None
            if failure.status == "not_judged" and self.options.require_custom:
                own_code.require_more_than_borrowed(self._gpu_code, failure)
            raise

    def _may_be_slow_by_emulation(self) -> bool:
        calls = self._calls.items() if self.device.type == "cpu" else ()
        given = self.options, self._gpu_code.interpreted
        most = sum((count + 1) * most_emulated_seconds(self.problem, run, *given) for run, count in calls)
        return most > self.options.timeout

    @contextlib.contextmanager
    def _calling(self, solution: CheckedSolution) -> Iterator[None]:
        try:
            with races.explained(solution):
                yield
        finally:
            self._calls[solution.trial.run] = solution.calls

    def _evaluate(self, run: Run, record: Record, stack: contextlib.ExitStack) -> None:
        self._require_emulable(self.problem, run, self._gpu_code.found)
        # Each run gets a new process, which starts while the reference is prepared and ends before its buffers do.
        runner, self._next = self._next or self._start(), None
        stack.callback(_enter_output, runner, record)
        self.context.progress("running the reference")

        def end_runners() -> None:
            runner.close()
            self.close()

        with attribution.unless_hoarded(end_runners, self.device):
            trial = stack.enter_context(Trial(self.problem, run, self.options, self.device))
        stack.callback(runner.close)
        record.dtype, record.tf32 = str(trial.reference.dtype).removeprefix("torch."), trial.reference.tf32
        others = self._other_cases(run)
        stack.callback(self._precompiler.close)

        def on_event(event: BuildEvent) -> None:
            if event == "emulating":
                record.emulated = True
                if self.device.type == "cpu":
                    require_emulable(self.problem, run, Size(trial.elements))
            elif event == "building":
                self.context.progress("building")
                if runner.replied and not self._precompiling and self.device.type == "cuda":
                    self._precompiling = True
                    self._precompiler.start(self.path, None, self._still_to_build(run), self._surroundings)

        runner.on_event = on_event
        self._load(runner)
        if self.device.type == "cuda" and run != self.runs[-1]:
            self._next = self._start()  # It makes its context during the checks.
        self._calls[run] = 0
        with attribution.unless_hoarded(end_runners, self.device, trial.moved_bytes):
            solution = CheckedSolution(trial, runner)
            stack.callback(_enter_checks, solution, record)
            self._check(solution, others, record)
            self.context.progress("building for later runs")
            self._precompiler.finish()
            self.context.precompiler.finish()
            if self._next:
                self._next.settle()
            with self._calling(solution):
                self._measure(solution, record)
        self._passed.add(run)

    def _require_emulable(self, problem: Problem, run: Run, emulated: bool) -> None:
        if (emulated or self.options.shrink) and self.device.type == "cpu":
            require_emulable(problem, run, size_of(problem, run, self.options))

    def _load(self, runner: RunnerClient) -> None:
        self.context.progress("loading the solution")
        try:
            runner.await_load()
        except Failure as failure:
            if failure.reason == "exception":
                failure = failure.during("on import", "import_error")
            self._fails_on_import = failure.reason != "too_large"
            raise failure from None

    def _other_cases(self, run: Run) -> list[str]:
        """Lists the other cases to check, without those that have a record of their own or have passed before."""
        cases = [] if self.options.only_case else self.problem.other_cases(run.case)
        return [case for case in cases if replace(run, case=case) not in (*self.runs, *self._passed)]

    def _still_to_build(self, current: Run) -> list[Run]:
        """Lists the runs after `current`, starting with its own other cases, since those are wanted first."""
        runs = self.runs[self.runs.index(current) :]
        wanted = [each for run in runs for each in (run, *(replace(run, case=c) for c in self._other_cases(run)))]
        return list(dict.fromkeys(wanted))[1:]

    def _check(self, solution: CheckedSolution, others: list[str], record: Record) -> None:
        progress, run, full = self.context.progress, solution.trial.run, self.context.problem
        with self._calling(solution):
            progress("checking fresh inputs and weights")
            checks.on_weights(solution)
            progress("checking stressed inputs")
            stresses = self.options.stress and self.problem.allows_stress
            record.stress_draws = checks.on_stressed_inputs(solution) if stresses else 0
            checks.on_gradients_without_steps(solution)
            progress("checking for a systematic error")
            checks.on_bias(solution)
        for case in others:
            progress(f"checking the case {case}")
            try:
                self._require_emulable(full, replace(run, case=case), solution.runner.emulated)
                with (
                    attribution.within_memory(),
                    Trial(full, replace(run, case=case), self.options, self.device) as trial,
                ):
                    if solution.runner.emulated and self.device.type == "cpu":
                        require_emulable(full, trial.run, Size(trial.elements))
                    with self._calling(other := CheckedSolution(trial, solution.runner)):
                        checks.on_weights(other, redraw=False)
                    solution.verifier.excused += other.verifier.excused
                    solution.runner.ask(Drop(trial.number))
            except Failure as failure:
                if failure.reason != "too_large":
                    raise failure.during(f"on the problem's other case {case} (--only-case leaves it out)") from None
                record.flags.append(f"case_skipped:{case}")
            self._passed.add(replace(run, case=case))

    def _measure(self, solution: CheckedSolution, record: Record) -> None:
        runner, samples, least = solution.runner, None, None
        notes: list[str] = []
        unrun = self.device.type == "cpu" and self._gpu_code.found  # What would be timed is then a fallback.
        if runner.emulated or unrun or self.problem.sizes or not self.options.timing or not solution.trial.elements:
            self.context.progress("checking repeated calls")
            checks.on_repeats(solution)
        else:
            samples, least = self._time(solution, self.context.job.baselines.get(record.run), notes)
        if self.device.type == "cpu":
            own_code.require_kernels_ran(solution, self._gpu_code, record)
        if runner.emulated:
            notes.append("its kernels ran on the CPU under emulation, so there is no time")
        self.context.progress("profiling")
        own_code.enter_share(solution, self.context.turns, record)
        if len(solution.doubts) > solution.passes:  # This comes last, since any failure outweighs it.
            message = f"most draws can say nothing of it, since {solution.doubts[0]}"
            raise Failure("not_judged", "unreliable_reference", message)
        if samples:
            timing.enter(samples, self.device, record)
            if least:
                least.enter(record)
        self.samples, record.message = samples, "; ".join(notes)

    def _time(
        self, solution: CheckedSolution, timed: Times | None, notes: list[str]
    ) -> tuple[Samples, floor.Floor | None]:
        """Times the solution. `timed` holds the baselines' times, if they were taken beside another solution."""
        baselines = self.context.baselines
        if not timed:
            baselines.settle()
        late = solution.trial.run in self.context.precompiler.late
        with self.context.turns.alone():
            self.context.progress("timing")
            samples = timing.measure(solution, baselines, () if timed else baselines.names, notes, compiles=not late)
            least = floor.of(solution.trial) if self.device.type == "cuda" else None
        if timed:
            samples = replace(samples, baselines=timed, paired=False)
        if name := confirmation.control_of(samples, self.device):
            baselines[name].settle()
            with self.context.turns.alone():
                self.context.progress("confirming the time")
                samples = confirmation.confirmed(samples, solution, name, baselines[name], notes)
            if not samples.baselines:
                baselines.discard(name)
        baselines.drop(solution.trial.number)
        return samples, least


def _enter_output(runner: RunnerClient, record: Record) -> None:
    record.output = runner.close() or None


def _enter_checks(solution: CheckedSolution, record: Record) -> None:
    reference = solution.reference
    record.oracle = record.dtype if reference.oracle == "native" else reference.oracle
    record.weights, record.checked_calls = solution.sharing.method, solution.calls
    record.extra_memory_bytes, record.plans = solution.extra_bytes, solution.runner.builds.winners or None
    record.atol, record.rtol = solution.verifier.tolerances or (None, None)
    record.excused_elements, record.inconclusive_draws = solution.verifier.excused, len(solution.doubts)
    record.flags += ["reused_output"] * solution.reuses_outputs + ["folded"] * solution.runner.builds.folded
