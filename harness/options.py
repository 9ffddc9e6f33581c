"""Says how to evaluate. The command's flags and the keywords of `evaluate` are these fields."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from harness.errors import UsageError

DTYPES = ("float32", "bfloat16", "float16", "float64")
LAYOUTS = ("channels_first", "channels_last")
BASELINES = ("eager", "cudnn", "compile")
MODES = ("eval", "train")
DEVICES = ("cuda", "cpu")
NCU_IS_UNCONFINED = (
    "ncu would run the solution outside the sandbox, so there can be either --ncu or --sandbox, "
    "which is the default for text: give --no-sandbox, or sandbox=False, if you trust the solution"
)


@dataclass(frozen=True)
class Run:
    case: str
    dtype: str | None  # None: as the problem makes its tensors.
    layout: str
    backward: bool


@dataclass(frozen=True)
class Options:
    cases: Sequence[str] = ()  # Empty: the default case, or the check cases where there is no GPU.
    dtypes: Sequence[str] = ()  # Empty: as the problem makes its tensors.
    layouts: Sequence[str] = ("channels_first",)
    backward: bool = False
    mode: str = "eval"
    device: str | None = None
    seed: int | None = None
    atol: float | None = None
    rtol: float | None = None
    tf32: bool = True
    stress: bool = True
    frozen_weights: bool = False
    only_case: bool = False
    require_custom: bool = False
    timing: bool = True
    timing_seconds: float | None = None  # The most for one run's rounds. None: 2 on a GPU, and 6 on a CPU.
    baselines: Sequence[str] | None = None  # None: all of them on a GPU, and eager on a CPU.
    profile: bool = False
    timeout: float = 120.0
    build_timeout: float = 600.0
    compile_timeout: float = 120.0  # For torch.compile on one run. Some pooling gradients take it a minute or more.
    kernelbench: bool = False  # Whether to run a solution in the reference's namespace, and add that project's verdict.
    sandbox: bool | None = None  # None: confine the solutions that come as text, and no file that the user names.
    ncu: bool = False  # It implies `profile`.
    shrink: bool = False  # Whether, with no GPU, a case that is too large to emulate is judged at smaller sizes.

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Options":
        """Takes the options that a user has set. KernelBench leaves its models in train mode."""
        known = [each.name for each in fields(cls)]
        if unknown := given.keys() - known:
            raise UsageError(f"unknown option {min(unknown)!r}: choose from {', '.join(known)}")
        implied: dict[str, Any] = {"mode": "train"} if given.get("kernelbench") else {}
        return cls(**{**implied, **given})

    def __post_init__(self) -> None:
        for name in ("cases", "dtypes", "layouts", "baselines"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, (value,) if isinstance(value, str) else tuple(dict.fromkeys(value)))
        if self.ncu and self.sandbox:
            raise UsageError(NCU_IS_UNCONFINED)
        object.__setattr__(self, "profile", self.profile or self.ncu)
        if self.baselines:
            object.__setattr__(self, "baselines", tuple(name for name in self.baselines if name != "none"))
        for kind, given, known in (
            ("dtype", self.dtypes, DTYPES),
            ("layout", self.layouts or [""], LAYOUTS),
            ("baseline", self.baselines or (), BASELINES),
            ("mode", [self.mode], MODES),
            ("device", [self.device or "cpu"], DEVICES),
        ):
            for value in given:
                if value not in known:
                    raise UsageError(f"unknown {kind} {value!r}: choose from {', '.join(known)}")
        for name in (
            "timeout",
            "build_timeout",
            "compile_timeout",
            *["timing_seconds"] * (self.timing_seconds is not None),
        ):
            if not 0 < (value := getattr(self, name)) <= 1e6:
                raise UsageError(f"{name} must be a positive number of seconds, up to a million, but is {value}")
        for name in ("atol", "rtol"):
            if (value := getattr(self, name)) is not None and not 0 <= value < math.inf:
                raise UsageError(f"{name} must be finite and not negative, but is {value}")
