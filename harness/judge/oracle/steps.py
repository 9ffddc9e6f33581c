"""Finds the steps in a reference: the calls whose result, or gradient, jumps where an operand crosses some value.

Where an operand lies within rounding error of that value, both sides of the step are right.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.overrides import TorchFunctionMode

from harness.judge.oracle import tolerance
from harness.problem.state import is_plain, sample_of

# A jump is flat between its steps, a ramp follows its operand between them, and at a kink only the gradient steps.
Kind = Literal["jump", "ramp", "kink"]
COMPARISONS = "gt|ge|lt|le|greater|greater_equal|less|less_equal"
ORDERS = "topk|sort|argsort|msort|kthvalue|median|nanmedian"  # PyTorch does not say how these break a tie.
_CASTS = "to|type|type_as|half|bfloat16|long|int|short|char|byte"
_KINDS: dict[Kind, str] = {
    "jump": f"{COMPARISONS}|{_CASTS}|round|floor|ceil|trunc|fix|sign|sgn|signbit|heaviside|floor_divide|i?floordiv|div"
    "|divide|bucketize|searchsorted|histc|fake_quantize_.*",
    "ramp": "threshold|hardshrink|remainder|fmod|i?mod|frac",
    "kink": f"{ORDERS}|relu|relu6|leaky_relu|prelu|rrelu|elu|selu|hardtanh|hardsigmoid|hardswish|softshrink|abs"
    r"|absolute|clamp|clip|clamp_m(in|ax)|f?m(in|ax)(imum)?|am(in|ax)|aminmax|(arg|cum)m(in|ax)|l1_loss|.*max_pool\dd.*",
}
_TWO_OPERANDS = f"{COMPARISONS}|f?m(in|ax)(imum)?|l1_loss|bucketize|searchsorted"
SAMPLE_ELEMENTS = 1 << 14
OUTLIER_RATIO = 16  # An error this many times the median comes from an earlier step, and is no rounding.
RARE_SHARE = 0.05


@dataclass(frozen=True)
class Step:
    name: str
    occurrence: int
    kind: Kind

    def is_one_of(self, names: str) -> bool:
        return bool(re.fullmatch(names, self.name))

    def operands(self, args: Sequence[Any]) -> list[int]:
        """Returns the positions of the arguments that decide on which side of the step each element falls."""
        deciding = args[: 2 if self.is_one_of(_TWO_OPERANDS) else 1]
        return [i for i, each in enumerate(deciding) if is_plain(each) and each.is_floating_point() and each.numel()]


class StepMode(TorchFunctionMode):
    """Hands each step to `on_step`. Two runs of one reference number their steps alike."""

    def __init__(self) -> None:
        super().__init__()
        self._counts: Counter[str] = Counter()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").strip("_"), kwargs or {}
        kind = next((kind for kind, names in _KINDS.items() if re.fullmatch(names, name)), None)
        if not kind or kwargs.get("out") is not None or (name in ("div", "divide") and not kwargs.get("rounding_mode")):
            return func(*args, **kwargs)
        if not args and "input" in kwargs:
            args = (kwargs.pop("input"),)
        self._counts[name] += 1
        return self.on_step(Step(name, self._counts[name], kind), func, args, kwargs)

    def on_step(self, step: Step, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def _narrows(operand: torch.Tensor, result: Any) -> bool:
    return isinstance(result, torch.Tensor) and (not result.is_floating_point() or result.itemsize < operand.itemsize)


class Sampler(StepMode):
    """Keeps a sample of each step's operands."""

    def __init__(self) -> None:
        super().__init__()
        self.samples: dict[tuple[Step, int], torch.Tensor] = {}
        self.changes_values = False  # Whether a step can change the outputs, and not only the gradients.

    def on_step(self, step: Step, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        samples = {(step, i): sample_of(args[i], SAMPLE_ELEMENTS) for i in step.operands(args) if args[i].itemsize > 1}
        result = func(*args, **kwargs)
        if not step.is_one_of(_CASTS) or (samples and _narrows(args[0], result)):
            self.samples |= samples
            results = result if isinstance(result, tuple) else [result]
            self.changes_values |= step.kind != "kink" or not all(each.is_floating_point() for each in results)
        return result


@dataclass(frozen=True)
class Margin:
    """Says how far rounding may have moved each element of an operand: by `share` of its magnitude plus `rms`."""

    share: float
    rms: float
    exact_in: torch.dtype | None  # A value that this type holds has come through no rounding, and has no margin.

    @classmethod
    def measure(cls, own: torch.Tensor, exact: torch.Tensor, tf32: bool) -> "Margin":
        """Takes samples of an operand from PyTorch's run and from the oracle's."""
        precision = tolerance.precision_of(own.dtype, own.dtype, tf32)
        counted = exact.isfinite() & own.isfinite() & (exact != 0)
        own, exact = own[counted], exact[counted]
        rms = exact.double().square().mean().sqrt().item() if len(exact) else 0.0
        if own.dtype == exact.dtype:  # The oracle is no more precise here, and only integers are surely exact.
            return cls(precision.rtol, rms, torch.int64)
        is_held = exact.to(own.dtype) == exact
        errors = ((own.double() - exact).abs() / (exact.abs() + rms))[~is_held]
        error = errors[errors <= OUTLIER_RATIO * errors.median()].max().item() if len(errors) else 0.0
        error = max(error, torch.finfo(own.dtype).eps / 4)
        share = min(max(3 * error, min(precision.headroom * error, precision.least)), precision.greatest)
        # A few such values among many are no structure, and another order of operations may round them.
        return cls(share, rms, None if is_held.sum() < RARE_SHARE * len(exact) else own.dtype)

    def of(self, operand: torch.Tensor) -> torch.Tensor:
        margin = operand.abs().add_(self.rms).mul_(self.share).nan_to_num_(0.0, 0.0)
        return margin.masked_fill_(operand == (operand.to(self.exact_in) if self.exact_in else 0), 0)


Margins = dict[tuple[Step, int], Margin]


def margins(own: Sampler, exact: Sampler, tf32: bool) -> Margins:
    """Measures each step's margins, from the reference alone."""
    pairs = {key: (sample, exact.samples[key]) for key, sample in own.samples.items() if key in exact.samples}
    return {key: Margin.measure(a, b, tf32) for key, (a, b) in pairs.items() if a.shape == b.shape}
