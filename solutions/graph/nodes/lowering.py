"""Writes ATen's elementwise operators as the steps of a chain."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch

from solutions.epilogue.chain import Step
from solutions.graph.nodes.editing import Refused, aten


class Steps(dict[str, tuple[int, Step]]):
    """The steps of a chain that is being built. A step that is added twice is kept once."""

    def __init__(self) -> None:
        self.add(Step("value"))

    def add(self, step: Step) -> "Value":
        # The text tells 0.0 from -0.0, and makes NaN equal to itself.
        return Value(self, self.setdefault(repr(step), (len(self), step))[0])

    def value(self, given: Any) -> "Value":
        return given if isinstance(given, Value) else self.add(Step("constant", number=float(given)))

    def frozen(self) -> tuple[Step, ...]:
        return tuple(step for _, step in self.values())


class Value:
    def __init__(self, steps: Steps, index: int) -> None:
        self.steps, self.index = steps, index

    def __add__(self, other: Any) -> Any:
        return apply("add", self, other)

    def __sub__(self, other: Any) -> Any:
        return apply("sub", self, other)

    def __rsub__(self, other: Any) -> Any:
        return apply("sub", other, self)

    def __mul__(self, other: Any) -> Any:
        return self if other == 1 else apply("mul", self, other)

    __radd__, __rmul__ = __add__, __mul__


def apply(operation: str, *inputs: Any) -> Value:
    """One of the inputs must be a Value. The others may be numbers."""
    steps = next(each.steps for each in inputs if isinstance(each, Value))
    return steps.add(Step(operation, tuple(steps.value(each).index for each in inputs)))


def _clamp(x: Value, low: Any = None, high: Any = None) -> Value:
    x = x if low is None else apply("maximum", x, low)
    return x if high is None else apply("minimum", x, high)


def _above(x: Value, border: Any, above: Any, otherwise: Any) -> Value:
    return apply("where", apply("lt", border, x), above, otherwise)


def _is_below(rest: Value, y: Any) -> Value:
    """Says whether a quotient that leaves this rest was negative and cut short, so that its floor lies one lower."""
    return apply("lt", rest * apply("copysign", rest.steps.value(1), y), 0)


def _remainder(x: Any, y: Any) -> Value:
    rest = apply("fmod", x, y)
    return apply("where", _is_below(rest, y), rest + y, rest)


def _floor_divide(x: Any, y: Any) -> Value:
    """The floor of the rounded quotient would be one too high just under a whole number."""
    rest = apply("fmod", x, y)
    whole = apply("round", apply("div", x - rest, y)) - _is_below(rest, y)
    return apply("where", apply("eq", rest.steps.value(y), 0), apply("div", x, y), whole)


def _divide(x: Value, y: Any, rounding_mode: str | None = None) -> Value:
    if rounding_mode not in (None, "floor", "trunc"):
        raise Refused(f"its argument rounding_mode is {rounding_mode}")
    if rounding_mode:
        return _floor_divide(x, y) if rounding_mode == "floor" else apply("trunc", apply("div", x, y))
    # PyTorch's own kernel multiplies by the reciprocal of a number too.
    return x * (apply("reciprocal", y) if isinstance(y, Value) else 1 / y if y else math.copysign(math.inf, y))


def _power(x: Any, y: Any) -> Value:
    simple: dict[Any, Callable[[], Value]] = {
        1: lambda: x,
        2: lambda: x * x,
        3: lambda: x * x * x,
        0.5: lambda: apply("sqrt", x),
        -0.5: lambda: apply("rsqrt", x),
        -1: lambda: apply("reciprocal", x),
    }
    return simple.get(y, lambda: apply("pow", x, y))()


def _gelu_gate(x: Value, approximate: str) -> tuple[Value, Value]:
    """Returns what GELU multiplies its input by, and the slope of that."""
    if approximate == "none":
        return apply("normal_cdf", x), apply("exp2", x * x * (-0.5 / math.log(2))) * (2 * math.pi) ** -0.5
    if approximate != "tanh":
        raise Refused(f"its argument approximate is {approximate}")
    scale = 2 * math.sqrt(2 / math.pi)  # Half of 1 + tanh(u) is the sigmoid of 2u.
    gate = apply("sigmoid", x * (x * x * (0.044715 * scale) + scale))
    return gate, gate * (1 - gate) * (x * x * (3 * 0.044715 * scale) + scale)


def _gelu(x: Value, approximate: str = "none") -> Value:
    return apply("gelu", x) if approximate == "none" else x * _gelu_gate(x, approximate)[0]


def _gelu_backward(dy: Any, x: Value, approximate: str = "none") -> Value:
    gate, slope = _gelu_gate(x, approximate)
    return (gate + x * slope) * dy


def _leaky_relu(x: Value, slope: float = 0.01) -> Value:
    return apply("maximum", x, x * slope) if 1e-30 < slope < 1 else _above(x, 0, x, x * slope)


def _round(x: Value, decimals: int = 0) -> Value:
    if abs(decimals) > math.log10(torch.finfo(torch.float32).max):
        raise Refused(f"its argument decimals is {decimals}")
    if decimals < 0:
        return apply("round", apply("div", x, 10.0**-decimals)) * 10.0**-decimals
    return apply("div", apply("round", x * 10.0**decimals), 10.0**decimals) if decimals else apply("round", x)


def _log_add_exp(x: Value, y: Value, base: float = math.e) -> Value:
    """Equal infinities have no difference."""
    distance = apply("where", apply("eq", x, y), 0, apply("abs", x - y))
    return apply("maximum", x, y) + apply("softplus", distance * -math.log(base)) * (1 / math.log(base))


def _times_log(name: str, x: Any, y: Any) -> Value:
    """A factor of zero gives zero, unless `y` is NaN."""
    x, y = map((x if isinstance(x, Value) else y).steps.value, (x, y))
    return apply("where", apply("eq", x, 0) * apply("eq", y, y), 0, x * apply(name, y))


def _plain(name: str) -> Callable[..., Value]:
    return lambda *inputs: apply(name, *inputs)


def _refusing(lower: Callable[..., Value]) -> Callable[..., Value]:
    """A lowering's parameters are the arguments that it understands, and its numbers are real."""
    signature = inspect.signature(lower)

    def checked(*arguments: Any, **keywords: Any) -> Value:
        try:
            signature.bind(*arguments, **keywords)
        except TypeError as error:
            raise Refused(f"no chain takes its arguments: {error}") from None
        if any(isinstance(each, complex) for each in (*arguments, *keywords.values())):
            raise Refused("one of its numbers is complex")
        return lower(*arguments, **keywords)

    return checked


