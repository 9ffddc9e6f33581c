"""Chooses a route for each call of one layer, and keeps its choices."""

import warnings
from typing import Any, NamedTuple

import torch

from harness.build import BuildError, ToolchainError
from solutions.geometry import Arguments, is_channels_last
from solutions.ops.library import autocast_dtype
from solutions.replay import native
from solutions.routing import decisions, forms, support, trials
from solutions.routing.decisions import OPEN, Choice, staying
from solutions.routing.played import Played, casts, played
from solutions.runtime import cache
from solutions.runtime.kernel import build_all
from solutions.runtime.selection import GENERAL

MOST_SEEN = 256
SMALL = "it is too small to gain much (example inputs would time it)"


class Timed(NamedTuple):
    arguments: Arguments
    size: tuple[int, ...]
    channels_last: bool
    dtype: torch.dtype
    choice: Choice


class Seen(NamedTuple):
    choice: Choice
    form: forms.Form
    size: tuple[int, ...]
    channels_last: bool
    played: Played | None


class Router:
    def __init__(self) -> None:
        self.timed: list[Timed] = []
        # The arguments of each as text. A compiled call checks all that `choose` has read, and a text takes one check.
        self.texts: list[str] = []
        self.seen: dict[tuple[Any, ...], Seen] = {}  # Calls whose kernels this process has built.
        # By `native.signature`: the module's settings then, and what plays the call, or None if it stays with PyTorch.
        self.shortcuts: dict[bytes, tuple[Any, Played | None]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {"timed": self.timed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Router.__init__(self)
        for timed in reversed(state["timed"]):
            self.keep(timed)

    def keep(self, timed: Timed) -> None:
        self.timed = [timed, *(old for old in self.timed if old[:-1] != timed[:-1])]
        self.texts = [str(tuple(each.arguments)) for each in self.timed]
        self.forget()

    def forget(self) -> None:
        self.seen.clear()
        self.shortcuts.clear()

    def choose(self, arguments: Arguments, x: torch.Tensor, weight: Any, bias: Any) -> Choice:
        """Looks up what examples have decided, or else leaves a large call open. `torch.compile` can trace this."""
        if reason := support.unsupported(arguments, x, weight, bias):
            return staying(reason)
        for text, timed in zip(self.texts, self.timed, strict=True):
            alike = text == str(tuple(arguments)) and timed.size[1:] == x.shape[1:]
            alike = alike and timed.dtype == forms.dtype_of(arguments, x)
            # An epoch's last batch may be smaller.
            if alike and timed.channels_last == is_channels_last(x) and 2 * x.shape[0] >= timed.size[0]:
                return timed.choice
        return staying(SMALL) if decisions.is_small(arguments, x) else OPEN

    def prepare(self, arguments: Arguments, x: torch.Tensor, weight: Any, bias: Any) -> Seen | None:
        """Chooses a route and builds its kernels. Returns None if a graph's capture keeps them from being built."""
        wanted = trials.wanted_gradients(x, weight, bias)
        key = cache.key_of(arguments, (x, weight, bias), (wanted, autocast_dtype(x), x.device))
        if (seen := self.seen.get(key)) is None:
            choice, form = self.choose(arguments, x, weight, bias), forms.form_of(arguments, x, weight)
            if any(choice.route):
                if x.is_cuda and torch.cuda.is_current_stream_capturing():
                    return None
                with torch.no_grad():
                    choice = _built(choice, arguments, [x, weight, bias], form, wanted)
            if len(self.seen) >= MOST_SEEN:
                self.forget()
            plays = any(choice.route) and native.module()
            call = played(arguments, choice.route, form, x, weight) if plays else None
            seen = self.seen[key] = Seen(choice, form, tuple(x.shape), is_channels_last(x), call)
        return seen


def _built(
    choice: Choice, arguments: Arguments, operands: list[Any], form: forms.Form, wanted: tuple[bool, ...]
) -> Choice:
    """Builds the kernels of both passes side by side, and returns the choice less what has no tuned kernel."""
    try:
        if choice is OPEN:
            choice = decisions.apart(decisions.at_first_sight, trials.LayerCall.of(arguments, *operands), wanted)
        found = trials.routed_kernels(arguments, choice.route, form.operands(*operands), wanted)
        needed = [kernel for kernels in found for kernel in kernels or ()]
        if needed:
            native.start()
            needed += casts(form.dtype, *operands[1:])
        build_all(needed, progress=False)
    except ValueError as error:
        return staying(str(error))
    except (BuildError, ToolchainError) as error:
        warnings.warn(f"a layer stays with PyTorch, because its kernels cannot be built: {error}", stacklevel=2)
        return staying("its kernels cannot be built")
    return Choice(
        trials.less_general(choice.route, found),
        tuple(GENERAL if kernels is None else why for why, kernels in zip(choice.reasons, found, strict=True)),
    )
