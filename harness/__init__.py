"""Checks and times solutions to KernelBench-format problems, by `python -m harness.eval` or `evaluate`."""

import pkgutil
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from harness.errors import UsageError
    from harness.evaluation import evaluate
    from harness.prompting import prompt
    from harness.record import Record
    from harness.service.grader import Grader
    from harness.service.rewards import TrlReward, reward, verl_reward

__all__ = ["Grader", "Record", "TrlReward", "UsageError", "evaluate", "prompt", "reward", "verl_reward"]
_MODULES = {"Grader": "service.grader", "prompt": "prompting"}
_MODULES |= dict.fromkeys(("TrlReward", "reward", "verl_reward"), "service.rewards")


def __getattr__(name: str) -> Any:
    """Imports a public name on first use, so that `harness.build` can be imported without the rest."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(f"harness.{_MODULES.get(name, 'evaluation')}:{name}")