def _is_true(x: Any) -> Any:
    return apply("ne", x, 0) if isinstance(x, Value) else float(bool(x))


_SAME = """
    neg abs maximum minimum fmax fmin lt le eq ne where floor ceil trunc reciprocal rsqrt sqrt exp exp2 expm1 sigmoid
    mish hardswish log log2 log10 log1p erf erfc lgamma sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh
    atan2 hypot fmod copysign
"""
# Each takes its operator's arguments, with a Value in place of each tensor.
LOWERINGS: dict[Any, Callable[..., Value]] = {
    **{getattr(aten, name): _plain(name) for name in _SAME.split()},
    aten.add: lambda x, y, alpha=1: x + y * alpha,
    aten.sub: lambda x, y, alpha=1: x - y * alpha,
    aten.rsub: lambda x, y, alpha=1: y - x * alpha,
    aten.mul: lambda x, y: x * y,
    aten.div: _divide,
    aten.floor_divide: _floor_divide,
    aten.remainder: _remainder,
    aten.pow: _power,
    aten.logaddexp: _log_add_exp,
    aten.logaddexp2: lambda x, y: _log_add_exp(x, y, 2),
    aten.xlogy: lambda x, y: _times_log("log", x, y),
    aten.special_xlog1py: lambda x, y: _times_log("log1p", x, y),
    aten.ldexp: lambda x, y: x * apply("exp2", y),
    aten.sinc: lambda x: apply("where", x, apply("div", apply("sin", x * math.pi), x * math.pi), 1),
    aten.deg2rad: lambda x: x * (math.pi / 180),
    aten.rad2deg: lambda x: x * (180 / math.pi),
    aten.heaviside: lambda x, at_zero: apply("where", x, apply("lt", 0, x), at_zero),
    aten.round: _round,
    aten.frac: lambda x: x - apply("trunc", x),
    aten.gt: lambda x, y: apply("lt", y, x),
    aten.ge: lambda x, y: apply("le", y, x),
    **dict.fromkeys((aten.sign, aten.sgn), lambda x: apply("lt", 0, x) - apply("lt", x, 0)),
    aten.signbit: lambda x: apply("lt", apply("copysign", 1, x), 0),
    aten.isnan: lambda x: apply("ne", x, x),
    aten.isposinf: lambda x: apply("eq", x, math.inf),
    aten.isneginf: lambda x: apply("eq", x, -math.inf),
    aten.logical_not: lambda x: apply("eq", x, 0),
    aten.logical_and: lambda x, y: _is_true(x) * _is_true(y),
    aten.logical_or: lambda x, y: apply("maximum", _is_true(x), _is_true(y)),
    aten.logical_xor: lambda x, y: apply("ne", _is_true(x), _is_true(y)),
    aten.masked_fill: lambda x, mask, value: apply("where", mask, value, x),
    aten.clamp: lambda x, min=None, max=None: _clamp(x, min, max),
    aten.clamp_min: _clamp,
    aten.clamp_max: lambda x, high: _clamp(x, None, high),
    aten.hardtanh: lambda x, low=-1, high=1: _clamp(x, low, high),
    aten.relu: lambda x: _clamp(x, 0),
    aten.leaky_relu: _leaky_relu,
    aten._prelu_kernel: lambda x, slope: _above(x, 0, x, x * slope),
    aten.threshold: lambda x, border, value: apply("where", apply("le", x, border), value, x),
    aten.hardsigmoid: lambda x: _clamp(x * (1 / 6) + 0.5, 0, 1),
    aten.silu: lambda x: x * apply("sigmoid", x),
    aten.gelu: _gelu,
    aten.gelu_backward: _gelu_backward,
    aten.elu: lambda x, alpha=1, scale=1, rate=1: _above(x, 0, x * scale, apply("expm1", x * rate) * (alpha * scale)),
    aten.softplus: lambda x, beta=1, border=20: _above(x * beta, border, x, _divide(apply("softplus", x * beta), beta)),
}
# Only truth values reach these, since no integer joins a chain.
LOWERINGS |= {
    getattr(aten, f"bitwise_{name}"): LOWERINGS[getattr(aten, f"logical_{name}")]
    for name in ("not", "and", "or", "xor")
}
LOWERINGS = {kind: _refusing(lower) for kind, lower in LOWERINGS.items()}


def converted(x: Value, source: torch.dtype, target: torch.dtype, own: torch.dtype) -> Value:
    """Like PyTorch's compiler, a chain does not round to the layer's `own` type. It does to any other."""
    if target == torch.bool:
        return _is_true(x)
    exact = target in (own, source, torch.float32) or source == torch.bool
    return x if exact else apply(f"as_{str(target).removeprefix('torch.')}", x)
