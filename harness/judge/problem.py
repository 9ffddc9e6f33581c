"""Loads a problem's reference file, and reads its model, its cases and what it declares."""

import contextlib
import copy
import inspect
import signal
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from harness.errors import Failure, UsageError, one_line
from harness.options import Options, Run
from harness.problem import models, sizes
from harness.problem.source import run_module

Mode = contextlib.AbstractContextManager[Any]  # It watches or adjusts the PyTorch calls that are made inside it.

DEFAULT_CASE = "default"
LEAST_REFERENCE_SECONDS = 60.0


def reference_seconds(options: Options) -> float:
    return max(options.timeout, LEAST_REFERENCE_SECONDS)


class Problem:
    def __init__(self, name: str, path: Path, options: Options) -> None:
        self.name, self.path, self._seconds = name, path, reference_seconds(options)
        with self.blamed("loading its file"):
            self._module = run_module(path, "kernelgauge_entry")
        for required in ("Model", "get_inputs", "get_init_inputs"):
            if not callable(getattr(self._module, required, None)):
                raise UsageError(f"the reference {path} does not define {required}")
        self.model = self._module.Model
        self.sizes: dict[int, int] = {}  # What stands in place of each number of its source that was replaced.
        self.cases = self._names("CASES") or [DEFAULT_CASE]
        self.check_cases = self._names("CHECK_CASES")
        self.allows_tf32: bool | None = getattr(self._module, "ALLOW_TF32", None)
        self.allows_stress = bool(getattr(self._module, "STRESS", True))
        self.has_backward = bool(getattr(self._module, "BACKWARD", False))
        self._trains = bool(getattr(self._module, "TRAIN_MODE", False))
        self.dtypes, self.layouts = self._names("DTYPES"), self._names("LAYOUTS") or ["channels_first"]

    def numbers(self) -> set[int]:
        """Lists the numbers that `resized` can replace."""
        return sizes.resized(self.path.read_bytes(), {})[1]

    def resized(self, replacements: dict[int, int]) -> "Problem":
        """Returns the problem whose source has other numbers."""
        other, module = copy.copy(self), types.ModuleType(self._module.__name__)
        module.__file__, (tree, _) = str(self.path), sizes.resized(self.path.read_bytes(), replacements)
        with self.blamed("loading its file with other sizes"):
            exec(compile(tree, str(self.path), "exec", dont_inherit=True), vars(module))
        other._module, other.model, other.sizes = module, module.Model, replacements
        return other

    def _names(self, attribute: str) -> list[str]:
        names = getattr(self._module, attribute, ())
        if not isinstance(names, dict | list | tuple) or not all(isinstance(name, str) for name in names):
            raise UsageError(f"{attribute} of the reference {self.path} must be a dict or list of names")
        return list(names)

    @contextlib.contextmanager
    def blamed(self, doing: str) -> Iterator[None]:
        """Runs the problem's own code. An error is the problem's, and a hang ends this process by SIGALRM."""
        signal.setitimer(signal.ITIMER_REAL, self._seconds)
        try:
            yield
        except (Failure, UsageError, torch.OutOfMemoryError, MemoryError):
            raise
        except (Exception, SystemExit) as error:
            if "DefaultCPUAllocator" in str(error):
                raise MemoryError(str(error)) from error
            raise UsageError(f"the reference {self.path} is broken: {doing} raised {one_line(error)}") from error
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)

    def _ask(self, name: str, case: str) -> Any:
        function = getattr(self._module, name)
        # Called without arguments, each function gives the default case.
        implicit = case == self.cases[0] and (case == DEFAULT_CASE or not inspect.signature(function).parameters)
        with self.blamed(f"{name}({'' if implicit else repr(case)})"):
            return function() if implicit else function(case)

    def _arguments(self, name: str, case: str) -> list[Any]:
        arguments = self._ask(name, case)
        if not isinstance(arguments, list | tuple):
            raise UsageError(f"{name} of the reference {self.path} must return a list, not {type(arguments).__name__}")
        return list(arguments)

    def inputs(self, case: str) -> list[Any]:
        return self._arguments("get_inputs", case)

    def init_inputs(self, case: str) -> list[Any]:
        return self._arguments("get_init_inputs", case)

    def call(
        self, model: nn.Module, arguments: list[Any], mode: Mode | None = None, grad: bool = False
    ) -> tuple[list[torch.Tensor], list[str]]:
        """Runs a forward pass under `mode`, and returns its outputs as tensors, and the keys of its dicts."""
        with self.blamed("its forward pass"), torch.set_grad_enabled(grad):
            with mode or contextlib.nullcontext():
                result = model(*arguments)
            if not (outputs := models.flatten(result)):
                raise ValueError("it returned nothing")
            exact = {float: torch.float64}
            tensors = (y if isinstance(y, torch.Tensor) else torch.tensor(y, dtype=exact.get(type(y))) for y in outputs)
            return [y.resolve_conj().resolve_neg() for y in tensors], models.keys(result)

    def mode(self, options: Options) -> str:
        return "train" if self._trains else options.mode

    def flops(self, case: str) -> float | None:
        return self._ask("get_flops", case) if hasattr(self._module, "get_flops") else None

    def plan(self, options: Options, on_gpu: bool) -> list[Run]:
        """Lists the runs to judge. Without a GPU, the check cases stand in for the default case and for `all`."""
        known = self.cases + self.check_cases
        stand_ins = self.check_cases if not on_gpu and not options.only_case else []
        cases = [] if options.cases else stand_ins or self.cases[:1]
        for case in options.cases:
            if case not in (*known, "all"):
                raise UsageError(f"the problem {self.name} has no case {case!r}: choose from {', '.join(known)} or all")
            cases += (stand_ins or self.cases) if case == "all" else [case]
        dtypes: list[str | None] = [*options.dtypes] or [None]
        return [
            Run(case, dtype, layout, backward)
            for case in dict.fromkeys(cases)
            for dtype in dtypes
            for layout in options.layouts
            for backward in (False, True)[: 1 + options.backward]
        ]

    def scored(self, on_gpu: bool) -> list[Run]:
        """Lists the leaderboard's runs."""
        return self.plan(
            Options(cases="all", dtypes=self.dtypes, layouts=self.layouts, backward=self.has_backward), on_gpu
        )

    def other_cases(self, case: str) -> list[str]:
        """Lists the other cases on which a solution to `case` is checked."""
        return [other for other in self.check_cases or self.cases if other != case]
